"""Behaviour cloning, with DAgger as an option."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import TINY, within
from burgers_rl.learners import base
from burgers_rl.learners.demonstrations import Demonstrations
from burgers_rl.networks.actor import rows
from burgers_rl.networks.critic import stiffness
from burgers_rl.rollouts.controller import Privileged
from burgers_rl.rollouts.recording import Recording


class Bc(base.Learner):
    """Its steps are the demonstrated transitions that it has studied, repeats included."""

    @dataclass(frozen=True)
    class Settings(base.Settings):
        n_envs: int = within(128, 1, base.MAX_ENVS)  # episodes' worth of transitions per advance
        learning_rate: float = within(8e-3, TINY, 10)
        validate_every: int = within(131_072, 1)
        batch_size: int = within(256, 1, 2**24)
        demonstrations: int = within(4096, 1)  # episodes, if the teacher is a controller
        dagger: bool = False

    settings: Settings
    mirrors = True
    default_teacher = "optimal"
    parts = ("actor", "optimiser", "demonstrations")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        if self.settings.dagger and isinstance(setup.teacher, Recording | Privileged):
            raise UserError(
                "dagger needs a teacher that can answer in any state, such as mpc; "
                "optimal, ground-truth and recordings are open-loop"
            )
        self.check_pass(self.settings.batch_size, "batch_size")
        self.optimiser = self.optimiser_for("actor")
        self.demonstrations = Demonstrations(self, self.settings.demonstrations)

    def may_use(self) -> list[str]:
        shown = "a teacher's answers in any state" if self.settings.dagger else "demonstrations"
        return [shown, "the cost's weights"]

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys() | self.demonstrations.idle_keys()
        if isinstance(self.setup.teacher, Recording):
            idle["probe_dropout"] = "with a recording as the teacher"
        return idle

    def loss(self, obs: Tensor, actions: Tensor) -> Tensor:
        """mean(sqrt(stiffness * |force - teacher's force|^2)): a wrong force counts by what it
        costs, and the root keeps the few violent cases from dominating."""
        task = self.task
        effect = task.bounded if task.actuation.controlled_sides else task.force
        wrong = (effect(self.actor(obs)) - effect(actions)).flatten(1) / self.scales.force
        weights = stiffness(task, task.sensing.steps_left(obs))
        return (weights * wrong.square().sum(1) + 1e-12).sqrt().mean()

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        task, settings, shown = self.task, self.settings, self.demonstrations
        shown.top_up(remaining, rng, settings.dagger)
        with torch.no_grad():  # a recurrent actor also reads its memory at each step
            inputs = rows(self.actor.net, shown.observations[: len(shown), :-1])
        with self.actor.training_mode():
            for _ in range(-(-self.rollout_steps // settings.batch_size)):
                indices = shown.pick(settings.batch_size)
                loss = self.loss(inputs[indices], shown.actions[indices])
                self.optimiser.descend(loss, settings.learning_rate * remaining)
        env_steps = shown.added * task.step_count
        return {"loss": loss.item(), "env_steps": env_steps, "demonstration_seconds": shown.seconds}
