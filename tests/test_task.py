import numpy as np
import pytest
import torch
from conftest import TINY_TASK
from hypothesis import given
from hypothesis import strategies as st

from burgers_rl import Cases, Domain, Task, UserError, evaluate, rollout
from burgers_rl.base.streams import Stream, generator
from burgers_rl.controllers import Mpc, Nudging
from burgers_rl.networks.actor import Actor
from burgers_rl.rollouts.references import GroundTruth, Zero
from burgers_rl.task import sets

SMALL = Task.from_dict(TINY_TASK)


def test_observation_cost_and_forces_follow_their_definitions():
    task = Task()
    cases = Cases.draw(task, 3)
    run = rollout(task, cases, lambda obs: np.full((len(obs), 32), 0.5))
    assert run.observations.shape == (3, 33, 32, 3)
    np.testing.assert_array_equal(run.observations[..., 0], run.states)
    np.testing.assert_array_equal(run.observations[:, 7, :, 1], cases.goal)
    np.testing.assert_array_equal(run.observations[1, :, 5, 2], np.arange(33) / 32)
    lacking = (cases.goal - run.states[:, -1].numpy()) / 0.03
    np.testing.assert_allclose(run.cost, 32 * 32 * 0.25 + 32 * (lacking**2).sum(1), rtol=1e-5)
    forces = 31 * 32 * 0.5 + np.abs(0.5 + lacking).sum(1)
    np.testing.assert_allclose(run.metrics()["forces"], forces, rtol=1e-5)


def test_the_reference_distribution():
    cases = Cases.draw(Task(), 4000)
    x = Task().axes()[0]
    assert 1.5 < np.abs(cases.force).max() <= 1.6
    assert 2.9 < np.abs(cases.initial).max() <= 3
    assert 0.28 < x[cases.initial.mean(0).argmax()] < 0.32
    assert cases.initial.mean(0) == pytest.approx(-cases.initial.mean(0)[::-1], abs=0.06)
    # E[a^2] * 32 steps * 32 cells * E[sqrt(pi) s], less about 3% that lies outside the domain
    assert 32 * (cases.force**2).sum(1).mean() == pytest.approx(
        0.97 * 0.853 * 1024 * 0.443, rel=0.04
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cells": [5, 6], "boundary": "periodic", "actuators": 2},
        {"cells": 11, "actuators": 3, "unforced_cells": ["0:2"], "length": 2},
        {"max_force": 0.3, "scheme": "conservative"},
        {"sampler": "diffphycon", "scheme": "central", "diffusion_substeps": 8},
    ],
)
def test_the_ground_truth_reaches_the_goal_through_the_actuators(settings):
    task = SMALL.changed(settings)
    run = rollout(task, Cases.draw(task, 5), GroundTruth)
    assert run.metrics()["final_mse"].max() < 1e-11
    assert 0 < run.forces.abs().max() <= task.max_force * (1 + 1e-6)


def test_effort_is_charged_on_the_force_that_acts():
    task = SMALL.changed({"unforced_cells": "2:5", "max_force": 2})
    run = rollout(task, Cases.draw(task, 2), lambda obs: np.full((2, 8), 9))
    assert run.forces[0, 0].tolist() == [2, 2, 0, 0, 0, 2, 2, 2]
    assert run.rewards[0, 0] == -20


@pytest.mark.parametrize("build", [lambda task: Actor(task, (4, 4)), Nudging, Mpc])
def test_no_unprivileged_controller_sees_hidden_cells(build):
    task = SMALL.changed({"hidden_cells": "3:6", "sensor_noise": 0})
    cases, controller = Cases.draw(task, 2), build(task)
    other = Cases(cases.initial.copy(), cases.goal.copy(), task=task)
    other.initial[:, 3:6] += 1
    other.goal[:, 3:6] -= 1
    one, two = (rollout(task, c, controller) for c in (cases, other))
    assert torch.equal(one.actions[:, 0], two.actions[:, 0])
    assert not one.observations[:, :, 3:6, :2].any()
    assert (two.cost > one.cost).all()  # the cost sees the true state


def test_hidden_cells_can_be_left_out_of_the_score():
    task = SMALL.changed({"hidden_cells": "2:8", "score_hidden": False})
    run = rollout(task, Cases(np.zeros(8), [1.0, 3, 9, 9, 9, 9, 9, 9], task=task), Zero)
    assert run.metrics()["final_mse"].item() == 5
    assert run.cost.item() == pytest.approx(10 * 32 / 0.1**2)


def test_noise_belongs_to_the_case_and_has_the_stated_size():
    task = Task(sensor_noise=0.02, process_noise=0.1)
    cases = Cases.draw(task, 50)
    zero, truth = rollout(task, cases, Zero), rollout(task, cases, GroundTruth)
    sensed = [run.observations[..., 0] - run.states for run in (zero, truth)]
    torch.testing.assert_close(*sensed, atol=1e-6, rtol=0)
    assert sensed[0].std() == pytest.approx(0.02, rel=0.02)
    kicks = zero.states[:, 1] - rollout(Task(), cases, Zero).states[:, 1]
    assert kicks.std() == pytest.approx(0.1 * 0.03**0.5, rel=0.05)
    torch.testing.assert_close(rollout(task, cases[7], Zero).states[0], zero.states[7])


def test_the_diffphycon_recipe():
    task = Task.named("diffphycon-fo-pc")
    cases = Cases.draw(task, 200)
    assert task.spacing == (1 / 129,)
    assert cases.force.shape == (200, 10, 128)
    assert not cases.force[..., 32:96].any()
    assert 1.9 < np.abs(cases.initial).max() <= 2
    assert 0.05 < evaluate("zero", data=cases)[0].to_dict()["final_mse"] < 0.2


def test_streams_are_apart_whatever_the_seeds():
    seeds = [0, 1, 2, 3, 4, 5, 2**32, 2**32 + 1, 2**62]
    rngs = [
        generator(s, seed, *at) for s in Stream for seed in seeds for at in [(), (0, 0), (1, 0)]
    ]
    prints = np.concatenate([Cases.draw(SMALL, 2, rng).fingerprints() for rng in rngs])
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize("scheme", sets.ASSET_NAMES)
def test_the_fixed_set_is_what_its_script_draws(scheme):
    stored, drawn = (
        sets.builtin(Task(scheme=scheme), range(1000)),
        sets.draw_standard(Task(scheme=scheme)),
    )
    np.testing.assert_allclose(stored.initial, drawn.initial, atol=1e-5)
    np.testing.assert_allclose(stored.goal, drawn.goal, atol=1e-3)
    assert (stored.best_cost < rollout(stored.task, stored, GroundTruth).cost.numpy()).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cells": 2000}, "limit is 1,024"),
        ({"cells": [512, 512]}, "limit is 65,536"),
        ({"cells": [4, 4, 4]}, "one or two"),
        ({"step_count": 10**6}, "limit is 4,096"),
        ({"step_count": 1.5}, "whole number"),
        ({"dt": float("nan")}, "finite"),
        ({"dt": 0}, "positive"),
        ({"dt": "0.1"}, "finite number"),
        ({"viscosity": True}, "finite number"),
        ({"boundary": "periodc"}, "did you mean 'periodic'"),
        ({"hidden_cells": "20:40"}, "past the grid"),
        ({"unforced_cells": ["0:16", "16:32"]}, "whole grid"),
        ({"viscocity": 1}, "did you mean 'viscosity'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Task.from_dict(settings)


@given(st.integers(4, 40), st.floats(1e-3, 0.03), st.booleans(), st.integers(0, 3))
def test_a_task_survives_its_record(cells, dt, periodic, actuators):
    domain = Domain([cells], boundary="periodic" if periodic else "zero")
    task = Task(domain, dt=dt, actuators=actuators, hidden_cells=[range(1, 3)])
    assert Task.from_dict(task.to_dict()) == task


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_action_names_its_case_and_step(bad):
    def controller(obs):
        actions = np.zeros((len(obs), 32))
        actions[3, 9] = bad if obs[0, 0, 2] == 5 / 32 else 0
        return actions

    with pytest.raises(UserError, match="non-finite action in case 23 at step 5"):
        evaluate(controller, range="20:30")


def test_a_state_that_overflows_is_an_error():
    task = Task(task="book", boundary="periodic", dt=1e6, viscosity=0, max_force=1e30)
    cases = Cases(np.zeros((2, 32)), np.zeros((2, 32)), task=task)
    with pytest.raises(UserError, match=r"non-finite \w+ in case 1 at step \d"):
        rollout(task, cases, lambda obs: np.array([[0.0] * 32, [1e30] * 32]))
