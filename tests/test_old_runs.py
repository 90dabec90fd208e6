"""What format 1 stored keeps its meaning, though the defaults have changed."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from conftest import DATA, TINY, as_flags

from burgers_rl import Cases, ExperimentFolder, Task, evaluate, load_policy, sweep, train
from burgers_rl.experiment.data import hashed

COMMAND = TINY | {"critic_widths": [4]}  # the keys that made tests/data/format1/run


def old_run(path="old", inputs=None, **changes):
    """That run, as if it had been started with further keys."""
    shutil.copytree(DATA / "format1" / "run", path)
    record = json.loads(Path(path, "run.json").read_text())
    record["config"] |= changes
    record["inputs"] = inputs or {}
    Path(path, "run.json").write_text(json.dumps(record))
    Path(path, "config.toml").write_text(tomli_w.dumps(record["config"]))


@pytest.mark.parametrize(
    "flags",
    [[], as_flags(COMMAND), ["--config", "old.toml"], ["--task", "book", *as_flags(COMMAND)]],
)
def test_repeating_the_old_command_resumes_on_the_old_physics(cli, flags):
    old_run()
    Path("old.toml").write_text(tomli_w.dumps(COMMAND))
    assert "96 steps" in cli("train", "old", "--steps", 96, *flags)
    config = ExperimentFolder("old").config()
    assert (config["scheme"], config["field_scale"], config["force_scale"]) == ("reference", 1, 1)
    assert "112 steps" in cli("train", "old", "--steps", 112, *flags)


def test_an_old_config_that_now_names_its_task_resumes(cli):
    old_run(actuators=8, actuator_width=0.5, score_hidden=False)  # the last has no effect
    assert Task.stored(ExperimentFolder("old").config()).actuators == 8
    Path("sparse.toml").write_text("task = 'sparse'")
    assert "96 steps" in cli(
        "train", "old", "--steps", 96, "--config", "sparse.toml", *as_flags(TINY)
    )


@pytest.mark.parametrize("flags", [["--task", "default"], ["--set", "scheme=muscl"]])
def test_asking_an_old_run_for_the_new_physics_is_refused(cli, flags):
    old_run()
    error = cli("train", "old", "--steps", 96, *as_flags(COMMAND), *flags, status=2)
    assert "scheme ('reference' vs 'muscl')" in error


def test_a_line_that_is_deleted_from_an_old_config_is_noticed(cli):
    old_run()
    Path("old.toml").write_text(tomli_w.dumps({k: v for k, v in COMMAND.items() if k != "dt"}))
    assert "dt (0.1 vs 0.03)" in cli("train", "old", "--config", "old.toml", status=2)


def test_an_old_sweep_finishes_on_the_physics_that_it_began_with():
    old_run("out/seed=0")
    Path("sweep.toml").write_text(tomli_w.dumps(COMMAND | {"steps": 64, "grid": {"seed": [0, 1]}}))
    outcome = sweep("sweep.toml", "out")
    assert not outcome.failed
    assert len(outcome.reports) == 1
    old, new = (tomllib.loads(Path(f"out/seed={k}/config.toml").read_text()) for k in (0, 1))
    assert new == old | {"seed": 1}


def test_a_fixed_set_run_resumes_whatever_the_last_bits_of_its_cases(cli):
    old_run(inputs={"data": "the hash on another CPU"}, data_path="fixed-set")
    Path("old/cases.safetensors").unlink()
    assert evaluate("old", range="95:205")[0].seen == {"validated": 8, "trained": 97}
    assert "96 steps" in cli("train", "old", "--steps", 96)


def test_an_old_run_keeps_a_plain_file_whose_force_it_ignored(cli):
    drawn = Cases.draw(load_policy(DATA / "format1" / "run").task, 120)
    np.savez("x.npz", initial=drawn.initial, goal=drawn.goal, force=2 * drawn.force)
    old_run(inputs={"data": hashed(drawn)}, data_path=str(Path("x.npz").absolute()))
    assert "x.npz, cases 0:100" in cli("evaluate", "old")
    assert train("old", steps=96, progress=False).steps == 96
    assert str(Path.cwd()).encode() not in Path("old/latest.safetensors").read_bytes()


def test_an_old_command_may_repeat_a_key_that_had_no_effect(cli):
    old_run(actuator_width=1.0, test_range="2000:2100")
    assert "96 steps" in cli("train", "old", "--steps", 96, "--set", "actuator_width=1.0")
    assert evaluate("old", range="0:2")[0].cost > 0


@pytest.mark.parametrize("name", ["default", "2d"])
def test_resume_of_named_task_keeps_stored_scheme_and_viscosity(name):
    """As release 0.2.0 stored it: these two values were the task's, and the user gave neither."""
    keys = {"task": name, "step_count": 2, "n_envs": 2, "val_range": "100:101", "algo": "diffphys"}
    train("run", **keys, scheme="conservative", viscosity=0.003, steps=4, progress=False)
    record = json.loads(Path("run/run.json").read_text())
    for key in ("scheme", "viscosity"):
        record["origins"]["flags"].remove(key)
    Path("run/run.json").write_text(json.dumps(record))
    assert train("run", **keys, steps=8, progress=False).steps == 8
    task = load_policy("run").task
    assert (task.scheme, task.viscosity) == ("conservative", 0.003)
