"""What `ppo` and `a2c` share: the advantages and the critic. All of it is model-free.

Arrays here are (pairs, 2, steps, regions), and costs are in the learner's `cost_unit`.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import within
from burgers_rl.envs.vec import BurgersEnv
from burgers_rl.learners import base, sb3
from burgers_rl.learners.credit import Regions
from burgers_rl.learners.sharing import Job, one_each
from burgers_rl.learners.twins import TwinLearner, TwinSettings, paired
from burgers_rl.networks.actor import rows
from burgers_rl.networks.critic import Critic, SlopeCritic
from burgers_rl.networks.dense import DenseCritic
from burgers_rl.networks.layers import in_chunks
from burgers_rl.networks.requirements import require_field, require_forces
from burgers_rl.networks.symmetry import Symmetry
from burgers_rl.rollouts import Trajectories


@dataclass(frozen=True)
class OnPolicySettings(TwinSettings):
    n_envs: int = within(64, 1, base.MAX_ENVS)  # rounded up to pairs
    gamma: float = within(1.0, 0, 1)
    gae_lambda: float = within(0.7, 0, 1)
    critic: Literal["value", "slope"] = field(default="value", kw_only=True)
    local_credit: bool = True  # in the last step, credit each cell's force with that cell's cost
    credit_radius: int = within(0, 0, 1024)  # cells whose costs judge a force; 0 means all


def generalised_advantage(costs: Tensor, values: Tensor, gamma: float, decay: float) -> Tensor:
    """GAE(gamma, decay) as a cost, so positive where things went worse than expected."""
    surprise = costs - values
    surprise[:, :, :-1] += gamma * values[:, :, 1:]
    for k in reversed(range(costs.shape[2] - 1)):
        surprise[:, :, k].add_(surprise[:, :, k + 1], alpha=gamma * decay)
    return surprise


def value_loss(errors: Tensor, scale: Tensor, typical: Tensor, twin_weight: float) -> Tensor:
    """Huber's loss on the twins' mean error over `scale`, and on the difference of their errors.

    The difference is what guides the actor. Its size goes as sqrt(scale * typical).
    """
    level = errors.mean(1) / scale
    gap = (errors[:, 0] - errors[:, 1]) * (scale * typical).rsqrt()
    both = torch.cat([level, twin_weight * gap])
    return huber_loss(both, torch.zeros_like(both), delta=0.5)


def slope_loss(values: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
    """The mean square of the difference of the twins' errors, with a gradient of its own.

    Each cell's estimate moves against the error of the region around it, and of no other. Near a
    region's edge, the flow has carried a part of the cell's effect outside.
    """
    gap = (errors[:, 0] - errors[:, 1]).detach() * variance.rsqrt()
    square = gap.square().mean()
    limit = 3 * square.sqrt()
    pull = (values * variance.rsqrt() * gap.clamp(-limit, limit)).mean() / (limit + 1e-12)
    return square + pull - pull.detach()


def _standardised(advantages: Tensor, *over: int) -> Tensor:
    return advantages / (advantages.square().mean(over, keepdim=True).sqrt() + 1e-12)


class OnPolicy(TwinLearner):
    Settings = OnPolicySettings
    mirrors = True
    algorithm: ClassVar[type[sb3.OnTwins]]
    settings: OnPolicySettings
    parts: tuple[str, ...] = ("actor", "critic", "actor_optimiser", "critic_optimiser")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        task, settings = self.task, self.settings
        self.network_each = setup.workers == 2 and settings.gamma > 0
        shares = 1 if self.network_each else setup.workers  # of a minibatch
        self.batch_size = max(2, settings.batch_size // shares)
        self.check_pass(min(self.batch_size, self.rollout_steps // shares), "batch_size")
        self.by_slope = settings.critic == "slope"
        if self.by_slope:
            require_field(task, "the slope critic")
            require_forces(task, "the slope critic")
        kind = SlopeCritic if self.by_slope else Critic if task.by_field else DenseCritic
        self.critic = kind(task, settings.critic_widths, self.scales).to(self.device)
        if self.symmetric:
            Symmetry(self.critic).impose()
        self.actor_optimiser = self.optimiser_for("actor")
        self.critic_optimiser = self.optimiser_for("critic")
        per_cell = task.actuation.per_cell and task.by_field
        if settings.credit_radius and not per_cell:
            raise UserError(
                "credit_radius needs a force and a reading in every cell, so it cannot be used "
                "with actuators, sensors, control = 'boundary' or a controlled side, such as "
                "left_boundary"
            )
        self.regions = Regions(task, settings.credit_radius)
        # Under muscl a force also reaches its neighbours, but crediting their costs is noisier.
        self.local_credit = settings.local_credit and per_cell and task.solver.is_force_local
        self.by_cell = self.local_credit or settings.credit_radius > 0
        policy = {"actor": self.actor, "optimiser": self.actor_optimiser}
        self.model = self.algorithm(
            BurgersEnv(settings.n_envs, task=task), n_steps=task.step_count, policy_kwargs=policy,
            device=self.device, **self.algorithm_options(),
        )  # fmt: skip

    def algorithm_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def may_use(self) -> list[str]:
        hidden = ", hidden cells included" if self.task.hidden_cells else ""
        return [f"costs per cell{hidden}" if self.by_cell else "rewards", "replayable cases"]

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.settings.local_credit and not self.local_credit:
            idle["local_credit"] = "unless each action is a force that acts on its own cell alone"
        if self.by_slope:
            idle["twin_value_weight"] = "with the slope critic"
        if not self.settings.gamma:
            keys = ("critic", "critic_widths", "twin_value_weight", "gae_lambda")
            idle |= dict.fromkeys(keys, "with gamma = 0, which needs no critic")
        return idle

    def costs(self, run: Trajectories, remaining: float, rng: np.random.Generator) -> Tensor:
        """What is to be minimised: (episodes, steps, cells), or (episodes, steps, 1) in all."""
        costs = run.costs.flatten(2) if self.by_cell else -run.rewards[..., None]
        # The critic is positive. All episodes are equally long, so a shift changes no choice.
        return (costs - costs.min().clamp(max=0)) / self.cost_unit

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        settings, policy = self.settings, self.model.policy
        policy.sigma = self.noise(remaining)
        run, means = self.play_twins(policy.sigma, rng)
        by_cell = paired(self.costs(run, remaining, rng))
        with torch.no_grad():
            obs, seen = (
                rows(net, run.observations[:, :-1]) for net in (self.actor.net, self.critic)
            )
            costs = self.regions.total(by_cell)
            log_prob = policy.log_prob(run.actions, means)
            values = torch.zeros_like(costs)
            if settings.gamma:  # without a future there is nothing for a critic to estimate
                values = in_chunks(self.critic, paired(seen).transpose(1, 2).flatten(0, 2))
                values = paired(self.regions.total(values)).unflatten(0, (len(costs), -1))
                values = values.transpose(1, 2)
            surprise = generalised_advantage(costs, values, settings.gamma, settings.gae_lambda)
            typical = costs.sum(2).mean(2).median() + 1e-12
            to_come = costs.flip(2).cumsum(2).flip(2) if self.by_slope else values
            scale = to_come.mean(1, keepdim=True) + 0.1 * typical  # costs span orders of magnitude
            advantages = self._advantages(surprise, by_cell[:, :, -1], scale)
        rate = settings.learning_rate * remaining
        rollout = [*map(paired, (obs, run.actions, log_prob)), advantages]
        jobs = [Job(partial(self._fit_actor, rate), rollout, self.actor_optimiser)]
        if settings.gamma:
            returns = values + surprise if self.by_slope else (values + surprise).clamp(min=0)
            targets = [paired(seen), returns, scale.expand_as(values)]
            fit = partial(self._fit_critic, typical, rate)
            jobs.append(Job(fit, targets, self.critic_optimiser))
        logs = one_each(jobs) if self.network_each else [job.fit(job.data) for job in jobs]
        self.actor.track(obs.flatten(0, 1))
        metrics = {name: value for log in logs for name, value in log.items()}
        return {"train_cost": run.cost.mean().item(), **metrics}

    def _advantages(self, surprise: Tensor, last_costs: Tensor, scale: Tensor) -> Tensor:
        """(pairs, 2, steps, action_size): how much better a twin did than the other."""
        size, weight = self.task.action_size, scale.rsqrt()
        limit = 16 if self.regions.radii else 4  # sigmas; a large grid's signal sits in few cells
        better = _standardised((surprise.flip(1) - surprise) * weight, 0, 1, 3).clamp(-limit, limit)
        advantages = self.regions.per_action(better, size)
        if self.local_credit:
            # The flow has no time to spread the last force, so each cell's cost judges its own.
            better = last_costs.flip(1) - last_costs
            better = better * self.regions.per_action(weight[:, :, -1], size)
            advantages[:, :, -1] = _standardised(better, 0, 1, 2).clamp(-2 * limit, 2 * limit)
        return advantages * size  # the losses average over a row's actions, which should add up

    def _fit_actor(self, rate: float, rollout: list[Tensor]) -> dict[str, float]:
        self.model.update(rollout, rate)
        return sb3.logged(self.model)

    def _fit_critic(self, typical: Tensor, rate: float, targets: list[Tensor]) -> dict[str, float]:
        losses = []
        for obs, returns, scale in sb3.minibatches(targets, self.batch_size):
            values = self.critic(obs)
            errors = paired(self.regions.total(values) - returns)
            if self.by_slope:
                loss = slope_loss(values[::2], errors, scale[::2] * typical)
            else:
                loss = value_loss(errors, scale[::2], typical, self.settings.twin_value_weight)
            self.critic_optimiser.descend(loss, rate)
            losses.append(loss.detach())
        return {"value_loss": torch.stack(losses).mean().item()}
