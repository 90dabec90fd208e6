"""GAIL (Ho and Ermon, 2016): PPO on the verdict of a discriminator. It never sees a reward."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from burgers_rl.base.settings import within
from burgers_rl.learners import base, format1
from burgers_rl.learners.demonstrations import Demonstrations
from burgers_rl.learners.ppo import Ppo
from burgers_rl.networks.discriminator import Discriminator
from burgers_rl.rollouts import Trajectories


class Gail(Ppo):
    @dataclass(frozen=True)
    class Settings(Ppo.Settings):
        noise: float = within(0.3, 1e-6, 1e6)
        final_noise: float = within(0.05, 1e-6, 1e6)
        demonstrations: int = within(1024, 1)  # episodes, if the teacher is a controller
        discriminator_steps: int = within(4, 1, 10_000)  # per rollout

    settings: Settings
    parallel = False
    default_teacher = "optimal"
    parts = (*Ppo.parts, "discriminator", "discriminator_optimiser", "demonstrations")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        self.require_field_and_forces()
        self.demonstrations = Demonstrations(self, self.settings.demonstrations)
        self.discriminator = Discriminator(self.task, self.scales).to(self.device)
        self.discriminator_optimiser = self.optimiser_for("discriminator")

    def may_use(self) -> list[str]:
        return ["demonstrations", "transitions without rewards", "replayable cases"]

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | self.demonstrations.idle_keys()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(format1.gail(state, self.state_dict()))

    def _measure_gain(self, run: Trajectories) -> float:
        """The size of the noise's effect on the next state, over that of dt * force.

        A held force is partly smoothed within its step. Overstating the effect would make the
        teacher seem to miss the goal by more than the learner. Twins share their first state.
        """
        if not self.task.solver.force_lead:
            return 1.0
        after, force = self.task.read(run.observations[:, 1])[0], run.forces[:, 0]
        effect, cause = (
            after[::2] - after[1::2],
            self.task.sensing.measure(force[::2] - force[1::2]),
        )
        return float(effect.norm() / (self.task.dt * cause.norm()).clamp(min=1e-30))

    def _fit_discriminator(self, run: Trajectories, sigma: float, rate: float) -> Tensor:
        """One step of logistic regression, on both sides' transitions at the same times."""
        task, shown = self.task, self.demonstrations
        episodes, steps = shown.pick(self.batch_size)
        # The teacher's actions get the learner's noise, which would otherwise give it away.
        actions = shown.actions[episodes, steps]
        force = task.force(actions + sigma * torch.randn_like(actions))
        after = task.read(shown.observations[episodes, steps + 1])[0]
        after = after + self._measure_gain(run) * task.dt * (force - task.force(actions))
        teacher = self.discriminator(shown.observations[episodes, steps], force, after)
        own = torch.randint_like(episodes, self.episodes)
        after = task.read(run.observations[own, steps + 1])[0]
        ours = self.discriminator(run.observations[own, steps], run.forces[own, steps], after)
        loss = softplus(-teacher).mean() + softplus(ours).mean()
        self.discriminator_optimiser.descend(loss, rate)
        return loss

    def costs(self, run: Trajectories, remaining: float, rng: np.random.Generator) -> Tensor:
        """Minus the log odds, cell by cell, less the part that depends on the clock alone."""
        self.demonstrations.top_up(remaining, rng)
        rate = 2 * self.settings.learning_rate * remaining  # it must keep ahead of the policy
        for _ in range(self.settings.discriminator_steps):
            self._loss = self._fit_discriminator(run, self.noise(remaining), rate).item()
        with torch.no_grad():
            obs, after = (
                x.flatten(0, 1) for x in (run.observations[:, :-1], run.observations[:, 1:])
            )
            after = self.task.read(after)[0]
            _, against = self.discriminator.evidence(obs, run.forces.flatten(0, 1), after)
            # The critic starts from a weight of 1 on the squared force.
            v = self.discriminator.weights(self.task.read(run.observations[0, :-1])[2])[1]
            return (against / v.mean()).unflatten(0, (self.episodes, -1))

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        metrics = super().advance(remaining, rng) | {"discriminator_loss": self._loss}
        return metrics | {"demonstration_seconds": self.demonstrations.seconds}
