"""Differentiable physics: back-propagate the cost through the solver into the actor."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import TINY, within
from burgers_rl.learners import base
from burgers_rl.rollouts import Episode
from burgers_rl.task import Cases

MAX_BYTES = 3e9  # that autograd keeps; the process peaks at up to half as much again


def log_loss(costs: Tensor) -> Tensor:
    """mean(log(cost + median cost)): neither the dearest nor the cheapest cases dominate."""
    costs = costs - costs.detach().min().clamp(max=0)  # the user's own may be negative
    return (costs + costs.detach().median() + 1e-12).log().mean()


class DiffPhys(base.Learner):
    @dataclass(frozen=True)
    class Settings(base.Settings):
        n_envs: int = within(48, 1, base.MAX_ENVS)
        learning_rate: float = within(2e-2, TINY, 10)
        train_refine: tuple[int, ...] = within((1,), 1, 64)  # each rollout draws one

    settings: Settings
    parallel = mirrors = True
    parts = ("actor", "optimiser")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        self.task.require_gradients("diffphys")
        if not (factors := self.settings.train_refine):
            raise UserError("train_refine needs at least one number")
        task = self.task
        self.plants = [task.changed({"refine": task.refine * k} if k > 1 else {}) for k in factors]
        self.optimiser = self.optimiser_for("actor", (0.7, 0.95), 5)
        if (size := self.episodes * self.task.step_count * self._bytes_per_step()) > MAX_BYTES:
            raise UserError(
                f"n_envs is too large for this task and network: a gradient keeps {size / 1e9:.1f} "
                f"GB; the limit is {MAX_BYTES / 1e9:g}"
            )

    def may_use(self) -> list[str]:
        return ["solver, its gradients", *["finer plants"] * (max(self.settings.train_refine) > 1)]

    @torch.enable_grad()
    def _bytes_per_step(self) -> int:
        """What autograd keeps of one step of one episode. Any network or scheme can be measured."""
        kept: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        sizes, task = [], max(self.plants, key=lambda plant: plant.refine)
        for count in (1, 2):  # the difference leaves out the weights
            still = np.full((count, *self.task.field_shape), 0.01 * self.scales.field)
            episode = Episode(task, Cases(still, still, task=task), self.device)
            episode.u.requires_grad_()
            episode.state = episode.simulator.start(episode.u)
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self.actor.reset()
                episode.advance(self.actor.act(episode.observe()))
            sizes.append(sum(x.untyped_storage().nbytes() for x in kept.values()))
            kept.clear()
        self.actor.reset()
        return sizes[1] - sizes[0]

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        cases = self.setup.draw(self.episodes, rng)
        task = self.plants[rng.integers(len(self.plants))]
        run = self.play(cases, self.actor, rng, task)
        loss = log_loss(run.cost / self.cost_unit)
        self.optimiser.descend(loss, self.settings.learning_rate * remaining)
        self.actor.track(run.observations[:, :-1].flatten(0, 1))
        return {"train_cost": run.cost.mean().item(), "loss": loss.item()}
