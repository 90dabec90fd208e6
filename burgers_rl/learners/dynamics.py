"""Model-based control: learn the step from transitions, and plan through what was learned."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import TINY, within
from burgers_rl.controllers import Mpc
from burgers_rl.controllers.planners import PLANNERS
from burgers_rl.learners import base
from burgers_rl.learners.store import EpisodeStore
from burgers_rl.learners.twins import Exploring
from burgers_rl.networks.model import StepModel
from burgers_rl.rollouts import Controller


class Planning(nn.Module, Controller):
    """`mpc` with a learned model. As a module, its weights are the policy."""

    def __init__(self, model: StepModel, planner: str, iterations: int) -> None:
        nn.Module.__init__(self)
        Controller.__init__(self, model.task)
        self.model = model
        unit = model.scales.force
        self.mpc = Mpc(self.task, model, PLANNERS[planner], 10 * iterations, iterations, unit=unit)

    def reset(self) -> None:
        self.mpc.reset()

    def act(self, obs: Tensor) -> Tensor:
        self.model.requires_grad_(False)  # planning needs the gradients of the actions alone
        try:
            return self.mpc.act(obs.to(self.model.net.head.weight))
        finally:
            self.model.requires_grad_(True)


class Dynamics(base.Learner):
    """The transitions come from the actor, untrained or from `start_from`, plus noise."""

    @dataclass(frozen=True)
    class Settings(base.Settings):
        learning_rate: float = within(5e-3, TINY, 10)
        validate_every: int = within(524_288, 1)  # planning is slow
        model_widths: tuple[int, ...] = within((24,), 1, 512)
        transitions: int = within(49_152, 1)  # the most that it ever collects
        batch_size: int = within(128, 1, 2**24)
        gradient_steps: int = within(64, 1, 10_000)  # per rollout
        noise: float = within(0.5, 0, 1e6)  # sigma of the exploration, in force scales
        planner: Literal["gradient", "cem", "shooting"] = "gradient"
        planner_iterations: int = within(2, 1, 1000)  # per step; ten times as many at the first

    settings: Settings
    uses = "transitions, the cost's formula, a learned model"
    parts = ("actor", "model", "optimiser", "store")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        settings = self.settings
        self.require_field_and_forces()
        self.check_pass(settings.batch_size, "batch_size")
        self.model = StepModel(self.task, settings.model_widths, self.scales).to(self.device)
        self.optimiser = self.optimiser_for("model")
        capacity = settings.transitions // self.task.step_count
        if min(capacity, self.episodes) < 2:
            raise UserError("n_envs and transitions must allow two episodes: one is held out")
        self.store = EpisodeStore(self.task, capacity, self.device)
        self.held_out = min(capacity, self.episodes) // 2  # the first episodes measure the error
        self.planning = Planning(self.model, settings.planner, settings.planner_iterations)

    def controller(self) -> Controller:
        return self.planning

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        settings, store = self.settings, self.store
        if store.is_due(remaining):
            cases = self.setup.draw(min(self.episodes, store.capacity - len(store)), rng)
            explorer = Exploring(self.actor, settings.noise * self.scales.force)
            with torch.no_grad():
                run = self.play(cases, explorer, rng)
            store.add(run.observations, run.actions, run.rewards)
        for _ in range(settings.gradient_steps):
            episodes, steps = store.pick(settings.batch_size, first=self.held_out)
            u, force, after = self._transitions(episodes, steps)
            errors = (
                ((self.model(u, force) - after) / self.scales.field).square().flatten(1).mean(1)
            )
            loss = (errors + 1e-12).sqrt().mean()  # else the few violent first steps dominate
            self.optimiser.descend(loss, settings.learning_rate * remaining)
        env_steps = store.added * self.task.step_count
        return {"loss": loss.item(), "env_steps": env_steps, **self._errors()}

    def _transitions(self, episodes: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        task, store = self.task, self.store
        u, after = (task.read(store.observations[episodes, k])[0] for k in (steps, steps + 1))
        return u, task.force(store.actions[episodes, steps]), after

    @torch.no_grad()
    def _errors(self) -> dict[str, float]:
        """Root mean square errors on the held-out episodes: of one step, and at their end."""
        episodes, one_step = torch.arange(self.held_out, device=self.device), []
        bound = 1e3 * self.scales.field  # an early model may diverge
        for k in range(self.task.step_count):
            u, force, after = self._transitions(episodes, torch.full_like(episodes, k))
            one_step.append((self.model(u, force) - after).square().mean())
            if k == 0:
                forecast = u
            forecast = self.model(forecast, force).clamp(-bound, bound)
        return {
            "model_error_step": torch.stack(one_step).mean().sqrt().item(),
            "model_error_episode": (forecast - after).square().mean().sqrt().item(),
        }
