"""Whatever a user passes takes effect or is refused, and a run is scored on its own problem."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from conftest import DATA, TINY, TINY_TASK, as_flags, skip_without

from burgers_rl import (
    Cases,
    ExperimentFolder,
    Task,
    UserError,
    evaluate,
    learners,
    rollout,
    sweep,
    train,
)
from burgers_rl.experiment.config import RunSettings

# For each key of the task: another value, and the keys without which it has no effect.
CHANGES = {
    "cells": (9, {}), "length": (2, {}), "boundary": ("periodic", {}), "dt": (0.05, {}),
    "viscosity": (0.01, {}), "diffusion_substeps": (3, {}), "scheme": ("reference", {}),
    "step_count": (3, {}), "process_noise": (0.1, {}), "refine": (2, {}),
    "backend": ("phiflow", {}), "max_force": (0.1, {}), "unforced_cells": ("1:2", {}),
    "actuators": (2, {}), "actuator_width": (1, {"actuators": 2}),
    "actuator_shape": ("boxcar", {"actuators": 2}), "control": ("boundary", {}),
    "hidden_cells": ("1:3", {}), "sensor_noise": (0.1, {}), "sensors": (2, {}),
    "sensor_delay": (1, {"sensors": 2}), "final_reward_factor": (0, {}), "effort_weight": (2, {}),
    "effort_on": ("actions", {"actuators": 2}), "score_hidden": (False, {"hidden_cells": "1:3"}),
    "state_weight": (1, {}), "state_cost_at": ("start", {"state_weight": 1}),
    "state_limit": (0.1, {}), "limit_weight": (1, {"state_limit": 0.1}),
    "running_cost": (lambda u, force, goal, step: u * u, {}), "sampler": ("shock", {}),
    "left_boundary": ({"value": 1}, {}), "right_boundary": ({"type": "neumann"}, {}),
    "bottom_boundary": ({"noise": 1}, {}), "top_boundary": ({"controlled": True}, {}),
    "clip_force": (True, {}), "amplitude": (2, {}), "bumps": (3, {}),
}  # fmt: skip


def behaviour(task):
    run = rollout(task, Cases.draw(task, 2), lambda obs: np.full((2, task.action_size), 99))
    return run.observations.tolist(), run.cost.tolist()


@pytest.mark.parametrize("key", Task.config_keys())
def test_each_task_key_takes_effect_or_is_refused(key):
    if key == "backend":
        skip_without("phi")
    value, needs = CHANGES[key]
    grid = {"cells": (4, 4)} if key in ("bottom_boundary", "top_boundary") else {}
    base = Task(**TINY_TASK | grid | needs)
    assert behaviour(base.changed({key: value})) != behaviour(base)
    if needs:
        with pytest.raises(UserError, match=f"{key} has no effect"):
            Task(**{key: value})


@pytest.mark.parametrize(
    "command",
    [
        "generate x.npz",
        "evaluate zero",
        "render zero --out x.gif",
        "compare zero --out x",
        "record zero --out x-v0",
    ],
)
def test_a_key_of_training_is_refused_by_commands_that_train_nothing(cli, command):
    if command.startswith("record"):
        skip_without("minari")
    owners = [RunSettings, *(learners.find(name).Settings for name in learners.BUILT_IN)]
    for key in {key for owner in owners for key in owner.config_keys()}:
        assert f"{key} is a setting of training" in cli(
            *command.split(), "--set", f"{key}=1", status=2
        )
    error = cli(*command.split(), "--set", "state_wieght=1", status=2)
    assert "unknown task key 'state_wieght'; did you mean 'state_weight'" in error
    assert not os.listdir()


def test_a_config_file_may_hold_the_keys_of_other_commands(cli):
    Path("x.toml").write_text("seed = 3\ndt = 0.02\n[ppo]\nclip_range = 0.1")
    cli("generate", "x.npz", "--count", 1, "--config", "x.toml")
    assert Cases.load("x.npz").task == Task(dt=0.02)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train r --seed 1 --set seed=2", "seed is given twice"),
        ("train r --set dt=0.1 --set dt=0.2", "dt is given twice"),
        ("evaluate zero --task book --set task=fine", "given twice"),
        ("evaluate zero --checkpoint latest", "checkpoint has no effect"),
        ("record zero --out r-v0 --range 0:3 --count 9", "count and seed"),
        ("train r --set fresh_cases=true --set train_range=300:400", "train_range has no effect"),
        ("evaluate zero --set task=''", "unknown task ''"),
        ("train r --set fresh_cases=true", "fresh_cases has no effect"),
        ("train r --set test_range=2000:2100", "outside the set"),
        ("train r --set algo=[1,2]", "algo must be text"),
        ("train r --set data_path=5", "data_path must be text"),
        ("train r --data plain.npz --set sampler=shock", "sampler has no effect"),
        ("evaluate zero --data plain.npz --set bumps=5", "bumps has no effect"),
        ("evaluate zero --data varied.npz --set viscosity=0.01", "leave out one of them"),
        ("evaluate zero --data typo.npz", "did you mean 'viscosity'"),
        ("evaluate zero --set network=some:Net", "no run has this one"),
        (f"evaluate zero --task default --data {DATA / 'scenes'}", "need the task book"),
        ("train r --set progress=1", "no config key"),
        ("evaluate zero --trust my/code.py", "name of a module"),
    ],
)
def test_options_that_could_not_all_take_effect_are_refused(cli, command, message):
    if command.startswith("record"):
        skip_without("minari")
    fields = {"initial": np.zeros((2, 32)), "goal": np.ones((2, 32))}
    np.savez("plain.npz", **fields, viscosity=0.003)
    np.savez("varied.npz", **fields, viscosity=[0.01, 0.02])
    np.savez("typo.npz", **fields, task=json.dumps({"format": 1, "task": {"viscocity": 1}}))
    assert message in cli(*command.split(), status=2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"goals": 0}, "unknown key.*'goals'; did you mean 'goal'"),
        ({"viscosity": np.ones(2)}, "viscosity per case"),
        ({"force": np.zeros((2, 8))}, "does not lead to its 'goal'"),
    ],
)
def test_all_of_a_samplers_output_counts(extra, message):
    arrays = {"initial": np.zeros((2, 8)), "goal": np.ones((2, 8))} | extra
    with pytest.raises(UserError, match=message):
        Cases.draw(Task(**TINY_TASK, sampler=lambda task, count, rng: arrays), 2)


@pytest.mark.parametrize(
    "line",
    [
        {"viscosity": 0.01},
        {"learning_rate": 0.1},
        {"seed": 4},
        {"algo": "a2c"},
        {"gae_lambda": 0.9},
    ],
)
def test_a_line_that_is_deleted_from_the_config_is_noticed(cli, line):
    Path("x.toml").write_text(tomli_w.dumps(TINY | line))
    cli("train", "run", "--config", "x.toml", "--steps", 16, "--set", "length=2")
    cli("train", "run", "--config", "x.toml", "--steps", 32)  # flags need no repeating
    Path("x.toml").write_text(tomli_w.dumps(TINY))
    error = cli("train", "run", "--config", "x.toml", "--steps", 48, status=2)
    assert f"given): {next(iter(line))} (" in error
    assert "48 steps" in cli("train", "run", "--steps", 48)


def test_another_learners_table_does_not_hinder_a_resume():
    keys = TINY_TASK | {"algo": "diffphys", "val_range": "100:102", "ppo": {"widths": [4, 6]}}
    assert [train("run", keys, steps=n, progress=False).steps for n in (96, 192)] == [96, 192]


def test_a_task_object_describes_the_whole_task_on_resume():
    train("run", task=Task(**TINY_TASK, viscosity=0.01), steps=0, progress=False)
    with pytest.raises(UserError, match=r"viscosity \(0.01 vs 0.003\)"):
        train("run", task=Task(**TINY_TASK), steps=1)


def test_a_line_that_is_deleted_from_a_sweep_is_noticed():
    train("out/seed=0", TINY | {"viscosity": 0.01, "seed": 0, "steps": 16}, progress=False)
    Path("sweep.toml").write_text(tomli_w.dumps(TINY | {"steps": 16, "grid": {"seed": [0]}}))
    with pytest.raises(UserError, match=r"viscosity \(0.01 vs 0.003\)"):
        sweep("sweep.toml", "out")


def test_a_run_of_one_named_task_does_not_resume_as_another(cli):
    cli("train", "run", "--task", "book", "--steps", 16, *as_flags(TINY))
    assert "32 steps" in cli("train", "run", "--task", "book", "--steps", 32)
    assert "scheme" in cli("train", "run", "--task", "default", "--steps", 48, status=2)


@pytest.fixture
def own_data():
    task, rng = Task(**TINY_TASK), np.random.default_rng(0)
    waves = rng.normal(size=(12, 1)) * np.sin(np.pi * task.axes()[0])
    Cases(waves, -waves, task=task).save("waves.npz")
    keys = {"test_range": "0:3", "val_range": "3:6", "data_path": "waves.npz"}
    train("run", TINY | keys, steps=16, progress=False)


@pytest.mark.usefixtures("own_data")
@pytest.mark.needs("minari")
def test_a_run_is_scored_on_its_own_test_cases(cli):
    run, zero = json.loads(cli("evaluate", "run", "zero", "--json"))
    assert run["data"] == zero["data"] == "waves.npz, cases 0:3"
    assert "its own data" in cli("record", "run", "--out", "r-v0", status=2)
    train("other", TINY, steps=0, progress=False)
    assert "different data" in cli("evaluate", "run", "other", status=2)
    train("next", start_from="run", steps=0, progress=False)
    assert evaluate("next", range="0:12")[0].seen == {"validated": 3, "trained": 6}
    Cases.draw(Task(**TINY_TASK), 12).save("waves.npz", force=True)
    assert "no longer the data" in cli("evaluate", "run", status=2)
    os.remove("waves.npz")
    assert "give it with --data" in cli("evaluate", "run", status=2)


@pytest.mark.usefixtures("own_data")
def test_a_policy_file_holds_no_local_path_and_asks_for_its_data(cli):
    train("next", start_from="run", algo="bc", teacher="run", steps=0, progress=False)
    for name in ("run", "next"):
        assert str(Path.cwd()).encode() not in Path(name, "best.safetensors").read_bytes()
    assert "give it with --data" in cli("evaluate", "run/best.safetensors", status=2)
    [score] = evaluate("run/best.safetensors", data="waves.npz")
    assert score.cost == evaluate("run")[0].cost


NOISY = """
import json
from burgers_rl import evaluate, train
keys = json.loads({keys!r})
train("run", keys, steps={steps}, progress=False)
[score] = evaluate("zero", config=keys, range="0:50")
print(json.dumps([score.cost, evaluate("run", range="90:300")[0].seen]))
"""


def test_noise_and_identity_do_not_hang_on_the_cpus_rounding():
    keys = json.dumps(
        TINY | {"task": "book", "algo": "diffphys", "process_noise": 1, "data_path": "fixed-set"}
    )
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    plain = {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": " ".join(found)}
    results = []
    for steps, env in ((16, {}), (32, plain)):
        command = [sys.executable, "-c", NOISY.format(keys=keys, steps=steps)]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    assert results[0][1] == results[1][1] == {"validated": 8, "trained": 192}
    assert ExperimentFolder("run").state()["steps"] == 32


@pytest.mark.parametrize(
    "keys", [{"task": "book", "cells": 11}, {"cells": 10, "actuators": 3, "refine": 2}]
)
def test_inference_mode_leaves_nothing_that_breaks_later_gradients(keys):
    keys = TINY | keys
    with torch.inference_mode():
        inside = evaluate("nudging", "mpc", "lqr", "optimal", config=keys, range="0:2")
    outside = evaluate("nudging", "mpc", "lqr", "optimal", config=keys, range="0:2")
    assert [score.cost for score in inside] == [score.cost for score in outside]
    assert train("run", keys, algo="diffphys", steps=16, progress=False).steps == 16
