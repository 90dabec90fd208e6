import csv
import os
import re
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY
from PIL import Image, ImageSequence

from burgers_rl import Cases, Task, compare, drawing, evaluate, rollout, train
from burgers_rl.reports import page, plots, tables
from burgers_rl.reports.groups import grouped
from burgers_rl.rollouts.references import Zero
from burgers_rl.task import sets


def stage_of(controller):
    case = sets.builtin(Task(), range(1))
    run = rollout(Task(), case, controller)
    return drawing.Stage(drawing.Scene(case, [drawing.Track.of("zero", run)])), run


def test_a_gif_has_every_frame_at_the_right_speed(cli):
    cli("render", "zero", "--out", "x.gif")
    with Image.open("x.gif") as gif:
        delays = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
        last, loop = np.array(gif.convert("RGB"), int), gif.info["loop"]
    assert (delays, loop) == ([100] * 32 + [1500], 0)
    stage, _ = stage_of(Zero)
    errors = [np.abs(last - stage.frame(k)).mean() for k in (32, 31)]
    assert errors[0] < min(0.5, errors[1])


def test_five_curves_on_fixed_axes_end_at_the_true_state():
    stage, run = stage_of(lambda obs: 0 * obs[..., 0] + 0.1)
    top, bottom = stage.figure.axes
    stage.frame(0)
    limits = top.get_ylim(), bottom.get_ylim()
    stage.frame(32)
    assert (top.get_ylim(), bottom.get_ylim()) == limits
    labels = [text.get_text() for text in stage.figure.legends[0].texts]
    assert labels == ["initial", "goal", "uncontrolled", "ground truth", "controlled"]
    curves = {line.get_label(): line.get_ydata() for line in top.lines}
    np.testing.assert_array_equal(curves["controlled"], run.states[0, -1])
    assert np.abs(curves["controlled"] - curves["goal"]).max() > 0.05


@pytest.mark.skipif(not shutil.which("xvfb-run") and "CI" not in os.environ, reason="needs Xvfb")
def test_the_live_window_shows_the_frames():
    Path("live.py").write_text(
        "import numpy as np\nfrom PIL import ImageGrab\nimport burgers_rl\n"
        "env = burgers_rl.BurgersEnv(1, step_count=2, seed=0)\nenv.reset()\n"
        "for _ in range(2):\n    env.step(np.zeros((1, 32)))\n    env.render('live')\n"
        "env._viewers[0]._window.figure.canvas.start_event_loop(0.5)\n"
        "print((np.array(ImageGrab.grab())[..., :3] == (0, 0x72, 0xB2)).all(-1).sum())\n"
        "env.close()\nburgers_rl.render('zero', overrides={'step_count': 2})\n"
    )
    done = subprocess.run(
        ["xvfb-run", "-a", "-s", "-screen 0 1024x768x24", sys.executable, "live.py"],
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 500  # pixels of the controlled curve on the screen


def test_compare_groups_seeds_and_keeps_names_as_text():
    hostile = r"=<b>$\frac_&"
    for name, keys in (("s0", {"seed": 0}), ("s1", {"seed": 1}), (hostile, {"learning_rate": 0.1})):
        train(name, TINY | keys, steps=32, progress=False)
    index = compare("s0", hostile, "s1", "ground-truth", out="report", range="0:12", solve=True)
    with open("report/table.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["target"], row["seeds"]) for row in rows] == [
        ("s0, s1", "2"),
        ("'" + hostile, "1"),
        ("ground-truth", ""),
    ]
    assert all(
        float(r["low over cases"]) <= float(r["cost ratio"]) <= float(r["high over cases"])
        for r in rows
    )
    assert "privileged" in rows[2]["may use"]
    html = index.read_text()
    assert "<b>" not in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    assert html.count("<img") == 7
    assert (
        r"=\textless{}b\textgreater{}\$\textbackslash{}frac\_\&"
        in Path("report/table.tex").read_text()
    )
    assert len(list(Path("report").glob("*.pdf"))) == 6


def test_compare_in_two_dimensions_without_an_optimum():
    cases = Cases.draw(Task.from_dict({"cells": [6, 5], "step_count": 2}), 1)
    compare("nudging", out="report", data=cases)
    with open("report/table.csv") as file:
        [row] = csv.DictReader(file)
    assert row["cost ratio"] == ""
    with Image.open("report/side_by_side.gif") as gif:
        assert gif.n_frames == 3
    assert not Path("report/per_case.pdf").exists()


def test_without_an_optimum_a_lone_targets_cases_rank_by_cost(monkeypatch):
    titles = []
    monkeypatch.setattr(page, "_figure", lambda *args: "")
    monkeypatch.setattr(drawing, "gif_bytes", lambda stage: b"")
    monkeypatch.setattr(plots, "space_time", lambda tracks, case, title: titles.append(title))
    cases = Cases.draw(Task(step_count=2), 7)
    compare("zero", out="report", data=cases)
    order = evaluate("zero", data=cases)[0].per_case["cost"].argsort()
    assert [int(title[-2]) for title in titles] == order[[0, 3, 6]].tolist() != [0, 3, 6]


def test_the_scatter_plots_labels_keep_apart_over_few_decades():
    groups = grouped(evaluate("lqr", "zero", task="boundary", range="0:4"))
    figure = plots.per_case(groups, {"lqr": "k", "zero": "k"})
    figure.draw_without_rendering()
    axes = figure.axes[0]
    low, high = axes.get_xlim()
    boxes = [
        label.get_window_extent()
        for label in axes.get_xticklabels(which="both")
        if label.get_text() and low <= label.get_position()[0] <= high
    ]
    assert len(boxes) > 1
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_a_level_is_a_line_or_if_off_the_scale_a_value_in_the_legend():
    near, far = evaluate("ground-truth", "zero", range="0:4")
    rows = [{"seconds": k, "steps": k, "val_cost_ratio": near.cost_ratio + k} for k in (0, 1)]
    figure = plots.learning_curves({"run": [rows]}, dict.fromkeys("ab", "k"), {"a": near, "b": far})
    _, level = figure.axes[0].lines
    assert level.get_ydata()[0] == near.cost_ratio - 1
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["run", "a", f"b: {far.cost_ratio - 1:,.0%}"]


def test_wall_values_are_curves_in_time_and_no_field():
    case = Cases.draw(Task(task="boundary", step_count=3), 1)
    walls = np.arange(6.0).reshape(3, 2)
    track = drawing.Track("own: cost 1", np.zeros((4, *case.task.field_shape)), walls)
    bottom = plots.space_time([track], case, "").axes[3]
    drawn = {step.get_label(): step.get_data().values.tolist() for step in bottom.patches}
    assert (drawn, len(bottom.images)) == ({"left": [0, 2, 4], "right": [1, 3, 5]}, 0)


def test_excess_and_intervals_follow_their_definitions():
    cases = sets.builtin(Task(), range(100))
    [score] = evaluate("ground-truth")
    cost = 32 * (cases.force.astype(float) ** 2).sum(1)
    row = grouped([score])[0].row()
    excess = (cost - cases.best_cost) / cases.best_cost.mean()
    assert row["p95 excess"] == pytest.approx(np.percentile(excess, 95), rel=1e-4)
    assert row["worst excess"] == pytest.approx(excess.max(), rel=1e-4)
    spread = (cost - score.cost_ratio * cases.best_cost).std() / cases.best_cost.mean() / 10
    assert row["high over cases"] - row["low over cases"] == pytest.approx(
        2 * 1.96 * spread, rel=0.15
    )


def test_numbers_in_tables():
    values = [None, 1.0, 1.23456, 999.96, 261324.2, 3e-7, 1000]
    assert [*map(tables.cell, values)] == [
        "-",
        "1.000",
        "1.235",
        "1,000",
        "261,324",
        "3.000e-07",
        "1,000",
    ]
