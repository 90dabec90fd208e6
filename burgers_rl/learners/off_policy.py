"""What the off-policy learners share: the replay loop, the critics and the critics' loss.

Exploration is a narrow Gaussian around the actor's action. Uniform actions from the whole box
would cost a million times what a good one does, and teach nothing. Critics estimate costs, in
the learner's `cost_unit`, so the cautious one of two is the larger.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burgers_rl.base.settings import TINY, within
from burgers_rl.learners import base, format1
from burgers_rl.learners.replay import Batch, Replay
from burgers_rl.learners.twins import TwinLearner, TwinSettings, paired
from burgers_rl.networks.critic import ActionCritics

OUTLIER = 4  # beyond this multiple of the mean error, the loss grows only linearly


@dataclass(frozen=True)
class OffPolicySettings(TwinSettings):
    n_envs: int = within(48, 1, base.MAX_ENVS)
    batch_size: int = within(128, 1, 2**24)
    noise: float = within(0.7, 1e-6, 1e6)
    final_noise: float = within(0.7, 1e-6, 1e6)
    twin_value_weight: float = within(30.0, 0, 1e4)
    gradient_steps: int = within(8, 1, 10_000)  # per rollout
    buffer_size: int = within(32_768, 1)  # transitions
    n_steps: int = within(1, 1)  # costs that are summed before the critic takes over
    tau: float = within(0.5, TINY, 1)
    prioritised: bool = False
    hindsight: float = within(0.0, 0, 1)  # the share of each minibatch that gets a new goal


def huber(x: Tensor, limit: Tensor) -> Tensor:
    """x^2 / 2 up to |x| = limit, and linear beyond."""
    slope = x.detach().clamp(-limit, limit)
    return slope * (x - slope / 2)


def robust(x: Tensor) -> Tensor:
    return huber(x, OUTLIER * x.detach().abs().mean())


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """target += tau (source - target). Running statistics are copied."""
    for mine, theirs in zip(target.parameters(), source.parameters(), strict=True):
        mine.lerp_(theirs, tau)
    for old, new in zip(target.buffers(), source.buffers(), strict=True):
        old.copy_(new)


class OffPolicy(TwinLearner):
    Settings = OffPolicySettings
    settings: OffPolicySettings
    mirrors = True
    parts: tuple[str, ...] = (
        "actor", "critics", "target_critics", "actor_optimiser", "critic_optimiser", "replay",
    )  # fmt: skip

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        task, settings = self.task, self.settings
        self.require_field_and_forces()
        self.require_memoryless_actor(type(self).__name__.lower())
        self.check_pass(settings.batch_size, "batch_size")
        capacity = max(self.episodes, 2 * (settings.buffer_size // (2 * task.step_count)))
        self.replay = Replay(
            task, capacity, self.device, settings.n_steps, settings.prioritised, settings.hindsight
        )
        critics = ActionCritics(task, settings.critic_widths, self.scales, *self.critic_shape())
        self.critics = critics.to(self.device)
        self.target_critics = copy.deepcopy(self.critics)
        self.critic_optimiser = self.optimiser_for("critics")

    def may_use(self) -> list[str]:
        return ["rewards", "the cost's formula", "replayable cases"]

    def critic_shape(self) -> tuple[int, int]:
        """The number of critics, and of each one's outputs."""
        return 2, 1

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.settings.n_steps >= self.task.step_count:
            idle["tau"] = "when n_steps spans the episode"
        return idle

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(format1.off_policy(state))

    def exploration(self, sigma: float) -> float | Tensor:
        """The sigma of the next rollout, for all steps or for each, given the scheduled one."""
        return sigma

    def update(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        """One gradient step; returns what to log."""
        raise NotImplementedError

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        settings = self.settings
        run, _ = self.play_twins(self.exploration(self.noise(remaining)), rng)
        self.replay.add(run.observations, run.actions, run.rewards)
        logs = defaultdict(list)
        with self.actor.training_mode():
            for _ in range(settings.gradient_steps):
                batch = self.replay.sample(-(-settings.batch_size // 2), 1 - 0.6 * remaining)
                for name, value in self.update(batch, settings.learning_rate * remaining).items():
                    logs[name].append(value.detach())
        means = {name: torch.stack(values).mean().item() for name, values in logs.items()}
        return {"train_cost": run.cost.mean().item(), **means}

    def fit_critics(self, batch: Batch, future: Tensor, rate: float) -> Tensor:
        """`future` is the cost after the batch's steps, as (batch, samples of it)."""
        targets = batch.costs[:, None] / self.cost_unit + future * ~batch.done[:, None]
        estimates = self.critics(batch.obs, batch.actions)
        loss, errors = self.critic_loss(estimates, targets, batch.importance)
        self.critic_optimiser.descend(loss, rate)
        self.replay.reprioritise(batch.places, errors)
        return loss

    def critic_loss(
        self, estimates: Tensor, targets: Tensor, importance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The loss for estimates (batch, critics, outputs), and each row's error.

        Costs span orders of magnitude, so e = (estimate - target) / scale, where scale is the
        twins' mean estimate plus a floor. With m the twins' mean of e, each critic minimises

            mean(importance * sqrt(scale) * (m^2 + twin_value_weight * (e - m)^2) / 2),

        in which Huber's function stands for each square. e - m is what the actor learns from.
        """
        cost = estimates.detach().mean((1, 2))
        scale = paired(cost + 0.2 * cost.median() + 1e-12).mean(1).view(-1, 1, 1, 1)
        estimates, targets = paired(estimates) / scale, paired(targets[:, None]) / scale
        errors = estimates.mean(3) - targets.mean(3)  # (pairs, 2, critics)
        gap = robust(errors - errors.mean(1, keepdim=True))
        terms = self.level_loss(estimates, targets, errors) + self.settings.twin_value_weight * gap
        rows = (terms * scale[..., 0].sqrt()).sum(2).flatten()
        return (importance * rows).mean(), errors.detach().abs().mean(2).flatten()

    def level_loss(self, estimates: Tensor, targets: Tensor, errors: Tensor) -> Tensor:
        """The term m^2 / 2 of `critic_loss`."""
        return robust(errors.mean(1, keepdim=True))
