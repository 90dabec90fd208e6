"""A user's scheme or running_cost that draws random numbers, or that overflows."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from conftest import TINY_TASK

from burgers_rl import Cases, Task, UserError, evaluate
from burgers_rl.controllers import Mpc, Optimal

NOISE_SOURCES = {
    "torch": torch.rand_like,
    "numpy": lambda u: torch.tensor(np.random.rand(*u.shape)).to(u),
    "python": lambda u: torch.full_like(u, random.random()),
}


def make_random_task(key, source):
    draw_noise = NOISE_SOURCES[source]
    functions = {
        "scheme": lambda u, force, task: u + task.dt * (force + draw_noise(u)),
        "running_cost": lambda u, force, goal, step: draw_noise(u) * u**2,
    }
    return Task(**TINY_TASK, **{key: functions[key]})


@pytest.mark.parametrize("source", NOISE_SOURCES)
@pytest.mark.parametrize("key", ["scheme", "running_cost"])
def test_evaluate_random_user_code_gives_each_case_the_same_noise(key, source):
    def draw_and_return_zero(obs):
        NOISE_SOURCES[source](torch.zeros(3))
        return np.zeros((len(obs), 8))

    task = make_random_task(key, source)
    first, second = evaluate("zero", draw_and_return_zero, task=task, range="0:3")
    [alone] = evaluate("zero", task=task, range="2:3")
    assert first.per_case["cost"].tolist() == second.per_case["cost"].tolist()
    assert alone.cost == pytest.approx(first.per_case["cost"][2], rel=1e-6)


def test_evaluate_random_scheme_varies_by_case_and_step_and_restores_the_generator():
    zeros, state = np.zeros((2, 8)), torch.get_rng_state()
    cases = Cases(zeros, zeros, identity=[1, 2], task=make_random_task("scheme", "torch"))
    increments = np.diff(evaluate("zero", data=cases, keep=True)[0].states, axis=1)
    assert len(np.unique(increments[..., 0].round(5))) == 8
    assert torch.equal(torch.get_rng_state(), state)


def test_planners_random_scheme_scores_repeat():
    task = make_random_task("scheme", "torch")
    controllers = "nudging", "lqr", Mpc(task, first_iterations=8), Optimal(task, 12)
    first, second = (evaluate(*controllers, task=task, range="0:2") for _ in range(2))
    assert [score.cost for score in first] == [score.cost for score in second]


@pytest.mark.parametrize(
    "planner", [partial(Optimal, iterations=40), partial(Mpc, first_iterations=24)]
)
def test_planner_overflow_at_a_trial_point_backs_off(planner):
    overflow_count = 0

    def step_with_overflow(u, force, task):
        nonlocal overflow_count
        int(u.detach().abs().max())  # like a substep count, this raises on a NaN
        overflow_count += int((force.abs() > 4).any())
        return torch.where(force.abs() > 4, torch.inf, u + task.dt * force)

    def step_linearly(u, force, task):
        return u + task.dt * force

    fields = np.zeros((2, 8)), np.outer([1.0, 1.2], np.ones(8))
    expected, score = (
        evaluate(planner(task), data=Cases(*fields, task=task))[0]
        for task in (Task(**TINY_TASK, scheme=f) for f in (step_linearly, step_with_overflow))
    )
    assert overflow_count
    assert score.cost == pytest.approx(expected.cost, rel=0.02)


def test_planner_scheme_that_always_overflows_is_named():
    task = Task(**TINY_TASK, scheme=lambda u, force, task: (u + force + 1) / 0)
    with pytest.raises(UserError, match="the scheme .* returned a NaN or an infinity"):
        evaluate("optimal", data=Cases(np.zeros(8), np.ones(8), task=task))
