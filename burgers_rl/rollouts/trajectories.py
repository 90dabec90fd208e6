"""The one rollout, which training, evaluation and pictures all use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burgers_rl.rollouts.controller import Controller, Privileged, as_controller
from burgers_rl.rollouts.episode import Episode
from burgers_rl.task import Cases, Task, as_task

BATCH_VALUES = 2**15  # per state: large enough to hide Python's overhead


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Whole episodes, as tensors whose first two axes are cases and time."""

    task: Task
    goal: Tensor  # (cases, *field_shape)
    states: Tensor  # (cases, step_count + 1, *field_shape): the true ones, initial state first
    observations: Tensor  # (cases, step_count + 1, *observation_shape)
    actions: Tensor  # (cases, step_count, action_size): what the controller asked for
    forces: Tensor  # (cases, step_count, *field_shape): what acted; without a force, the actions
    step_costs: tuple[Tensor, ...]  # per step, (cases, *field_shape)
    rewards: Tensor  # (cases, step_count), unnormalised: minus the sum of each step's costs
    boundary_values: Tensor | None = None  # (cases, step_count, sides, components), if they vary

    @property
    def costs(self) -> Tensor:
        """(cases, step_count, *field_shape). Few callers need it, so it is stacked on demand."""
        return torch.stack(self.step_costs, 1)

    @property
    def cost(self) -> Tensor:
        return -self.rewards.sum(1)

    def squared_errors(self, frames: slice = slice(None)) -> Tensor:
        """The mean squared miss over the scored cells, (cases, frames)."""
        cost, total, ones = self.task.cost, self.task.total, torch.ones_like(self.goal[:1])
        misses = cost.miss(self.states[:, frames], self.goal[:, None])
        return total(misses.square()) / total(cost.miss(0 * ones, ones))

    def metrics(self) -> dict[str, Tensor]:
        """The figures that reports give, one value per case."""
        task, end = self.task, self.states[:, -1]
        last = forces_metric(task, self.forces[:, -1], end, self.goal)
        volume = math.prod(task.spacing) if task.actuation.pushes else 1
        metrics = {
            "cost": self.cost,
            "forces": forces_metric(task, self.forces[:, :-1]).sum(1) + last,
            "final_mse": self.squared_errors(slice(-1, None))[:, 0],
            "energy": self.forces.square().flatten(1).sum(1) * task.dt * volume,
        }
        if task.state_limit:  # the shares that break it, over all frames with the first
            broken = (self.states.abs() > task.state_limit).flatten(2)
            metrics["unsafe_points"] = broken.float().mean((1, 2))
            metrics["unsafe_frames"] = broken.any(2).float().mean(1)
            metrics["unsafe_cases"] = broken.flatten(1).any(1).float()
        return metrics


def forces_metric(
    task: Task, force: Tensor, end: Tensor | None = None, goal: Tensor | None = None
) -> Tensor:
    """The original's `forces`: sum |force|, where a last step includes the force that it lacked."""
    if end is not None and goal is not None and task.cost.reaching:
        force = force + task.cost.miss(end, goal) / task.dt
    return task.total(force.abs()) if task.actuation.pushes else force.abs().sum(-1)


def play(episode: Episode, controller: Controller) -> Trajectories:
    """Run a fresh episode to its end. Gradients flow through the controller and the solver."""
    task = episode.task
    controller.reset()
    if isinstance(controller, Privileged):
        controller.reveal(episode.cases, episode.u.device)
    states, observations, actions, steps = [episode.u], [episode.observe()], [], []
    while not episode.done:
        actions.append(controller.act(observations[-1]).to(episode.u.device))
        steps.append(episode.advance(actions[-1]))
        states.append(episode.u)
        observations.append(episode.observe())
    acted, costs = zip(*steps, strict=True)
    parts = states, observations, actions, acted, map(task.total, costs)
    u, obs, asked, forces, totals = (torch.stack([*part], 1) for part in parts)
    rewards = -totals
    episode.require_finite(0, action=asked, state=u[:, 1:], cost=rewards)
    asked = asked.reshape(*rewards.shape, -1)
    values = torch.stack(episode.boundary_values, 1) if episode.boundary_values else None
    return Trajectories(task, episode.goal, u, obs, asked, forces, costs, rewards, values)


def rollout(
    task: Task | str,
    cases: Cases,
    controller: Any,
    device: torch.device | str = "cpu",
    transfer: bool = False,
) -> Trajectories:
    """Run `controller` (see `as_controller`) on all `cases` at once, without gradients.

    One that was made for another task needs `transfer`.
    """
    task = as_task(task)
    task.check_size(len(cases), "cases", task.step_count + 1)
    controller = as_controller(controller, task)
    if not transfer:
        task.require_same(controller.task, "the controller", "pass transfer=True to use it")
    with torch.no_grad():
        run = play(Episode(task, cases, device), controller)
    task.report_clipping(run.forces)
    return run


def batches(cases: Cases) -> Iterator[Cases]:
    """Split cases so that rolling out any number of them takes bounded memory."""
    values = cases.initial[0].size * max(1, cases.task.step_count // 128)
    size = max(1, BATCH_VALUES // values)
    return (cases[start : start + size] for start in range(0, len(cases), size))
