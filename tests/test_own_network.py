"""The user's own network, and subclasses of the tuned learners."""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from conftest import TINY_TASK, as_flags
from learning import SMALL, advanced, build, quick_keys, score, weights
from torch import nn

from burgers_rl import ExperimentFolder, Learner, UserError, evaluate, export, load_policy, train
from burgers_rl.api.training import build_trainer
from burgers_rl.base import plugins
from burgers_rl.experiment.config import Config
from burgers_rl.learners import BUILT_IN, DiffPhys, Gail, Ppo, Td3
from burgers_rl.networks.actor import Actor

RUN = TINY_TASK | {"val_range": "100:104", "steps": 64, "validate_every": 32}


class Everything(nn.Module):
    """Weights with 0 to 3 axes, complex, frozen, lazy and unused ones, dropout and batch norm."""

    def __init__(self, task):
        super().__init__()
        self.lift = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.modes = nn.Parameter(0.3 * torch.randn(4, 4, 3, dtype=torch.cfloat))
        self.head, self.unused = nn.LazyLinear(1), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.frozen = nn.Parameter(torch.rand(8), requires_grad=False)
        self.register_buffer("offset", 0.1 * torch.randn(8))

    def forward(self, obs):
        x = self.lift(obs.mT)
        x = torch.fft.irfft(torch.einsum("bim,iom->bom", torch.fft.rfft(x)[..., :3], self.modes), 8)
        pull = self.gain * (obs[..., 1] - obs[..., 0])
        return pull + self.frozen * self.head(x.mT)[..., 0] + self.offset


def stored(run):
    return ExperimentFolder(run).policy("latest")["weights"]


@pytest.mark.parametrize("algo", [name for name in BUILT_IN if name != "dynamics"])
def test_it_trains_resumes_exactly_and_scores_what_its_log_says(algo):
    keys = RUN | quick_keys(algo, network=Everything) | {"algo": algo}
    keys |= {"teacher": "nudging"} if "demonstrations" in keys else {}
    trainer = build_trainer("pieces", keys)
    first = {name: x.clone() for name, x in trainer.learner.actor.state_dict().items()}
    with pytest.raises(KeyboardInterrupt):
        trainer.train(watch=lambda progress: signal.raise_signal(signal.SIGINT))
    train("pieces", trust=[Everything], progress=False)
    rows, last = train("whole", keys, progress=False).rows, stored("whole")
    torch.testing.assert_close(stored("pieces"), last, rtol=0, atol=0)
    same = {name for name in first if torch.equal(first[name], last[name])}
    assert same == {"net.frozen", "net.offset", "net.unused.weight", "net.unused.bias"}
    [found] = evaluate("whole", range="100:104", checkpoint="latest", trust=[Everything])
    assert found.cost == pytest.approx(rows[-1]["val_cost"], rel=1e-6)


def test_it_exports():
    train("run", RUN, algo="diffphys", network=Everything, progress=False)
    program = torch.export.load(export("run", trust=[Everything])).module()
    policy = load_policy("run", trust=[Everything])
    for count in (1, 5):
        obs = torch.rand(count, 8, 3)
        torch.testing.assert_close(program(obs), torch.tensor(policy.predict(obs.numpy())[0]))


SOURCE = """
import pathlib, torch
pathlib.Path(__name__ + ".imported").touch()
def make(task):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24, task.action_size))
"""


def test_two_users_networks_share_a_table_and_are_never_imported_unasked(cli):
    for name in ("anns", "bobs"):
        Path(f"{name}_net.py").write_text(SOURCE)
        cli("train", name, "--algo", "diffphys", *as_flags(RUN | {"network": f"{name}_net:make"}))
        Path(f"{name}_net.imported").unlink()
        del sys.modules[f"{name}_net"]
    for command in (
        ["evaluate", "anns"],
        ["export", "anns"],
        ["train", "anns", "--steps", 256],
        ["train", "next", "--set", "start_from=anns", "--steps", 0],
    ):
        assert "--trust anns_net" in cli(*command, status=2)
    assert not list(Path().glob("*.imported"))
    out = cli("evaluate", "anns", "bobs", "--trust", "anns_net", "--trust", "bobs_net", "--json")
    assert len(json.loads(out)) == 2
    cli("train", "next", "--set", "start_from=anns", "--steps", 0, "--trust", "anns_net")
    torch.testing.assert_close(stored("next"), ExperimentFolder("anns").policy()["weights"])


def network(forward, **members):
    class Own(nn.Module):
        def __init__(self, task):
            super().__init__()
            self.w, self.hidden = nn.Parameter(torch.ones(8)), torch.rand(8)

    Own.forward = forward
    return Own


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (
            network(lambda n, obs: n.w * obs[..., :1].mT),
            r"\(2, 1, 8\); actions must be .* \(2, 8\)",
        ),
        (network(lambda n, obs: n.w.expand(2, 8)), r"\(2, 8\); actions must be .* \(1, 8\)"),
        (network(lambda n, obs: n.w * obs[..., 0] * 1j), "complex64"),
        (network(lambda n, obs: (n.w, obs)), "must return a tensor, not tuple"),
        (network(lambda n, obs: n.w * obs), r"failed \(.*test_own_network.py, line"),
        (network(lambda n, obs: n.w * obs[..., 0] / 0), "non-finite actions"),
        (network(lambda n, obs: obs[..., 0]), "no trainable parameter"),
        (network(lambda n, obs: (n.w * obs[..., 0]).exp().mul_(2)), "the gradient of"),
        (network(lambda n, obs: n.w * obs[..., 0] + n.hidden), "differently when loaded"),
        (network(lambda n, obs: n.w * torch.rand(len(obs), 8)), "differently when loaded"),
        (lambda task: print, "must be a torch.nn.Module"),
        (lambda: None, r"\(task\) failed"),
        ("u-net", "did you mean 'unet'"),
    ],
)
def test_a_faulty_network_gets_one_message(kind, message):
    with pytest.raises(UserError, match=message):
        train("run", RUN, algo="diffphys", network=kind, progress=False)


def test_widths_are_refused_with_it():
    with pytest.raises(UserError, match="widths has no effect"):
        train("run", RUN, algo="diffphys", network=Everything, widths=[4])


def test_a_network_that_names_scales_gets_the_runs():
    seen = []

    def make(task, scales):
        seen.append(scales)
        return Everything(task)

    train("run", RUN, algo="diffphys", network=make, force_scale=3, field_scale=2, progress=False)
    load_policy("run", trust=[make])
    assert set(seen) == {(2, 3)}


@pytest.mark.parametrize("keys", [{"sensors": 3}, {"control": "boundary"}])
def test_flat_observations_and_actions_that_are_no_forces(keys):
    task = SMALL.changed(keys)

    def make(task):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(task.action_size))

    learner = build("diffphys", task, network=make, learning_rate=0.02)
    assert score(learner) > score(advanced(learner, *[1] * 10))
    with pytest.raises(UserError, match="whole field|needs forces"):
        build("td3", task, network=make)


class Doubled(Actor):
    def forward(self, obs):
        return 2 * super().forward(obs)


class Overriding(Td3):
    def make_actor(self):
        return Doubled(self.task, (3,), self.scales)


class Replacing(Learner):
    def __init__(self, setup):
        super().__init__(setup)
        self.actor = Doubled(self.task, (3,))

    def advance(self, remaining, rng):
        return {}


class Hooking(DiffPhys):
    def __init__(self, setup):
        super().__init__(setup)
        self.actor.register_forward_hook(lambda module, obs, actions: 2 * actions)


@pytest.mark.parametrize(
    "keys",
    [
        {"algo": Overriding},
        {"algo": Replacing},
        {"algo": Hooking},
        {"algo": "diffphys", "network": Doubled},
    ],
    ids=["make_actor", "replaced", "hooked", "as the network"],
)
def test_an_actor_of_ones_own_is_what_loads(keys):
    best = train("run", RUN | keys, n_envs=4, progress=False).best
    [found] = evaluate("run", range="100:104", trust=[__name__])
    assert found.cost == pytest.approx(best["val_cost"], rel=1e-6)


@pytest.mark.parametrize("part", ["actor", "critic", "layer"])
def test_a_network_that_is_swapped_in_too_late_is_refused(part):
    class Swapping(Ppo):
        def __init__(self, setup):
            super().__init__(setup)
            if part == "layer":
                self.actor.net = Everything(self.task)
            else:
                setattr(self, part, Doubled(self.task))

    with pytest.raises(UserError, match="Swapping replaces its"):
        train("run", RUN, algo=Swapping, progress=False)


def test_a_subclass_of_a_tuned_learner_keeps_its_own_word_and_loads_without_trust():
    class Frugal(Ppo):
        uses = "my own costs"

        def costs(self, run, remaining, rng):
            return run.forces.square()

    train("run", RUN | quick_keys("ppo"), algo=Frugal, progress=False)
    assert evaluate("run", range="0:2")[0].uses == "my own costs"


class Gains(Learner):
    parts = ("one", "listed", "named", "plain", "history", "adam")

    def __init__(self, setup):
        super().__init__(setup)
        self.one, self.plain, self.history = nn.Parameter(torch.ones(1)), torch.ones(1), []
        self.listed = [torch.ones(1, requires_grad=True), (nn.Linear(1, 1),)]
        self.named = {"gain": nn.Parameter(torch.ones(1))}
        self.adam = torch.optim.Adam([*self.tracked(), self.plain], 0.1)

    def tracked(self):
        return self.one, self.listed[0], self.listed[1][0].bias, self.named["gain"]

    def advance(self, remaining, rng):
        self.adam.zero_grad()
        sum(x.square() for x in self.tracked()).backward()
        self.plain.grad = 2 * self.plain
        self.adam.step()
        self.history.append(self.plain.clone())
        values = [*self.tracked(), self.plain, sum(self.history)]
        return {f"value_{k}": x.item() for k, x in enumerate(values)}


def test_tensors_among_the_parts_learn_on_after_a_resume():
    keys = RUN | {"algo": Gains, "n_envs": 4}
    whole = train("whole", keys, progress=False).rows[-1]
    train("pieces", keys, steps=32, progress=False)
    pieces = train("pieces", keys, progress=False).rows[-1]
    assert pieces | {"seconds": 0} == whole | {"seconds": 0}


def test_training_works_after_a_policy_has_run_in_inference_mode():
    task = SMALL.changed({"cells": 11})  # a grid whose tables no other test has cached
    with torch.inference_mode():
        Actor(task, (3,))(torch.zeros(4, 11, 3))
    learner = build("diffphys", task)
    before = weights(learner.actor)
    assert not torch.equal(weights(advanced(learner).actor), before)


def test_a_subclass_gets_its_parents_tuned_settings_unless_it_has_its_own():
    class Quiet(Gail):
        @dataclass(frozen=True)
        class Settings(Gail.Settings):
            noise: float = 0.1

    tuned, own = (Config.from_dict({"algo": x}).settings for x in ("gail", plugins.name_of(Quiet)))
    assert tuned.noise != Gail.Settings.noise
    assert (own.noise, own.final_noise) == (0.1, tuned.final_noise)
    assert own.final_noise != Gail.Settings.final_noise
