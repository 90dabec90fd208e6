"""Reports and pictures show each thing once, legibly, and only where there is data."""

import csv
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_TASK

from burgers_rl import Cases, Task, compare, drawing, evaluate, render
from burgers_rl.reports import page, plots
from burgers_rl.reports.groups import Group


def make_log(last_step, first_ratio=3.0, last_ratio=1.1, minutes=1.0):
    return [
        {"steps": x * last_step, "seconds": 60 * x * minutes, "val_cost_ratio": ratio}
        for x, ratio in zip(
            np.linspace(0, 1, 5), np.geomspace(first_ratio, last_ratio, 5), strict=True
        )
    ]


def test_learning_curves_unequal_runs_end_band_with_shortest():
    seeds = [make_log(100 * k, last_ratio=1 + 1 / k, minutes=k) for k in (1, 2, 8)]
    for axes, unit in zip(plots.learning_curves({"ppo": seeds}).axes, (1, 100), strict=True):
        [band] = axes.collections
        assert band.get_paths()[0].vertices[:, 0].max() == unit
        assert sorted(line.get_xdata()[-1] / unit for line in axes.lines) == [1, 2, 8]


@pytest.mark.parametrize(
    ("last_step", "minutes", "first_ratio", "last_ratio"),
    [(1200, 0.0012, 3, 1.1), (1_000_000, 0.001, 480, 2), (100_000, 0.0031, 5, 1.009)],
)
def test_learning_curves_any_scale_separate_tick_labels(
    last_step, minutes, first_ratio, last_ratio
):
    runs = {f"run {k}": [make_log(last_step, first_ratio, last_ratio, minutes)] for k in range(2)}
    figure = plots.learning_curves(runs)
    figure.draw_without_rendering()
    by_time, by_steps = figure.axes
    for axis in (by_time.xaxis, by_steps.xaxis, by_time.yaxis):
        low, high = axis.get_view_interval()
        labels = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
        boxes = [label.get_window_extent().padded(2) for x, label in labels if low <= x <= high]
        assert len(boxes) >= 2
        assert not any(first.overlaps(second) for first, second in pairwise(boxes))


@pytest.mark.parametrize(("process_noise", "minimum"), [(0, 1), (0.1, 1e-3)])
def test_row_two_distant_seeds_give_attainable_lower_bound(process_noise, minimum):
    task = Task(**TINY_TASK, process_noise=process_noise)
    [score] = evaluate("zero", data=replace(Cases.draw(task, 5), best_cost=np.ones(5)))
    seeds = [replace(score, per_case=score.per_case | {"cost": np.full(5, x)}) for x in (1.2, 1.8)]
    row = Group("ppo", seeds).row()
    assert minimum <= row["low over seeds"] < 1.2 < 1.8 < row["high over seeds"]
    assert (row["low over seeds"] < 1) == bool(process_noise)


def test_compare_one_dominant_case_starts_ratio_interval_at_one(monkeypatch):
    monkeypatch.setattr(page, "_figure", lambda *args: "")
    monkeypatch.setattr(page, "_case_pictures", lambda *args: [])
    goal = np.outer([1, 0.1, 0.1, 0.1, 0.1], np.ones(8))
    cases = Cases(0 * goal, goal, task=Task(**TINY_TASK), best_cost=np.full(5, 200.0))
    compare("zero", out="report", data=cases)
    with open("report/table.csv") as file:
        assert float(next(csv.DictReader(file))["low over cases"]) >= 1
    assert float(re.search(r"\$\[([\d.]+)", Path("report/table.tex").read_text())[1]) >= 1


@pytest.mark.parametrize("command", [render, compare])
@pytest.mark.parametrize(
    ("controller", "expected"),
    [("Truth=ground-truth", "uncontrolled"), ("Off=zero", "ground truth")],
)
def test_animation_labelled_reference_is_drawn_once(command, controller, expected, monkeypatch):
    scenes = []
    monkeypatch.setattr(page, "_figure", lambda *args: "")
    monkeypatch.setattr(plots, "space_time", lambda *args: None)
    monkeypatch.setattr(drawing, "Stage", scenes.append)
    monkeypatch.setattr(drawing, "gif_bytes", lambda stage: b"")
    monkeypatch.setattr(drawing, "save_gif", lambda stage, path: None)
    command("nudging", controller, out="out.gif", overrides=TINY_TASK, range="0:3")
    [scene] = scenes
    assert [*scene.references] == [expected]
    assert scene.tracks[1].title.startswith(controller.partition("=")[0])
