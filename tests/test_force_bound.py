"""A max_force that the user did not give clips nothing. A given one clips, also after storage."""

import shutil

import numpy as np
import pytest
import torch
from conftest import DATA, TINY, TINY_TASK
from learning import quick_keys

from burgers_rl import BurgersEnv, Cases, Task, UserError, evaluate, load_policy, rollout, train
from burgers_rl.task.bound import warn_of_clipping


def measure_peak_force(task):
    """The largest value that acts under a constant action of 99."""
    cases = Cases(np.zeros(8), np.zeros(8), task=task)
    trajectories = rollout(task, cases, lambda obs: np.full((1, task.action_size), 99))
    return trajectories.forces.max().item()


def make_large_cases(**keys):
    cases = Cases.draw(Task(cells=8, step_count=4), 2)
    return Cases(100 * cases.initial, 100 * cases.goal, task=cases.task.changed(keys))


@pytest.mark.parametrize("keys", [{}, {"actuators": 4}, {"control": "boundary"}])
def test_rollout_default_max_force_does_not_clip(keys):
    task = Task(**TINY_TASK | keys)
    assert task.max_force < 99 <= measure_peak_force(task)
    for clipping_keys in ({"max_force": task.max_force}, {"clip_force": True}):
        assert measure_peak_force(task.changed(clipping_keys)) == pytest.approx(task.max_force)


def test_evaluate_default_max_force_scores_like_a_loose_one():
    names = "nudging", "lqr", "mpc", "optimal"
    default, loose = (
        evaluate(*names, data=make_large_cases(**keys)) for keys in ({}, {"max_force": 1e9})
    )
    assert [score.cost for score in default] == pytest.approx([score.cost for score in loose])


def test_sampler_default_max_force_keeps_the_force():
    def sample_large_force(task, count, rng):
        return {"initial": np.zeros((count, 8)), "force": np.full((count, 8), 99)}

    assert Cases.draw(Task(**TINY_TASK, sampler=sample_large_force), 1).force.min() == 99


def test_env_default_max_force_bounds_the_space_and_not_the_step():
    env = BurgersEnv(1, task=Task(**TINY_TASK), normalize_reward=False)
    env.reset()
    assert env.action_space.high.max() == 64
    assert env.step(np.full((1, 8), 99))[1][0] == pytest.approx(-8 * 99**2)


def test_rollout_action_clipped_to_the_default_space_warns(caplog):
    warn_of_clipping.cache_clear()
    task = Task(**TINY_TASK)
    measure_peak_force(task)
    assert not caplog.text
    rollout(task, Cases.draw(task, 1), lambda obs: np.full((1, 8), 64))
    assert "clipped to the default action space" in caplog.text


@pytest.mark.parametrize(("keys", "expected"), [({}, 99), ({"max_force": 64}, 64)])
def test_stored_task_keeps_whether_it_clips(keys, expected):
    task = Task(**TINY_TASK | keys)
    Cases.draw(task, 1).save("x.npz")
    train("run", TINY | keys, algo="diffphys", steps=0, progress=False)
    train("run", steps=16, progress=False)
    restored = [
        Cases.load("x.npz").task,
        load_policy("run").task,
        Task.from_dict(task.to_dict()),
        evaluate("zero", config="run/config.toml", range="0:1")[0].cases.task,
    ]
    assert [measure_peak_force(task) for task in restored] == [expected] * 4


def test_stored_task_of_format_1_is_book_without_clipping():
    task = load_policy(shutil.copytree(DATA / "format1" / "run", "run")).task
    assert (task.scheme, task.max_force, task.clip_force) == ("reference", 64, False)
    assert load_policy("pretrained", task="book").task == Task.named("book")


def test_cases_best_cost_without_clipping_is_dropped_under_an_active_bound():
    task = Task(**TINY_TASK)
    for best_cost, is_kept in ((100, True), (1e6, False)):
        cases = Cases(np.zeros(8), np.ones(8), best_cost=[best_cost], task=task)
        assert (cases.under(task.changed({"max_force": 64})).best_cost is not None) == is_kept


def test_task_max_force_without_clip_force_is_rejected():
    with pytest.raises(UserError, match="max_force or clip_force"):
        Task(max_force=2, clip_force=False)


def test_task_force_under_boundary_control_points_to_the_env():
    with pytest.raises(UserError, match="control = 'boundary'.*BurgersEnv"):
        Task.named("boundary").force(torch.ones(1, 2))


@pytest.mark.parametrize("algo", ["diffphys", "stock-ppo"])
def test_train_default_max_force_on_large_data_learns_like_a_loose_one(algo):
    fields = 300 * np.random.default_rng(0).uniform(-1, 1, (2, 4, 8))
    keys = quick_keys(algo) | {"test_range": "0:1", "val_range": "1:2", "steps": 16, "algo": algo}
    costs = []
    for name, bound in (("default", {}), ("loose", {"max_force": 1e9})):
        Cases(*fields, task=Task(**TINY_TASK | bound)).save(f"{name}.npz")
        train(name, keys, data_path=f"{name}.npz", progress=False)
        costs.append(evaluate(name, checkpoint="latest")[0].cost)
    assert costs[0] == pytest.approx(costs[1], rel=1e-6)


def test_train_format_2_run_resumes_with_a_config_that_lists_max_force():
    shutil.copytree(DATA / "format2" / "run", "run")
    shutil.copy("run/config.toml", "old.toml")
    assert train("run", "old.toml", steps=256, progress=False).steps >= 256
    assert train("run", steps=288, progress=False).steps >= 288
