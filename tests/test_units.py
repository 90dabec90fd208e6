"""Controllers and learners on the user's data: the cost ratio does not depend on the units."""

from functools import cache

import numpy as np
import pytest
import torch
from conftest import TINY_TASK
from learning import quick_keys

from burgers_rl import Cases, Task, evaluate, train
from burgers_rl.controllers import Mpc, Optimal
from burgers_rl.learners import BUILT_IN

TRACKING = {"viscosity": 0.02, "state_weight": 1, "effort_weight": 0.05, "final_reward_factor": 0}
TASK_KEYS = {
    "field": {},
    "actuators": {"actuators": 3, "process_noise": 0.05},
    "hidden": {"hidden_cells": "2:4"},
    "sensors": TRACKING | {"actuators": 4, "sensors": 3, "sensor_noise": 0.05},
    "boundary": TRACKING | {"control": "boundary", "final_reward_factor": 0.01},
}


def make_cases(kind, speed=1.0, length=1.0, count=8, **extra_keys):
    """One problem in units that multiply speeds and lengths, without amplitude and max_force."""
    task, time = Task(**TINY_TASK | TASK_KEYS[kind] | extra_keys), length / speed
    factors = {"length": length, "dt": time, "viscosity": speed * length, "sensor_noise": speed}
    factors["process_noise"] = speed / time**0.5
    # The effort is a squared force, or under boundary control a squared speed.
    factors |= (
        {"final_reward_factor": time**2} if kind == "boundary" else {"state_weight": time**-2}
    )
    task = task.changed({key: getattr(task, key) * factor for key, factor in factors.items()})
    waves = np.sin(np.pi * np.outer([1, 2], task.axes()[0]))
    initial, goal = speed * np.random.default_rng(0).uniform(-1, 1, (2, count, 2)) @ waves
    return Cases(initial, goal, task=task, identity=np.arange(count))  # `identity` seeds the noise


@cache
def compute_controller_ratios(kind, speed, length):
    cases = make_cases(kind, speed, length, count=2)
    task = cases.task
    controllers = ["lqr", Mpc(task, first_iterations=12, iterations=3), Optimal(task, 12)]
    zero, *scores = evaluate("zero", *controllers, *["nudging"] * task.by_field, data=cases)
    return [score.cost / zero.cost for score in scores]


@pytest.mark.parametrize("kind", TASK_KEYS)
@pytest.mark.parametrize(("speed", "length"), [(0.01, 0.01), (70, 3)])
def test_controllers_in_other_units_give_the_same_cost_ratio(kind, speed, length):
    ratios = compute_controller_ratios(kind, speed, length)
    assert ratios == pytest.approx(compute_controller_ratios(kind, 1, 1), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "algo"),
    [("field", algo) for algo in BUILT_IN]
    + [(kind, algo) for kind in ("sensors", "boundary") for algo in ("ppo", "diffphys")],
)
def test_learner_in_other_units_gives_the_same_cost_ratio(kind, algo):
    ratios = []
    for index, (speed, length) in enumerate([(1, 1), (2**-7, 2**-7), (2**6, 2**2)]):
        make_cases(kind, speed, length).save(f"{index}.npz")
        keys = quick_keys(algo) | {"test_range": "0:2", "val_range": "2:3", "steps": 32}
        keys |= {"teacher": "nudging"} if algo in ("bc", "gail") else {}
        keys |= {} if algo == "stock-ppo" else {"optimiser": "adam", "learning_rate": 0.02}
        train(f"run{index}", keys, algo=algo, data_path=f"{index}.npz", progress=False)
        score, zero = evaluate(f"run{index}", "zero", checkpoint="latest")
        ratios.append(score.cost / zero.cost)
    assert ratios == pytest.approx([ratios[0]] * 3, rel=1e-3)


@pytest.mark.parametrize("keys", [{"amplitude": 100}, {"sampler": "pulse"}])
def test_filters_on_user_data_ignore_the_sampler(keys):
    default, changed = (
        evaluate("lqr", "mpc", data=make_cases("sensors", count=1, **extra)) for extra in ({}, keys)
    )
    assert [score.cost for score in changed] == [score.cost for score in default]


@pytest.mark.parametrize("name", ["lqr", "mpc"])
def test_filters_all_zero_case_costs_nothing(name):
    cases = Cases(np.zeros(8), np.zeros(8), task=Task(**TINY_TASK, sensors=2))
    assert evaluate(name, data=cases)[0].cost < 1e-20


@pytest.mark.parametrize("keys", [{}, {"sensors": 2}, {"hidden_cells": "1:2"}])
def test_controllers_refined_2d_plant_give_a_score(keys):
    task = Task(cells=[4, 4], step_count=2, refine=2, **keys)
    scores = evaluate("lqr", Mpc(task, first_iterations=4), task=task, range="0:2")
    assert np.isfinite([score.cost for score in scores]).all()


@pytest.mark.parametrize("kind", ["actuators", "sensors", "boundary"])
def test_controllers_under_float64_default_give_the_same_cost(kind):
    expected = compute_controller_ratios(kind, 1, 1)
    torch.set_default_dtype(torch.float64)
    try:
        assert compute_controller_ratios.__wrapped__(kind, 1, 1) == pytest.approx(expected, 1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
