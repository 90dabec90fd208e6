import json
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, run_python

from burgers_rl import BurgersTraining, Cases, Task, train
from burgers_rl.experiment.config import parse_assignment, read_config


def test_help_and_import_load_nothing_heavy():
    out = run_python(
        "import sys, burgers_rl.cli\n"
        "try: burgers_rl.cli.main(['--help'])\n"
        "except SystemExit: print([*{'torch', 'matplotlib', 'phi', 'ray'} & {*sys.modules}])"
    )
    assert "evaluate" in out
    assert out.endswith("[]\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate zero --data none.npz", "none.npz: No such file"),
        ("evaluate zero --config none.toml", "none.toml: No such file"),
        ("evaluate zero --range 900:1100", "outside the set of 1000"),
        ("evaluate zero --range 5:5", "A < B"),
        ("evaluate zero --range five", "A:B"),
        ("evaluate zero --data wide.npz", "resolution"),
        ("evaluate zero --data typo.toml", "not a readable .npz"),
        ("evaluate zero --config typo.toml", "did you mean 'viscosity'"),
        ("evaluate zero --set dt", "key=value"),
        ("evaluate zero --set dt=0,03", "finite number"),
        ("evaluate zero --device tpu9", "cannot use device"),
        ("evaluate runs/none", "no run folder"),
        ("evaluate .", "not a run folder"),
        ("evaluate wide.npz", "no checkpoint"),
        ("render zero --case 100 --out x.gif", "outside"),
        ("render zero --out x.mp4", ".gif"),
        ("render zero --live", "needs a display"),
        ("train run --config typo.toml", "did you mean 'viscosity'"),
        ("train run --algo pop", "unknown algorithm"),
        ("train run --minutes nan", "finite"),
        ("train run --seed -1", "at least 0"),
        (
            "evaluate zero --task book --set cells=128 --set diffusion_substeps=1",
            "diffusion_substeps to 3",
        ),
        ("train run --set n_envs=60000 --algo diffphys", "limit"),
        ("generate x.npz --count 1e9", "1,000,000"),
        ("generate wide.npz/x.npz", "cannot write"),
        ("export zero", "only an actor"),
        ("bench sovler", "did you mean 'solver'"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(cli, command, message):
    np.savez("wide.npz", initial=np.zeros((2, 64)), goal=np.zeros((2, 64)))
    Path("typo.toml").write_text("viscocity = 0.01")
    error = cli(*command.split(), status=2)
    assert message in error
    assert error.count("\n") == 1


def test_evaluate_prints_json_and_saves_each_case(cli, run):
    command = ["evaluate", run, "ground-truth", "--range", "5:9", "--json"]
    scores = json.loads(cli(*command, "--save", "out.npz"))
    assert [(s["target"], s["cases"], s["privileged"]) for s in scores] == [
        ("run", 4, False),
        ("ground-truth", 4, True),
    ]
    assert json.loads(cli(*command))[0]["cost"] == scores[0]["cost"]
    with np.load("out.npz") as saved:
        assert saved["cost"].mean(1).tolist() == [s["cost"] for s in scores]
        assert saved["states"].shape == (2, 4, 33, 32)
        assert saved["forces"].shape == (2, 4, 32, 32)
        assert saved["case"].tolist() == [5, 6, 7, 8]
    assert "--force" in cli(*command, "--save", "out.npz", status=2)


def test_which_task_is_scored(cli, run):
    train("small", TINY, steps=0, progress=False)
    assert json.loads(cli("evaluate", "small", "zero", "--json"))[0]["cost_ratio"] is None
    assert "cells" in cli("evaluate", "small", run, status=2)
    assert "--transfer" in cli("evaluate", run, "--set", "viscosity=0.006", status=2)
    Cases.draw(Task(), 2).save("x.npz")
    out = cli("evaluate", "small", run, "--data", "x.npz", "--transfer").splitlines()
    assert ["another task" in line for line in out[:3]] == [False, True, False]


def test_a_folder_named_like_a_built_in_is_ambiguous(cli, run):
    run.rename("zero")
    assert "./zero" in cli("evaluate", "zero", status=2)
    assert json.loads(cli("evaluate", "./zero", "--json"))[0]["cost_ratio"] < 10


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("dt=1e-2", 0.01),
        ("dt = .5", 0.5),
        ("cells=16,16", [16, 16]),
        ("cells=[16, 16]", [16, 16]),
        ("scheme=central", "central"),
        ("dagger=True", True),
        ("val_range=10:20", "10:20"),
        ("hidden_cells=10:20,25:30", ["10:20", "25:30"]),
        ("teacher=my.module:f", "my.module:f"),
    ],
)
def test_assignments_as_people_type_them(text, value):
    assert parse_assignment(text)[1] == value


def test_a_config_saved_on_windows():
    Path("x.toml").write_bytes(b"\xef\xbb\xbfdt = 0.01\r\n\r\nscheme = 'central'  \r\n")
    assert read_config("x.toml") == {"dt": 0.01, "scheme": "central"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ("seed = 1\ndt =\xa00.1", r"line 2, column 5): 'dt =\xa00.1'")],
)
def test_a_broken_config_shows_what_is_wrong(cli, text, message):
    Path("x.toml").write_text(text, encoding="utf-8")
    assert message in cli("evaluate", "zero", "--config", "x.toml", status=2)


def test_the_originals_training_class():
    training = BurgersTraining("run", n_envs=2, steps_per_rollout=64, n_epochs=2, batch_size=32)
    training.train(n_rollouts=2, save_freq=1)
    controlled, truth, uncontrolled = training.infer_test_set_frames()
    assert controlled.shape == truth.shape == uncontrolled.shape == (33, 100, 32)
    assert (
        np.abs(controlled[-1] - truth[-1]).mean()
        < 0.1 * np.abs(uncontrolled[-1] - truth[-1]).mean()
    )
    assert training.infer_test_set_forces().shape == (100,)
    assert training.get_val_set_forces_data()[1].tolist() == [0, 256]
    assert training.predict(np.zeros((3, 32, 3))).shape == (3, 32)
    assert len(training.plot().axes) == 2
