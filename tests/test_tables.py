"""Every table says what it measured, and gives no ratio that means nothing."""

import csv
import json
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, TINY_TASK, as_flags

from burgers_rl import Cases, Task, compare, evaluate, train
from burgers_rl.api import comparing
from burgers_rl.api.training import build_trainer
from burgers_rl.reports import page, tables
from burgers_rl.reports.groups import grouped
from burgers_rl.rollouts.yardstick import objection

SMALL = Task.from_dict(TINY_TASK)
QUICK = TINY | {"algo": "diffphys", "steps": 32}


@pytest.fixture
def _no_figures(monkeypatch):
    """Drawing takes seconds, and has its own tests."""
    monkeypatch.setattr(page, "_figure", lambda *args: "")
    monkeypatch.setattr(page, "_case_pictures", lambda *args: [])


def killed(name, **keys):
    def kill(progress):
        raise SystemExit

    with pytest.raises(SystemExit):
        build_trainer(name, QUICK | keys).train(watch=kill)


def csv_rows(path="report/table.csv"):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("_no_figures")
def test_every_table_names_its_task_and_cases_and_its_unfinished_runs(cli):
    for seed in (0, 1):
        train(f"s{seed}", QUICK, seed=seed, progress=False)
    killed("s2", seed=2)
    Cases.draw(SMALL, 9).save("waves.npz")
    names = ["s0", "s1", "s2", "s2/best.safetensors", "zero"]
    options = [*names, "--data", "waves.npz", "--range", "2:7"]
    text, rows = cli("evaluate", *options), cli("evaluate", *options, "--json", "--save", "x.npz")
    cli("compare", *options, "--out", "report")
    with np.load("x.npz") as saved:
        assert saved["finished"].tolist() == ["yes", "yes", "no (0%)", "unknown", ""]
        stored = f"{saved['task']} {saved['data']}"
    report = [Path("report", name).read_text() for name in ("index.html", "table.csv", "table.tex")]
    for table in (text, rows, stored, *report):
        plain = unescape(table).replace("\\_", "_").replace("{[}", "[")
        assert [x for x in (SMALL.describe(), "waves.npz", "2:7") if x not in plain] == []
    assert all("no (0" in table for table in (text, *report))
    assert [row["finished"] for row in json.loads(rows)] == [True, True, False, None, None]
    assert [(row["target"], row["seeds"]) for row in csv_rows()[:2]] == [
        ("s0, s1", "2"),
        ("s2", "1"),
    ]


def test_only_finished_runs_on_the_same_data_share_a_row():
    def rows(*names):
        return [len(g.scores) for g in grouped(evaluate(*names, data=Cases.draw(SMALL, 2)))]

    for seed, (name, draw) in enumerate([("a.npz", 0), ("b.npz", 0), ("a.npz", 1)]):
        Cases.draw(SMALL, 120, draw).save(name, force=True)
        scales = {"field_scale": 1, "force_scale": 1}  # or they alone would tell the data apart
        train(f"d{seed}", QUICK | scales, seed=seed, data_path=name, progress=False)
    assert rows("d0", "d1", "d2") == [2, 1]
    for seed in (0, 1):
        killed(f"k{seed}", seed=seed)
    assert rows("k0", "k1") == [1, 1]
    for seed in (0, 1):
        train(f"k{seed}", progress=False)
    assert rows("k0", "k1") == [2]


@pytest.mark.usefixtures("_no_figures")
def test_refine_puts_the_finer_plants_cost_beside_the_usual_one(cli):
    train("run", QUICK, progress=False)
    options = ["run", "nudging", "ground-truth", "--range", "0:3", "--refine", 2]
    rows = json.loads(cli("evaluate", *options, "--json"))
    cases = evaluate("run", range="0:3")[0].cases
    for key, refine in (("cost", 1), ("refined_cost", 2)):
        scores = evaluate("run", "nudging", data=cases, overrides={"refine": refine})
        assert [row[key] for row in rows[:2]] == [score.cost for score in scores]
    assert all(row["refined_cost"] != row["cost"] for row in rows)
    assert "cost (refine 2)" in cli("evaluate", *options)
    cli("compare", *options, "--out", "report")
    assert float(csv_rows()[0]["cost (refine 2)"]) == rows[0]["refined_cost"]
    assert "refine" in cli("evaluate", "zero", "--refine", 0, status=2)


def test_rows_with_one_name_stay_apart():
    scores = evaluate("zero", "zero", config=SMALL, range="0:2")
    assert [group.name for group in grouped(scores)] == ["zero", "zero (row 2)"]


def test_round_off_is_no_yardstick(cli):
    flags = as_flags({"effort_weight": 0, "step_count": 4})
    out = cli("evaluate", "optimal", "nudging", "--solve", "--range", "0:4", "--json", *flags)
    assert [(row["cost_ratio"], row["excess_worst"]) for row in json.loads(out)] == [
        (None, None)
    ] * 2
    assert "round-off" in out


def test_beaten_best_costs_give_no_ratio_until_they_are_solved_again():
    cases = Cases.draw(SMALL, 3)
    best = evaluate("zero", data=cases, solve=True)[0].best_cost
    stale = replace(cases, best_cost=best * [1e3, 1, 0.5])
    scores = evaluate("zero", "ground-truth", data=stale)
    assert [score.cost_ratio for score in scores] == [None, None]
    assert "--solve" in tables.summary(scores)
    assert grouped(scores)[0].row()["cost ratio"] is None
    [again] = evaluate("ground-truth", data=stale, solve=True)
    np.testing.assert_allclose(again.best_cost, best * [1, 1, 0.5], rtol=1e-5)


def test_luck_may_beat_the_optimum_of_a_noisy_task():
    for noise, beaten in ((0, True), (0.1, False)):
        cases = replace(
            Cases.draw(SMALL.changed({"process_noise": noise}), 2), best_cost=np.ones(2)
        )
        assert objection(cases, [("close", np.full(2, 0.99))]) is None
        assert bool(objection(cases, [("lucky", np.array([0.5, 9]))])) == beaten


def test_a_report_too_large_to_keep_plays_its_pictured_cases_again(monkeypatch):
    drawn = []
    monkeypatch.setattr(page, "_figure", lambda *args: "")
    monkeypatch.setattr(page.drawing, "gif_bytes", lambda stage: b"")
    monkeypatch.setattr(page.plots, "space_time", lambda tracks, *rest: drawn.append(tracks))
    options = {"out": "report", "data": Cases.draw(SMALL, 9)}
    compare("nudging", "zero", **options)
    monkeypatch.setattr("burgers_rl.task.task.MAX_VALUES", 8 * 5 * 10)  # ten episodes, not 18
    monkeypatch.setattr(comparing, "KEPT_VALUES", 0)
    compare("nudging", "zero", **options)
    for kept, replayed in zip(drawn[:3], drawn[3:], strict=True):
        assert [track.title for track in kept] == [track.title for track in replayed]
        np.testing.assert_allclose(kept[0].states, replayed[0].states, atol=1e-6)


@pytest.mark.needs("minari")
def test_labels_globs_and_sweep_folders_name_their_rows(cli):
    for rate, seed in ((0.1, 0), (0.1, 1), (0.2, 0)):
        keys = {"learning_rate": rate, "seed": seed}
        train(f"sw/learning_rate={rate},seed={seed}", QUICK | keys, progress=False)
    Path("sw/report").mkdir()

    def rows(*words):
        return [(g.name, len(g.scores)) for g in grouped(evaluate(*words, range="0:2"))]

    assert rows("sw") == [("diffphys, learning_rate 0.1", 2), ("diffphys, learning_rate 0.2", 1)]
    assert rows("Ours=sw/learning_rate=0.1,*", "Rest=zero") == [("Ours", 2), ("Rest", 1)]
    assert rows("A=sw/*0.1,seed=0", "B=sw/*0.1,seed=1") == [("A", 1), ("B", 1)]
    assert rows("All=sw")[1] == ("All: diffphys, learning_rate 0.2", 1)
    assert "no run folder 'sx/*'" in cli("evaluate", "A=sx/*", status=2)
    assert "3 runs" in cli("record", "sw", "--out", "r-v0", status=2)


@pytest.mark.needs("minari")
def test_info_describes_what_is_stored_and_runs_none_of_its_code(cli):
    def idle(u, force, goal, step):
        return 0 * u

    train("runs/done", QUICK, running_cost=idle, progress=False)
    killed("runs/dead")
    cli("generate", "x.npz", "--count", 3, "--task", "book")
    cli("record", "zero", "--out", "r-v0", "--count", 2, *as_flags(TINY_TASK))
    dead, done = json.loads(cli("info", "runs", "--json"))
    assert (dead["finished"], done["finished"], done["steps"]) == ("no (0%)", "yes", 32)
    assert done["needs trust for"].endswith("idle")
    assert len(cli("info", "runs").splitlines()) == 3
    assert "budget: 32 steps" in cli("info", "runs/done")
    assert "may use: solver" in cli("info", "runs/done/best.safetensors")
    assert "cases: 3\ntask: book\n" in cli("info", "x.npz")
    assert f"episodes: 2\nsteps: 8\ntask: {SMALL.describe()}" in cli("info", "r-v0")
    assert "holds no runs" in cli("info", "runs/done/tensorboard", status=2)


@pytest.mark.usefixtures("_no_figures")
def test_the_latex_table_has_few_columns_unless_others_are_chosen(cli):
    def head(*flags):
        cli("compare", "nudging", "zero", "--range", "0:6", "--out", "report", *flags)
        return Path("report/table.tex").read_text().split("toprule\n")[1].partition(" \\\\")[0]

    assert head() == r"target & cost & cost ratio & 95\% over cases"
    assert head("--columns", "final MSE, cost") == "target & final MSE & cost"
    assert "did you mean 'cost'" in cli(
        "compare", "zero", "--out", "x", "--columns", "cots", status=2
    )
    [pair], rows = csv_rows("report/pairs.csv"), csv_rows()
    gap = float(rows[0]["cost ratio"]) - float(rows[1]["cost ratio"])
    assert float(pair["low"]) < float(pair["difference"]) == pytest.approx(gap)
    assert float(pair["cheaper on"]) == 1


def test_latex_typesets_numbers_and_leaves_names_alone():
    rows = [
        {"target": "a-1,000e-07", "cost": 293466.0, "low": -1077.0, "high": 1.5e-7, "seeds": None},
        {"target": "b", "cost": -0.5, "low": None, "high": None, "seeds": 3},
    ]
    assert tables.as_latex(tables.bracketed(rows)).split("midrule\n")[1].splitlines()[:2] == [
        r"a-1,000e-07 & $293\,466$ & $[-1\,077,\ 1.500{\times}10^{-7}]$ & -- \\",
        r"b & $-0.5000$ & -- & $3$ \\",
    ]


@pytest.mark.usefixtures("_no_figures")
def test_a_printed_table_has_no_negative_cost_and_no_advice():
    goal = np.zeros((5, 8))
    goal[0] = 1  # one dear case, so that Student's interval reaches below zero
    compare("zero", out="report", data=Cases(0 * goal, goal, task=SMALL))
    assert 0 < float(csv_rows()[0]["low over cases"]) < float(csv_rows()[0]["cost"])
    text = Path("report/table.tex").read_text()
    assert "no best-known costs. Intervals are for the cost." in text
    assert "--solve" in Path("report/index.html").read_text()
