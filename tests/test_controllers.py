import json

import numpy as np
import pytest
import torch
from conftest import TINY_TASK
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from burgers_rl import Cases, Task, evaluate, load_policy, rollout
from burgers_rl.controllers import Mpc, Optimal, solve
from burgers_rl.controllers.lbfgs import minimise
from burgers_rl.controllers.planners import PLANNERS
from burgers_rl.experiment.process import borrowed
from burgers_rl.rollouts.references import GroundTruth

SMALL = Task.from_dict(TINY_TASK)


def test_scores_on_the_built_in_test_cases():
    ratios = [
        s.cost_ratio for s in evaluate("zero", "ground-truth", "nudging", "pretrained", task="book")
    ]
    assert ratios[:3] == pytest.approx([990.4, 1.394, 1.675], rel=2e-3)
    assert 1 < ratios[3] < 1.015


def test_optimal_and_mpc_come_within_a_percent_without_the_ground_truth():
    from burgers_rl.task import sets

    full = sets.builtin(Task(), range(8))
    blind = Cases(full.initial, full.goal, best_cost=full.best_cost)
    for score in evaluate("optimal", "mpc", data=blind):
        assert 0.995 < score.cost_ratio < 1.01


def test_optimal_finds_the_exact_answer_of_a_linear_problem():
    task = SMALL.changed({"viscosity": 0, "length": 1e6})  # too wide for anything to move
    cases = Cases(np.zeros((1, 8)), np.ones((1, 8)), task=task)
    exact = 8 / 0.1**2 / (4 + 1 / 32)
    assert rollout(task, cases, Optimal).cost.item() == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"actuators": 3},
        {"max_force": 0.5},
        {"unforced_cells": "2:5"},
        {"cells": [4, 5]},
        {"scheme": "central", "diffusion_substeps": 3, "viscosity": 0.05},
    ],
)
def test_optimal_beats_the_others_under_each_kind_of_task(settings):
    task = SMALL.changed(settings)
    cases = solve(Cases.draw(task, 4), iterations=60)
    optimal, *others = evaluate(Optimal(task, 60), "ground-truth", "nudging", data=cases)
    assert optimal.cost_ratio == pytest.approx(1, abs=0.02)
    assert all(optimal.cost < other.cost for other in others)


@pytest.mark.parametrize("planner", PLANNERS)
def test_each_planner_improves_on_a_last_minute_correction(planner):
    cases = Cases.draw(SMALL, 6)
    idle, planned = (
        rollout(SMALL, cases, Mpc(SMALL, None, PLANNERS[planner], 3 * n, n)).cost for n in (0, 3)
    )
    assert planned.mean() < 0.6 * idle.mean()


def test_lbfgs_solves_each_row_on_its_own():
    scales = torch.tensor([[1.0, 1, 1], [1, 100, 1e4]])
    point, value = minimise(
        lambda rows: lambda x: (scales[rows] * (x - 2) ** 2).sum(1),
        torch.zeros(2, 3),
        40,
        tolerance=1e-6,
    )
    torch.testing.assert_close(point, torch.full((2, 3), 2.0), atol=1e-3, rtol=0)
    assert value.max() < 1e-6


def test_the_users_own_controllers(cli, tmp_path):
    (tmp_path / "own_controllers.py").write_text(
        "def idle(obs):\n    print('thinking')\n    obs[:] = 7\n    return 0 * obs[..., 0]\n"
        "def broken(obs):\n    return 1 / 0\n"
        "def narrow(obs):\n    return obs[:, :5, 0]\n"
        "class Counting:\n"
        "    uses = 'a clock'\n"
        "    def __init__(self, task): self.steps = task.step_count\n"
        "    def reset(self): self.left = self.steps\n"
        "    def __call__(self, obs):\n"
        "        self.left -= 1\n        assert self.left >= 0\n        return 0 * obs[..., 0]\n"
    )
    names = ["zero", "own_controllers:idle", "own_controllers:Counting"]
    cli("generate", "many.npz", "--count", 1100)  # more than one batch
    scores = json.loads(cli("evaluate", *names, "--data", "many.npz", "--json"))
    assert len({score["cost"] for score in scores}) == 1
    assert scores[2]["uses"] == "a clock"
    assert "line 6): ZeroDivisionError" in cli("evaluate", "own_controllers:broken", status=2)
    assert "expected (100, 32)" in cli("evaluate", "own_controllers:narrow", status=2)
    assert "no attribute 'gone'" in cli("evaluate", "own_controllers:gone", status=2)


def test_predict_has_the_shapes_of_stable_baselines3():
    policy, obs = load_policy("pretrained"), np.random.default_rng(0).random((5, 32, 3))
    actions, state = policy.predict(obs, deterministic=True)
    assert (actions.shape, actions.dtype, state) == ((5, 32), np.float32, None)
    np.testing.assert_allclose(policy.predict(obs[0])[0], actions[0], atol=1e-4)


@settings(max_examples=12, phases=[Phase.generate])  # shrinking would take minutes
@given(
    st.sampled_from(
        [{}, {"actuators": 1}, {"actuators": 3}, {"actuators": 5, "actuator_width": 1}]
    ),
    st.sampled_from([[], ["3:7"]]),
    st.sampled_from([None, 0.4]),
    st.sampled_from([32, 3000]),
    st.integers(0, 2**32),
)
def test_optimal_is_no_dearer_than_a_ground_truth_that_it_cannot_see(
    keys, mask, bound, weight, seed
):
    keys = keys | {"unforced_cells": mask, "max_force": bound, "final_reward_factor": weight}
    task = Task(cells=12, step_count=6, dt=0.1, **keys)
    cases = Cases.draw(task, 6, seed)
    truth = rollout(task, cases, GroundTruth)
    assert truth.metrics()["final_mse"].max() < 1e-10
    optimal = rollout(task, Cases(cases.initial, cases.goal, task=task), Optimal)
    assert (optimal.cost <= 1.02 * truth.cost).all()


@pytest.mark.parametrize(
    "keys",
    [
        {"actuators": 3},
        {"sampler": "diffphycon", "unforced_cells": "8:24", "final_reward_factor": 1e4},
    ],
)
def test_optimal_copes_with_stiff_tasks_on_the_default_grid(keys):
    optimal, truth = evaluate(
        "optimal", "ground-truth", overrides=keys, range="100:101" if len(keys) > 1 else "0:20"
    )
    assert (optimal.per_case["cost"] <= truth.per_case["cost"] * 1.02).all()


def test_the_ground_truth_reaches_its_goal_through_clipped_actuators():
    [score] = evaluate("ground-truth", overrides={"actuators": 8, "max_force": 0.5})
    assert score.per_case["final_mse"].max() < 1e-10


def test_sharing_cases_between_threads_changes_no_result(monkeypatch):
    cases = Cases.draw(SMALL, 6)
    alone = solve(cases).best_cost
    monkeypatch.setattr("burgers_rl.controllers.optimal.SHARE_VALUES", 8)
    with borrowed(threads=2):
        np.testing.assert_allclose(solve(cases).best_cost, alone, rtol=1e-5)
        assert torch.get_num_threads() == 2
