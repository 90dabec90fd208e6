"""The original's training class, as its notebook uses it."""

import shutil

import numpy as np
import pytest
from conftest import DATA, TINY, skip_without
from IPython.core.formatters import DisplayFormatter

from burgers_rl import BurgersFixedSetEnv, BurgersTraining, Task, train


def test_the_notebooks_loop_over_the_env():
    training = BurgersTraining("run", **TINY)
    obs = training.reset_env()
    for _ in range(4):
        obs, rewards, dones, infos = training.step_env(training.predict(obs))
    assert (obs.shape, rewards.shape, dones.all()) == ((4, 8, 3), (4,), True)
    assert infos[0]["episode"]["r"] < 0


def test_scenes_validate_and_test_and_training_cases_are_fresh():
    for k in range(3):
        shutil.copytree(DATA / "scenes" / "sim_000000", f"scenes/sim_{k:06d}")
    ranges = {"test_range": range(1), "val_range": range(1, 2)}
    BurgersTraining("run", data_path="scenes", n_envs=2, **ranges).train(1, progress=False)
    training = BurgersTraining("run")
    assert training.config.task == Task.named("book")
    assert not len(training.folder.seen_cases()["trained"])
    assert training.infer_test_set_forces().shape == (1,)
    env = BurgersFixedSetEnv("scenes", range(1))
    assert env.task == training.config.task
    np.testing.assert_array_equal(env.cases.goal, training._test_cases().goal)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, "default"),
        ({"task": "book"}, "book"),
        ({"backend": "phiflow", "val_range": range(100, 101)}, "book"),
    ],
)
def test_which_task_it_trains(keys, name):
    if "backend" in keys:
        skip_without("phi")
    assert BurgersTraining("run", **keys).env.task == Task.named(name)


def test_a_fresh_notebook_shows_a_picture_and_a_short_summary():
    shown = DisplayFormatter().format
    summary = shown(train("run", TINY, steps=0, progress=False))[0]["text/plain"]
    assert summary.startswith("Progress(0 steps")
    assert len(summary) < 80
    assert "image/png" in shown(BurgersTraining("run").plot())[0]
