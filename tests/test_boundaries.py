"""Boundary conditions as task keys: parsing, control, noise, storage and pictures."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY, TINY_TASK

from burgers_rl import (
    BurgersEnv,
    Cases,
    Task,
    UserError,
    drawing,
    evaluate,
    load_policy,
    rollout,
    train,
)
from burgers_rl.rollouts import Episode
from burgers_rl.rollouts.references import Zero

INFLOW = {"left_boundary": {"value": 0.5}, "right_boundary": {"type": "neumann"}}


def make_resting_cases(task, count=1):
    return Cases(*np.zeros((2, count, *task.field_shape)), task=task, identity=np.arange(count))


def step_once(task, actions):
    episode = Episode(task, make_resting_cases(task))
    _, costs = episode.advance(torch.tensor([actions], dtype=torch.float32))
    return episode.u, costs.sum().item()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"left_boundary": 0.5}, "left_boundary must be a table"),
        ({"left_boundary": {"vaule": 1}}, "left_boundary key 'vaule'; did you mean 'value'"),
        ({"left_boundary": {"type": "Neuman"}}, "left_boundary: .*did you mean 'neumann'"),
        ({"left_boundary": {"type": "robin"}}, "'robin' needs a coefficient"),
        ({"left_boundary": {"coefficient": 1}}, "no other type takes one"),
        ({"left_boundary": {"type": "robin", "coefficient": -1}}, "coefficient must be at least 0"),
        ({"left_boundary": {"distribution": "uniform"}}, "no effect without noise"),
        ({"left_boundary": {"value": [1, 2]}}, "value must be a number"),
        ({"left_boundary": {"value": float("nan")}}, "finite number"),
        ({"left_boundary": {}, "boundary": "periodic"}, "'periodic' excludes left_boundary"),
        ({"top_boundary": {"value": 1}}, "top_boundary needs two dimensions"),
        (INFLOW | {"scheme": "conservative"}, "right_boundary of type 'neumann'.*not conservative"),
        (INFLOW | {"scheme": "reference"}, "left_boundary needs the muscl .*not reference"),
        (INFLOW | {"scheme": "central"}, "left_boundary needs the muscl .*not central"),
    ],
)
def test_task_with_invalid_side_raises(keys, message):
    with pytest.raises(UserError, match=message):
        Task(**keys)


def test_explicit_zero_dirichlet_side_equals_default_task():
    assert Task(left_boundary={"type": "dirichlet", "value": 0}) == Task()


@pytest.mark.parametrize("kind", [{}, {"type": "neumann"}, {"type": "robin", "coefficient": 2}])
def test_boundary_actions_follow_force_actions_and_add_to_value(kind):
    force = np.linspace(-1, 1, 8).tolist()
    controlled = Task(
        **TINY_TASK,
        left_boundary=kind | {"value": 0.25, "controlled": True},
        right_boundary=kind | {"controlled": True},
    )
    fixed = Task(
        **TINY_TASK, left_boundary=kind | {"value": 0.75}, right_boundary=kind | {"value": -1}
    )
    (actual, cost), (expected, force_cost) = (
        step_once(controlled, [*force, 0.5, -1]),
        step_once(fixed, force),
    )
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, step_once(Task(**TINY_TASK), force)[0])
    assert cost == pytest.approx(force_cost + 0.5**2 + 1)


def test_boundary_control_uses_marked_sides_or_else_all():
    marked = {"control": "boundary", "right_boundary": {"controlled": True}}
    assert Task(control="boundary").action_size == 2
    assert Task(control="boundary", cells=(4, 5)).action_size == 8
    assert Task(**marked).action_size == 1
    u, _ = step_once(Task(**marked), [-1.0])
    assert (u[0, 0], u[0, -1].sign()) == (0, -1)


def test_boundary_actions_in_2d_are_one_per_side_and_component():
    keys = {"cells": (4, 5), "dt": 0.1}
    actual, _ = step_once(Task(**keys, control="boundary"), [1, 2, 0, 0, 0, 0, 3, -4])
    fixed = Task(**keys, left_boundary={"value": [1, 2]}, top_boundary={"value": [3, -4]})
    assert torch.equal(actual, step_once(fixed, [0] * 40)[0])


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_boundary_noise_has_given_distribution_and_depends_on_case_alone(distribution):
    task = Task(cells=8, left_boundary={"value": 1, "noise": 0.1, "distribution": distribution})
    cases = make_resting_cases(task, 100)
    together, alone = rollout(task, cases, Zero), rollout(task, cases[7], Zero)
    left, right = together.boundary_values[..., 0].unbind(-1)
    assert (left.mean(), left.std(1).mean()) == pytest.approx((1, 0.1), abs=0.005)
    assert ((left - 1).abs().max() < 0.1 * 3**0.5) == (distribution == "uniform")
    assert not right.any()
    assert torch.equal(together.states[7], alone.states[0])
    assert not torch.equal(together.states[7], together.states[8])


def test_refined_plant_keeps_boundary_conditions():
    task = Task(**INFLOW, refine=4)
    end = Cases(np.full(32, 0.5), np.zeros(32), task=task).end(np.zeros((1, 32), np.float32))
    np.testing.assert_allclose(end, 0.5, atol=1e-5)


def test_sides_survive_config_file_command_line_run_and_case_file(cli):
    """`noise` is also a learner's key, which must not reach into the side's table."""
    Path("task.toml").write_text("[left_boundary]\nvalue = 0.5\nnoise = 0.1\ncontrolled = true\n")
    flags = ["--config", "task.toml", "--set", 'right_boundary={type = "neumann"}']
    sizes = [x for key, value in TINY.items() for x in ("--set", f"{key}={value}")]
    for steps in (16, 32):
        cli("train", "run", "--steps", steps, "--set", "noise=0.3", *flags, *sizes)
    expected = Task(
        **TINY_TASK,
        left_boundary={"value": 0.5, "noise": 0.1, "controlled": True},
        right_boundary={"type": "neumann"},
    )
    assert load_policy("run").task == expected
    cli("generate", "cases.npz", "--count", 2, "--config", "run/config.toml")
    assert Cases.load("cases.npz").task == expected
    Path("task.toml").write_text("[left_boundry]\nvalue = 0.5\n")
    assert "did you mean 'left_boundary'" in cli("evaluate", "zero", *flags, status=2)


def test_planners_and_learner_use_boundary_action_beside_force():
    """An inflow carries in more than the only forced cell, at the far end, can supply."""
    task = Task(
        cells=8,
        step_count=8,
        dt=0.1,
        unforced_cells=["0:7"],
        left_boundary={"controlled": True},
        right_boundary={"type": "neumann"},
    )
    goal = np.tile([1.0, 1, 1, 0.3, 0, 0, 0, 0], (4, 1)) * np.linspace(0.9, 1.1, 4)[:, None]
    Cases(0 * goal, goal, task=task).save("cases.npz")
    ranges = {"val_range": "0:1", "test_range": "1:2"}
    train(
        "run", data_path="cases.npz", algo="diffphys", n_envs=2, steps=960, progress=False, **ranges
    )
    zero, *scores = evaluate("zero", "optimal", "mpc", "run", data="cases.npz", range="1:2")
    assert max(score.cost for score in scores) < 0.1 * zero.cost


def test_envs_accept_boundary_keys():
    keys = {"left_boundary": {"type": "neumann", "controlled": True}}
    for env in (BurgersEnv(2, **keys), gymnasium.make("Burgers-v2", **keys)):
        assert env.action_space.shape == (33,)


@pytest.mark.parametrize("control", ["force", "boundary"])
@pytest.mark.parametrize("cells", [(8,), (4, 5)])
def test_figure_labels_each_side_with_its_present_value(cells, control):
    robin = {"type": "robin", "coefficient": 2, "value": 1, "controlled": True}
    task = Task(cells=cells, step_count=2, control=control, left_boundary=robin)
    case = make_resting_cases(task)
    run = rollout(task, case, lambda obs: np.full((1, task.action_size), 0.5))
    stage = drawing.Stage(drawing.Scene(case, [drawing.Track.of("policy", run)]))
    texts = [artist.get_text() for artist in stage.pose(1) if hasattr(artist, "get_text")]
    assert r"$\partial_n u + 2u$ = " + ("1.5" if len(cells) == 1 else "(1.5, 1.5)") in texts
    assert "$u$ = " + ("0" if len(cells) == 1 else "(0, 0)") in texts


def test_force_of_task_with_controlled_side_raises():
    task = Task(left_boundary={"controlled": True})
    with pytest.raises(UserError, match="controlled side.*BurgersEnv"):
        task.force(torch.ones(1, task.action_size))


def test_flux_control_in_other_units_gives_same_training_costs():
    """Lengths and speeds are 8 times as large, so a gradient, and its action, stays the same."""
    rng, costs = np.random.default_rng(0), []
    initial = rng.uniform(-1, 1, (4, 1)) * np.ones(8)
    for scale in (1, 8):
        task = Task(
            **TINY_TASK,
            length=scale,
            viscosity=0.1 * scale**2,
            control="boundary",
            left_boundary={"type": "neumann", "controlled": True},
            final_reward_factor=scale**-2,
        )
        Cases(scale * initial, 0 * initial, task=task).save(f"{scale}.npz")
        keys = {
            "algo": "diffphys",
            "n_envs": 4,
            "steps": 64,
            "val_range": "0:1",
            "test_range": "1:2",
        }
        rows = train(f"run{scale}", data_path=f"{scale}.npz", progress=False, **keys).rows
        costs.append([row["val_cost"] for row in rows])
    assert costs[0][-1] != costs[0][0]
    assert costs[1] == pytest.approx(costs[0], rel=1e-3)
