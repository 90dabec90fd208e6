"""Running costs, walls, probes, limits, drawn viscosities, and the tasks that are made of them."""

import tempfile

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY_TASK
from hypothesis import given, settings
from hypothesis import strategies as st

from burgers_rl import (
    BurgersEnv,
    Cases,
    ExperimentFolder,
    Task,
    UserError,
    drawing,
    evaluate,
    export,
    learners,
    load_policy,
    record,
    rollout,
    train,
)
from burgers_rl.api.training import build_trainer
from burgers_rl.controllers import Optimal
from burgers_rl.controllers.estimators import Estimator
from burgers_rl.learners.dropout import LosingProbes
from burgers_rl.networks.actor import Actor
from burgers_rl.rollouts import Episode, recording
from burgers_rl.rollouts.references import GroundTruth, Zero
from burgers_rl.task import named, samplers

HOLDING = TINY_TASK | {"sampler": "shock", "viscosity": 0.05, "state_weight": 1}
HOLDING |= {"final_reward_factor": 0, "effort_weight": 0.01, "step_count": 8}
PROBED = HOLDING | {"sensors": 3, "sensor_noise": 0.05, "actuators": 4}


def test_walls_are_the_actions_and_their_cost_follows_its_definition():
    task = Task.named("boundary")
    cases = Cases.draw(task, 2)
    run = rollout(task, cases, lambda obs: np.tile([3, -0.5], (2, 1)))
    assert run.forces[0, 0].tolist() == [2, -0.5]
    misses = (run.states[:, 1:] - run.goal[:, None]).square().sum(2)
    torch.testing.assert_close(run.rewards, -misses - 0.1 * 4.25)
    assert run.states[0, -1, :20].tolist() == pytest.approx([2] * 20, abs=1e-3)  # it flows in


def test_a_standing_shock_stands_between_its_own_wall_values():
    task = Task(task="boundary", cells=128, dt=0.005)
    shock = -0.8 * np.tanh(0.8 * (task.axes()[0] - 0.5) / 0.04)
    run = rollout(task, Cases(shock, shock, task=task), lambda obs: np.array([[0.8, -0.8]]))
    assert np.abs(run.states[0, -1].numpy() - shock).max() < 0.02


def test_gradients_through_the_walls_match_finite_differences():
    task = Task(**HOLDING, control="boundary", refine=2)
    cases = Cases.draw(task, 2)

    def cost(walls):
        episode = Episode(task, cases, dtype=torch.float64)
        return sum(episode.advance(walls)[1].sum() for _ in range(3))

    walls = torch.tensor([[0.9, -0.4], [-0.3, 0.6]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(cost, walls)


@pytest.mark.parametrize(
    ("keys", "readings"),
    [
        ({"sensors": 2}, [1.5, 5.5]),
        ({"sensors": [0, 0.5, 0.9]}, [0, 3.5, 6.7]),
        ({"sensors": 1.0, "boundary": "periodic"}, [3.5]),
        ({"sensors": [[0.5, 0.25]], "cells": [2, 2]}, [2, 3]),
    ],
)
def test_probes_read_the_field_anywhere(keys, readings):
    task = Task(**TINY_TASK | keys)
    u = torch.arange(8.0).view(1, *task.field_shape)
    assert task.observe(u, -u, 1)[0].tolist() == pytest.approx([*readings, *range(0, -8, -1), 0.25])
    assert Task.stored(task.to_dict()) == task


@pytest.mark.parametrize("sensors", [-1, 9, [], [1.5], "3", [[0.1, 0.2]], True, [np.nan]])
def test_bad_probes_are_refused(sensors):
    with pytest.raises(UserError, match="sensors"):
        Task(**TINY_TASK, sensors=sensors)


def test_a_state_limit_is_penalised_and_its_breaks_are_counted():
    task = Task(**TINY_TASK, length=1e6, viscosity=0, state_limit=1, final_reward_factor=0)
    start = np.array([[0.5] * 8, [2] * 2 + [0] * 6])  # too wide for anything to move
    [score] = evaluate("zero", data=Cases(start, 0 * start, task=task))
    assert score.per_case["cost"] == pytest.approx([0, 4 * 2 * 32 * (1.1 / 0.1) ** 2], rel=1e-3)
    assert [score.to_dict()[f"unsafe_{x}"] for x in ("points", "frames", "cases")] == [
        0.125,
        0.5,
        0.5,
    ]


def test_safe_cases_are_safe_at_both_ends_and_their_ground_truth_is_not():
    cases = Cases.draw("safe", 5)
    assert max(np.abs(cases.initial).max(), np.abs(cases.goal).max()) <= 0.8
    assert rollout("safe", cases, GroundTruth).metrics()["unsafe_cases"].all()
    np.testing.assert_array_equal(Cases.draw("safe", 2).initial, cases.initial[:2])


def test_the_safe_sampler_leaves_its_stream_as_if_it_drew_block_by_block(monkeypatch):
    def draws():
        rng = np.random.default_rng(0)
        return [Cases.draw("safe", count, rng).initial for count in (8, 16, 8, 1)]

    together, blocks = draws(), samplers._safe_blocks
    monkeypatch.setattr(samplers, "_safe_blocks", lambda task, count, rng: blocks(task, 1, rng))
    np.testing.assert_array_equal(np.concatenate(together), np.concatenate(draws()))


def test_a_viscosity_is_drawn_per_case_stored_and_hidden():
    cases = Cases.draw("uncertain", 2000)
    quartiles = np.percentile(np.log10(cases.viscosity), [0, 25, 50, 75, 100])
    assert quartiles == pytest.approx([-3, -2.75, -2.5, -2.25, -2], abs=0.03)
    cases[:3].save("x.npz")
    stored = Cases.load("x.npz")
    for k, states in enumerate(rollout("uncertain", stored, Zero).states):
        alone = Task(viscosity=float(cases.viscosity[k]))
        torch.testing.assert_close(rollout(alone, cases[k], Zero).states[0], states)
    other = Cases(stored.initial, stored.goal, task=stored.task, viscosity=[0.01] * 3)
    for name in ("mpc", "lqr", "nudging"):
        policy = load_policy(name, task="uncertain")
        first = [policy.predict(Episode(c.task, c).observe())[0] for c in (stored, other)]
        np.testing.assert_array_equal(*first)


def test_the_spectral_scheme_matches_controlgyms_values():
    task = Task.named("controlgym")
    x = task.axes()[0]
    case = Cases(1 / np.cosh((x - 0.5) / 0.05), 0 * x, task=task)
    assert rollout(task, case, Zero).cost.item() == pytest.approx(1046.0176, rel=1e-5)
    run = rollout(task, case, lambda obs: np.linspace(-0.2, 0.2, 8)[None])
    assert run.rewards[0, :10].sum().item() == pytest.approx(-227.47898, rel=1e-5)
    expected = [-0.0161649, -0.0091794, 0.2168937, 0.6217758]
    assert run.states[0, 10, ::64].tolist() == pytest.approx(expected, abs=1e-5)


def test_controlgyms_readings_are_one_step_old():
    task = Task(task="controlgym-64", sensor_noise=0, step_count=3)
    run = rollout(task, Cases.draw(task, 1), Zero)
    torch.testing.assert_close(run.observations[0, :, :10], run.states[0, [0, 0, 1, 2], :60:6])


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"state_weight": 5, "actuators": 3},
        {"cells": [3, 3]},
        HOLDING | {"state_cost_at": "start"},
        HOLDING | {"step_count": 2},
    ],
)
def test_lqr_is_optimal_where_the_flow_is_linear(keys):
    task = Task(**TINY_TASK | keys | {"amplitude": 1e-3, "viscosity": 0.05, "sampler": "bumps"})
    lqr, optimal = evaluate("lqr", "optimal", task=task, range="0:4")
    assert lqr.cost == pytest.approx(optimal.cost, rel=5e-3)


@pytest.mark.parametrize("name", ["lqr", "mpc"])
@pytest.mark.parametrize("delay", [0, 1])
def test_estimators_find_the_field_from_the_probes(name, delay, monkeypatch):
    estimates, estimate = [], Estimator.estimate
    monkeypatch.setattr(
        Estimator, "estimate", lambda *a: estimates.append(estimate(*a)) or estimates[-1]
    )
    task = Task(**PROBED | {"amplitude": 0.3, "sensor_delay": delay, "sensor_noise": 0.002})
    states = rollout(task, Cases.draw(task, 16), load_policy(name, task=task)).states[:, :-1]
    errors = (torch.stack(estimates, 1) - states).square().mean((0, 2)).sqrt()
    # The prior knows nothing of the cases, so the first readings are needed to get there.
    assert errors[3:].max() < 0.3 * states[:, 0].var(0).mean().sqrt()


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
@pytest.mark.parametrize(
    "keys", [PROBED, HOLDING | {"control": "boundary", "effort_weight": 1}], ids=["probes", "walls"]
)
def test_the_dense_networks_learn(algo, keys):
    sizes = {"n_envs": 64, "batch_size": 128} if algo == "ppo" else {"n_envs": 16}
    steps, task = 8 * 64 * 15, Task(**keys)
    rows = train(
        "run", task, algo=algo, steps=steps, val_range="100:120", progress=False, **sizes
    ).rows
    best = evaluate("optimal", task=task, range="100:120")[0].cost
    assert rows[-1]["val_cost"] - best < 0.5 * (rows[0]["val_cost"] - best)


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
def test_memory_lasts_through_resume_predict_and_export(algo):
    keys = PROBED | {"algo": algo, "n_envs": 4, "steps": 320, "val_range": "100:102"}
    train("whole", keys, progress=False)
    with pytest.raises(ZeroDivisionError):
        build_trainer("run", keys).train(save_every=1, watch=lambda p: 1 / (p.steps - 96))
    train("run", progress=False)
    weights = [ExperimentFolder(name).policy("latest")["weights"] for name in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    policy = load_policy("run")
    run = rollout(policy.task, Cases.draw(policy.task, 3), policy)
    for _ in range(2):  # the next episode needs no reset
        stepwise = [policy.predict(obs)[0] for obs in run.observations[:, :-1].unbind(1)]
        np.testing.assert_allclose(np.stack(stepwise, 1), run.actions, atol=1e-6)
    policy.reset()
    assert np.abs(policy.predict(run.observations[:, -2])[0] - stepwise[-1]).max() > 1e-4

    program, memory = torch.export.load(export("run")).module(), torch.ones(3, policy.memory_size)
    for k in range(8):
        actions, memory = program(run.observations[:, k], memory)
        torch.testing.assert_close(actions, run.actions[:, k])


def test_the_probes_are_read_as_a_set():
    task = Task(**PROBED | {"sensors": [0.2, 0.5, 0.9], "sensor_noise": 0})
    train("run", task, algo="diffphys", steps=2048, val_range="100:102", progress=False)
    costs = [
        evaluate("run", overrides={"sensors": places}, transfer=True, range="0:9")[0].cost
        for places in ([0.2, 0.5, 0.9], [0.9, 0.2, 0.5], [0.2, 0.9])
    ]
    assert costs[0] == pytest.approx(costs[1], rel=1e-5)
    assert costs[0] != pytest.approx(costs[2], rel=1e-5)


@pytest.mark.parametrize("name", named.NAMES[9:])
@pytest.mark.needs("minari")
def test_each_named_task_works_with_each_tool(name):
    task = Task(
        task=name,
        step_count=3 if name != "safe" else 10,
        **{"cells": 32, "diffusion_substeps": 12} if name == "safe" else {},
    )
    case = Cases.draw(task, 2)
    for algo in ("ppo", "diffphys"):
        train(algo, task, algo=algo, n_envs=2, steps=1, val_range="100:101", progress=False)
    *_, zero, best = evaluate("ppo", "diffphys", "lqr", "zero", Optimal(task, 12), data=case)
    assert best.cost < zero.cost
    record("ppo", "r-v0", data=case)
    assert recording.load("r-v0").task == task
    sb3, gym = BurgersEnv(2, task=task), gymnasium.make("burgers_rl.envs:Burgers-v1", task=task)
    assert sb3.reset()[0] in gym.observation_space
    assert gym.reset(seed=0)[0] in gym.observation_space
    assert sb3.step(np.zeros((2, task.action_size)))[3][0]["rew_unnormalized"] <= 0
    assert gym.step(np.zeros(task.action_size))[1] <= 0


@pytest.mark.parametrize(
    ("keys", "label"),
    [
        ({"control": "boundary"}, "boundary"),
        ({"sensors": 2}, "probes"),
        ({"state_limit": 9}, "limit"),
    ],
)
def test_pictures_show_walls_probes_and_limits(cli, keys, label):
    task = Task(**TINY_TASK | keys)
    case = Cases.draw(task, 1)
    run = rollout(task, case, lambda obs: np.full((1, task.action_size), 0.5))
    stage = drawing.Stage(drawing.Scene(case, [drawing.Track.of("", run)]))
    stage.frame(2)
    [line] = [x for x in stage.figure.axes[0].lines if x.get_label() == label]
    shown = line.get_xdata() if label == "probes" else line.get_ydata()
    assert list(shown) == {"boundary": [0.5, 0.5], "probes": [0.25, 0.75], "limit": [9, 9]}[label]


OPTIONAL = {
    "cells": [[3, 4]], "boundary": ["periodic"],
    "scheme": ["reference", "central", "spectral", "high-order"],
    "viscosity": [[0.001, 0.01]], "refine": [2], "control": ["boundary"], "actuators": [2],
    "unforced_cells": ["0:1"], "hidden_cells": ["1:2"], "sensors": [2], "sensor_noise": [0.01],
    "process_noise": [0.01], "state_weight": [1], "final_reward_factor": [0], "effort_weight": [0],
    "state_limit": [1], "sampler": ["shock"],
}  # fmt: skip
QUICK = {
    "bc": {"teacher": "zero", "demonstrations": 4},
    "gail": {"teacher": "zero", "demonstrations": 4},
    "dynamics": {"gradient_steps": 1, "planner_iterations": 1},
}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([(k, v) for k, x in OPTIONAL.items() for v in x]), max_size=5),
    st.sampled_from([*learners.BUILT_IN, "nudging", "lqr", "mpc", "optimal", "ground-truth"]),
)
def test_any_parts_and_any_method_work_or_are_refused_by_name(parts, method):
    keys = TINY_TASK | {"step_count": 2} | dict(parts)
    with tempfile.TemporaryDirectory() as run:
        try:
            if method in learners.BUILT_IN:
                small = {"n_envs": 4, "val_range": "100:102", "steps": 8} | QUICK.get(method, {})
                train(run, keys | small, algo=method, progress=False)
            [score] = evaluate(
                run if method in learners.BUILT_IN else method, config=keys, range="0:2"
            )
        except UserError as error:
            cause = str(error)
            assert " failed" not in cause
            assert "non-finite" not in cause
            assert any(str(word) in cause for part in parts for word in (*part, "force")), cause
        else:
            assert np.isfinite(score.cost)


def test_a_probe_that_is_lost_in_training_is_like_one_that_is_not_there():
    task = Task(**PROBED | {"sensors": [0.1, 0.5, 0.9], "sensor_noise": 0})
    cases = Cases.draw(task, 200)[np.arange(400) // 2]
    obs = LosingProbes(task, cases, "cpu", 0, 0.25).observe()
    lost = obs[:, :3] == task.sensing.measure(torch.tensor(cases.goal))
    assert torch.equal(lost[::2], lost[1::2])
    assert lost.float().mean() == pytest.approx(0.25, abs=0.05)
    fewer = task.changed({"sensors": [0.1, 0.9]})
    whole, without = (Actor(t, (8,), network="pointnet") for t in (task, fewer))
    without.load_state_dict(whole.state_dict())
    some = lost[:, 1]
    others = torch.cat([obs[some, :1], obs[some, 2:]], 1)
    torch.testing.assert_close(whole.act(obs[some]), without.act(others), atol=1e-4, rtol=0)


def test_training_loses_probes_and_validation_does_not():
    keys = PROBED | {"algo": "diffphys", "n_envs": 4, "steps": 32, "val_range": "100:102"}
    none, many = (train(f"{p}", keys, probe_dropout=p, progress=False).rows for p in (0, 0.9))
    assert none[0]["val_cost"] == many[0]["val_cost"]
    assert none[1]["val_cost"] != many[1]["val_cost"]
