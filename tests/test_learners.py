import json
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, TINY_TASK, as_flags

from burgers_rl import (
    Cases,
    ExperimentFolder,
    Task,
    UserError,
    evaluate,
    load_policy,
    record,
    train,
)
from burgers_rl.experiment.config import Config, merge, read_config
from burgers_rl.learners import Setup, find
from burgers_rl.learners.diffphys import log_loss
from burgers_rl.networks.actor import Actor
from burgers_rl.rollouts import Episode, play, recording, rollout
from burgers_rl.sweeps.grid import read_trials

SMALL = Task.from_dict(TINY_TASK)
OFF_POLICY = {"steps": 2560, "batch_size": 64, "critic_widths": [8, 8], "learning_rate": 5e-3}
# Each learner's budget, and the share of the untrained excess over the optimum that may remain.
LESSONS = {
    "ppo": ({"steps": 8192, "n_envs": 64, "batch_size": 64}, 0.3),
    "a2c": ({"steps": 16384, "n_envs": 32}, 0.3),
    "diffphys": ({"steps": 4096}, 0.15),
    "ddpg": (OFF_POLICY, 0.5),
    "td3": (OFF_POLICY, 0.5),
    "sac": (OFF_POLICY, 0.5),
    "tqc": (OFF_POLICY, 0.5),
    "dynamics": ({"steps": 512, "n_envs": 32, "gradient_steps": 32}, 0.15),
    "bc": ({"steps": 8192, "batch_size": 64, "demonstrations": 512}, 0.3),
    "gail": ({"steps": 16384, "n_envs": 64, "batch_size": 64, "demonstrations": 512}, 0.5),
}


@pytest.fixture(scope="module")
def optimum():
    return evaluate("optimal", config=SMALL, range="100:140")[0].cost


@pytest.mark.parametrize("algo", LESSONS)
def test_it_learns(algo, optimum):
    settings, share = LESSONS[algo]
    keys = TINY | {"widths": [8, 12], "n_envs": 16, "val_range": "100:140", "validate_every": 10**6}
    rows = train("run", keys | settings, algo=algo, progress=False).rows
    assert rows[-1]["val_cost"] - optimum < share * (rows[0]["val_cost"] - optimum)


def test_teacher_stops_after_its_share_of_the_budget():
    kind, rng = find("bc"), np.random.default_rng(0)
    teacher, draw = load_policy("zero", task=SMALL), partial(Cases.draw, SMALL)
    demonstrations = kind(Setup(SMALL, kind.Settings(), draw, teacher=teacher)).demonstrations
    counts = []
    for remaining in (1, 0.8, 0.6):
        demonstrations.top_up(remaining, rng)
        counts.append(len(demonstrations))
    assert counts == [512, 1024, 1024]


def test_diffphys_with_train_refine_differentiates_finer_plant_on_same_goals():
    kind, cases = find("diffphys"), Cases.draw(SMALL, 4)
    learner = kind(Setup(SMALL, kind.Settings(n_envs=4, train_refine=(4,)), lambda *_: cases))
    coarse, fine = (rollout(SMALL.changed({"refine": k}), cases, learner.actor) for k in (1, 4))
    train_cost = learner.advance(1, np.random.default_rng(0))["train_cost"]
    assert train_cost == pytest.approx(fine.cost.mean().item(), rel=1e-4)
    assert train_cost != pytest.approx(coarse.cost.mean().item(), rel=1e-2)
    assert "finer plants" in learner.uses


def test_stock_ppo_learns():
    keys = TINY | {
        "n_envs": 64,
        "steps_per_rollout": 4,
        "learning_rate": 1e-2,
        "n_epochs": 4,
        "task": "book",
    }
    rows = train(
        "run", keys, algo="stock-ppo", steps=6144, validate_every=10**6, progress=False
    ).rows
    assert rows[-1]["val_cost"] < 0.6 * rows[0]["val_cost"]


def test_diffphys_gradients_match_finite_differences():
    torch.manual_seed(0)
    task = Task()
    actor, cases = Actor(task, (4, 4)).double(), Cases.draw(task, 3)
    weights = list(actor.parameters())

    def loss():
        return play(Episode(task, cases, dtype=torch.float64), actor).cost.log().mean()

    for weight, gradient in zip(weights, torch.autograd.grad(loss(), weights), strict=True):
        direction = 1e-7 * torch.randn_like(weight)
        with torch.no_grad():
            weight += direction
            ahead = loss()
            weight -= 2 * direction
            behind = loss()
            weight += direction
        assert (ahead - behind).item() / 2 == pytest.approx(
            (gradient * direction).sum().item(), rel=1e-3, abs=1e-14
        )


@pytest.mark.parametrize("algo", ["ppo", "stock-ppo"])
@pytest.mark.parametrize(("n_envs", "batch_size"), [(1, 3), (3, 11), (4, 15)])
def test_a_leftover_minibatch_of_one_does_no_harm(algo, n_envs, batch_size):
    keys = TINY | {"n_envs": n_envs, "batch_size": batch_size, "steps_per_rollout": 4}
    rows = train("run", keys, algo=algo, steps=32, progress=False).rows
    assert np.isfinite(list(rows[-1].values())).all()


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
@pytest.mark.parametrize(
    "settings",
    [
        {"cells": [5, 6], "boundary": "periodic", "scheme": "conservative", "actuators": 2},
        {
            "cells": 13,
            "length": 2,
            "unforced_cells": ["2:4"],
            "hidden_cells": ["5:7"],
            "max_force": 3,
        }
        | {"sensor_noise": 0.01, "process_noise": 0.01},
    ],
)
def test_every_setting_works_from_data_to_picture(cli, algo, settings):
    cli("generate", "x.npz", "--count", 9, *as_flags(TINY_TASK | settings))
    keys = {"widths": [4, 4, 4], "n_envs": 4, "test_range": "0:5", "val_range": "5:7"}
    cli("train", "run", "--algo", algo, "--data", "x.npz", "--steps", 32, *as_flags(keys))
    run, zero = json.loads(cli("evaluate", "run", "zero", "--json"))
    assert run["cost"] < zero["cost"]
    assert "wrote" in cli("render", "run", "--out", "x.gif")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments").rglob("*.toml")), ids=lambda p: p.stem
)
def test_shipped_configs_are_valid(path):
    if path.stem == "sweep":
        configs = list(read_trials(path).values())
    else:
        values = read_config(path)
        configs = [values] + [
            values | {"algo": k} for k, v in values.items() if isinstance(v, dict)
        ]
    for values in configs:
        config = Config.from_dict(values)
        assert Config.from_dict(config.to_dict()) == config


def test_an_algorithms_table_applies_to_it_alone_and_yields_to_overrides():
    values = {"n_envs": 2, "ppo": {"n_envs": 4, "batch_size": 8}}
    assert Config.from_dict(values).settings.n_envs == 4
    assert Config.from_dict(merge(values, {"algo": "diffphys"})).settings.n_envs == 2
    assert Config.from_dict(merge(values, {"n_envs": 6})).settings.n_envs == 6
    for table, message in (
        ({"task": {"dt": 1}}, "unknown config table"),
        ({"ppo": {"dt": 1}}, "above"),
    ):
        with pytest.raises(UserError, match=message):
            Config.from_dict(table)


@pytest.mark.needs("minari")
def test_recordings_open_in_minari_and_teach(cli, tmp_path, monkeypatch):
    import minari

    cli("record", "nudging", "--out", "shown-v0", "--count", 5, *as_flags(TINY_TASK))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, ours = minari.load_dataset("shown-v0"), recording.load("shown-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (5, 20)
    assert dataset[3].terminations.tolist() == [False, False, False, True]
    np.testing.assert_array_equal(dataset[3].actions, ours.actions[3])
    start = Cases(*ours.observations[:, 0, :, :2].unbind(-1), task=SMALL)
    torch.testing.assert_close(
        rollout(SMALL, start, load_policy("nudging", task=SMALL)).rewards, ours.rewards
    )
    assert "--force" in cli("record", "zero", "--out", "shown-v0", status=2)
    for algo in ("bc", "gail"):
        train(algo, TINY, algo=algo, teacher="shown-v0", steps=16, progress=False)
        assert evaluate(algo, data=start)[0].seen["trained"] == 5
    record("zero", "shown-v0", count=5, force=True, config=SMALL)
    assert "recording differs" in cli("train", "bc", "--steps", 64, status=2)
    assert "another task" in cli(
        "train", "other", "--algo", "bc", "--set", "teacher=shown-v0", status=2
    )


@pytest.mark.needs("minari")
def test_a_recording_of_test_cases_may_not_teach():
    record("zero", "leak", config=SMALL, range="0:3")
    with pytest.raises(UserError, match="holds test cases"):
        train("run", TINY, algo="bc", teacher="leak", steps=16)


def test_dagger_labels_the_students_own_states():
    kind, teacher = find("bc"), load_policy("nudging", task=SMALL)
    settings = kind.Settings(n_envs=1, dagger=True, demonstrations=520)
    learner = kind(
        Setup(SMALL, settings, lambda n, rng: Cases.draw(SMALL, n, rng), teacher=teacher)
    )
    for remaining in (1, 0.1):
        learner.advance(remaining, np.random.default_rng(0))
    obs, actions = (array[512:] for array in learner.demonstrations.arrays()[:2])
    torch.testing.assert_close(actions[:, 2], teacher.act(obs[:, 2]))
    assert not torch.allclose(obs[:, 2], learner.demonstrations.observations[:8, 2], atol=1e-3)
    with pytest.raises(UserError, match="any state"):
        train("run", TINY, algo="bc", dagger=True, steps=16)


@pytest.mark.parametrize("algo", ["ppo", "td3", "sac", "bc"])
def test_a_learner_starts_from_another_runs_actor(run, algo):
    rows = train("next", algo=algo, start_from=str(run), steps=0, progress=False).rows
    assert rows[0]["val_cost"] == pytest.approx(ExperimentFolder(run).policy()["val_cost"])


def test_the_users_own_learner_gets_everything_but_is_never_imported_unasked(cli, tmp_path):
    (tmp_path / "own_learner.py").write_text(
        "from burgers_rl import Learner\n"
        "class Gain(Learner):\n"
        "    parts, gain = ('gain',), 0.0\n"
        "    def advance(self, remaining, rng):\n"
        "        self.gain += 1\n        return {'gain': self.gain}\n"
        "    def controller(self):\n"
        "        return lambda obs: self.gain * (obs[..., 1] - obs[..., 0])\n"
    )
    cli("train", "run", "--algo", "own_learner:Gain", "--steps", 32, *as_flags(TINY))
    assert "never run unasked" in cli("train", "run", "--steps", 64, status=2)
    assert "never run unasked" in cli("evaluate", "run", status=2)
    cli("train", "run", "--algo", "own_learner:Gain", "--steps", 64)
    last = ExperimentFolder("run").rows()[-1]
    assert last["gain"] == 4
    out = cli("evaluate", "run", "--set", "algo=own_learner:Gain", "--range", "100:108", "--json")
    assert json.loads(out)[0]["cost"] == pytest.approx(
        min(row["val_cost"] for row in ExperimentFolder("run").rows())
    )


def test_diffphys_is_refused_at_once_where_its_gradient_would_not_fit():
    def build(**keys):
        kind = find("diffphys")
        return kind(Setup(Task(cells=1024, **keys), kind.Settings(), None))

    assert 800 < build()._bytes_per_step() / 1024 < 1100  # it takes 2 GB
    with pytest.raises(UserError, match="n_envs is too large .* GB"):
        build(step_count=128)


def test_the_losses_of_diffphys_and_bc_by_hand():
    assert log_loss(torch.tensor([1.0, 2, 7])).item() == pytest.approx(np.log(3 * 4 * 9) / 3)
    kind, zero = find("bc"), torch.zeros(1, 8)
    learner = kind(Setup(SMALL, kind.Settings(), None))
    obs = torch.cat([SMALL.observe(zero, zero, step) for step in (0, 3)])
    loss = learner.loss(obs, learner.actor(obs).detach() + 0.5)  # a squared distance of 2
    first, last = 1 + 1 / (3 + 1 / 32), 1 + 32
    assert loss.item() == pytest.approx(((2 * first) ** 0.5 + (2 * last) ** 0.5) / 2)
