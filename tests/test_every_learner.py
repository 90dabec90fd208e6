"""What holds for all learners: keys, units, tasks, the solver, and runs of format 1."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DATA, TINY, TINY_TASK, skip_without
from learning import (
    MODEL_FREE,
    OFF_POLICY,
    SMALL,
    advanced,
    build,
    quick_keys,
    score,
    some_cases,
    weights,
)

from burgers_rl import Cases, ExperimentFolder, UserError, evaluate, load_policy, record, train
from burgers_rl.learners import BUILT_IN, find
from burgers_rl.task.scales import Scales

OTHER = {
    "n_envs": 6,
    "steps_per_rollout": 8,
    "learning_rate": 0.1,
    "widths": [4],
    "optimiser": "adam",
    "network": "plain-unet",
    "batch_size": 4,
    "critic": "slope",
    "critic_widths": [4],
    "noise": 0.1,
    "final_noise": 1.5,
    "twin_value_weight": 1,
    "gamma": 0.5,
    "gae_lambda": 0.1,
    "local_credit": False,
    "credit_radius": 1,
    "n_epochs": 1,
    "clip_range": 1e-6,
    "gradient_steps": 3,
    "buffer_size": 16,
    "n_steps": 2,
    "tau": 0.1,
    "prioritised": True,
    "hindsight": 0.5,
    "policy_noise": 0.5,
    "quantiles": 3,
    "dropped_quantiles": 4,
    "model_widths": [4],
    "transitions": 16,
    "planner": "cem",
    "planner_iterations": 2,
    "demonstrations": 300,
    "dagger": True,
    "train_refine": [2],
    "discriminator_steps": 1,
}


@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_key_changes_the_policy(algo):
    def outcome(**change):
        teacher = {"teacher": load_policy("nudging", task=SMALL)}
        learner = advanced(build(algo, setup=teacher, **usual | change))
        planned = algo == "dynamics" and (not change or "planner" in str(change))
        return weights(learner.controller()).tolist(), planned and score(learner)

    usual = {"demonstrations": 1024} if find(algo).default_teacher else {}
    other = OTHER | {"network": "unet"} if algo == "stock-ppo" else OTHER
    elsewhere = ("validate_every", "probe_dropout", "symmetric")  # each has tests of its own
    keys = [key for key in find(algo).Settings.config_keys() if key not in elsewhere]
    before, cost = outcome()
    changed = {key: outcome(**{key: other[key]}) for key in keys}
    assert [
        key for key, after in changed.items() if after in ((before, cost), (before, False))
    ] == []


@pytest.mark.parametrize(
    ("algo", "keys", "idle"),
    [
        ("ppo", {"gamma": 0}, {"gae_lambda": 0.5}),
        ("a2c", {"gamma": 0}, {"batch_size": 4}),
        ("ppo", {"actuators": 2}, {"local_credit": True}),
        ("ppo", {}, {"clip_range": 0.1}),
        ("diffphys", {}, {"probe_dropout": 0.1}),
        ("td3", {"n_steps": 4}, {"tau": 0.1}),
        ("bc", {"teacher": "shown-v0"}, {"demonstrations": 4}),
    ],
)
def test_a_key_without_effect_is_refused_unless_a_config_lists_its_default(algo, keys, idle):
    if "teacher" in keys:
        skip_without("minari")
        record("zero", "shown-v0", count=2, config=SMALL)
    keys = TINY | keys | {"algo": algo, "steps": 0}
    with pytest.raises(UserError, match=f"{next(iter(idle))} has no effect"):
        train("run", keys, **idle)
    train("run", keys, progress=False)
    train("again", "run/config.toml", progress=False)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "gail", *OFF_POLICY])
def test_the_noise_follows_its_schedule_in_force_scales(algo):
    learner = build(algo, setup={"scales": Scales(1, 3)}, n_envs=32, noise=2, final_noise=1)
    play, sigmas = learner.play_twins, []

    def spy(*args):
        run, means = play(*args)
        sigmas.append((run.actions - means).std().item())
        return run, means

    learner.play_twins = spy
    advanced(learner, 1, 0.25)
    assert sigmas == pytest.approx([6, 3.75], rel=0.1)


@pytest.mark.parametrize("algo", [name for name in BUILT_IN if name != "stock-ppo"])
def test_the_learning_rate_falls_to_zero(algo):
    learner = advanced(build(algo), 1)
    before = weights(learner.controller())
    assert torch.equal(weights(advanced(learner, 0).controller()), before)


def rescaled(speed, length):
    """The small task and its cases in other units, and the unit of its cost."""
    time, cases = length / speed, some_cases(SMALL)
    keys = {"length": length, "dt": SMALL.dt * time, "viscosity": SMALL.viscosity * speed * length}
    task, force = SMALL.changed(keys | {"max_force": 64 * speed / time}), speed / time
    return Cases(
        cases.initial * speed, cases.goal * speed, cases.force * force, task=task
    ), force**2


@pytest.mark.parametrize("algo", BUILT_IN)
def test_the_policy_is_the_same_in_any_units(algo):
    costs = []
    for speed, length in ((1, 1), (0.02, 1), (50, 1), (1, 100), (1e-3, 10)):
        cases, unit = rescaled(speed, length)
        setup = {"scales": Scales.of(cases)}
        learner = build(algo, cases.task, cases, setup, optimiser="adam", learning_rate=0.05)
        untrained = costs or score(learner, cases[:2])
        costs.append(score(advanced(learner), cases[:2]) / unit)
        if len(costs) == 1:
            gain = abs(costs[0] - untrained)
    assert costs == pytest.approx([costs[0]] * 5, abs=0.005 * gain)


@pytest.mark.parametrize("algo", ["ppo", "td3", "sac"])
def test_a_loose_bound_changes_nothing(algo):
    usual, loose = (advanced(build(algo, SMALL.changed({"max_force": x}))) for x in (1e3, 1e20))
    assert torch.equal(weights(usual.actor), weights(loose.actor))


@pytest.mark.parametrize("algo", ["diffphys", "dynamics"])
def test_a_stored_policy_keeps_its_scales(algo):
    keys = TINY_TASK | quick_keys(algo) | {"val_range": "100:102", "amplitude": 0.01}
    best = train("run", keys, algo=algo, steps=32, progress=False).best
    assert best["config"]["force_scale"] < 0.1
    assert evaluate("run", range="100:102")[0].cost == pytest.approx(best["val_cost"])


CALLS = []


def counted(u, force, task):
    CALLS.append((len(u), u.requires_grad or force.requires_grad))
    return 0.9 * u + 0.1 * u.roll(1, -1) + task.dt * force


@pytest.mark.parametrize("algo", MODEL_FREE)
def test_a_model_free_learner_calls_the_solver_only_to_play(algo):
    task = SMALL.changed({"scheme": counted})
    extra = {"hindsight": 0.5} if algo in OFF_POLICY else {}
    some_cases(task)
    CALLS.clear()
    learner = advanced(build(algo, task, **extra), 1)
    episodes = {"bc": 8, "gail": 8 + 4}.get(algo, 4)  # a teacher plays 8
    assert sum(count for count, _ in CALLS) == episodes * 4
    assert not any(tracked for _, tracked in CALLS)
    CALLS.clear()
    score(learner)
    assert CALLS == [(2, False)] * 4


def bonus(u, force, goal, step):
    return force.abs() - 1e4


@pytest.mark.parametrize("algo", BUILT_IN)
@pytest.mark.parametrize(
    "keys",
    [{"running_cost": bonus}, {"state_weight": 1, "final_reward_factor": 0, "refine": 2}],
    ids=["negative", "regulation"],
)
def test_it_trains_on_a_cost_without_a_closed_form(algo, keys):
    learner = build(algo, SMALL.changed(keys))
    before = weights(learner.controller())
    assert not torch.equal(weights(advanced(learner).controller()), before)
    assert np.isfinite([*learner.metrics.values(), score(learner)]).all()


def dear_force(u, force, goal, step):
    return 1e3 * force.abs()


@pytest.mark.parametrize("algo", ["ppo", "td3", "diffphys"])
def test_it_heeds_the_users_cost(algo):
    task = SMALL.changed({"running_cost": dear_force, "final_reward_factor": 0.01})
    batch = {} if algo == "diffphys" else {"batch_size": 32}
    rate = 0.01 if algo == "td3" else 0.03  # at which td3 fails on some seeds
    learner = build(algo, task, n_envs=16, learning_rate=rate, widths=[6], **batch)
    before = score(learner, some_cases(task))
    assert score(advanced(learner, *np.linspace(1, 0.2, 30)), some_cases(task)) < 0.6 * before


@pytest.mark.needs("phi")
def test_phiflow_trains_the_model_free_and_refuses_diffphys():
    book = SMALL.changed({"scheme": "reference"})
    real, cases = book.changed({"backend": "phiflow"}), some_cases(book)
    runs = [
        advanced(build("ppo", t, replace(cases, task=t), optimiser="adam")) for t in (book, real)
    ]
    assert runs[1].metrics == pytest.approx(runs[0].metrics, rel=1e-2, abs=1e-4)
    with pytest.raises(UserError, match="diffphys needs the solver's gradients"):
        build("diffphys", real, cases)


@pytest.mark.parametrize("algo", BUILT_IN)
def test_a_run_of_format_1_scores_and_resumes_as_it_did(algo, caplog):
    folder = DATA / "format1" / "learners"
    cost, resumed = json.loads((folder / "expected.json").read_text())[algo]
    shutil.copytree(folder / algo, "run")
    [found] = evaluate("run")
    assert found.cost == pytest.approx(cost, rel=1e-2 if algo == "dynamics" else 1e-5)
    assert found.uses != "samples"
    before = ExperimentFolder("run").rows()[-1]["val_cost"]
    after = train("run", steps=128, progress=False).rows[-1]["val_cost"]
    # The losses of `tqc` and `gail` are new, and `td3` and `ddpg` have theirs halved.
    share = {"tqc": 0.3, "gail": 1, "td3": 0.1, "ddpg": 0.1, "dynamics": 0.1}.get(algo, 0.01)
    assert abs(after - resumed) < share * abs(resumed - before)
    assert ("discriminator" in caplog.text) == (algo == "gail")
