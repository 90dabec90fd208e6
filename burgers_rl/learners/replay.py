"""The replay buffer: n-step returns, priorities and hindsight goals, in any combination."""

from typing import NamedTuple

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.learners.store import EpisodeStore
from burgers_rl.task import Task

PRIORITY_POWER = 0.6  # Schaul et al.'s alpha


class Batch(NamedTuple):
    """Transitions over up to `n_steps` steps, with twins in neighbouring rows."""

    obs: Tensor
    actions: Tensor
    costs: Tensor
    after: Tensor  # the observation after those steps
    done: Tensor
    importance: Tensor  # makes up for the priorities; its mean is 1
    places: Tensor  # episode * step_count + step


class Replay(EpisodeStore):
    def __init__(
        self, task: Task, capacity: int, device: torch.device,
        n_steps: int = 1, prioritised: bool = False, hindsight: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__(task, capacity, device)
        if hindsight and task.cost.quadratic is None and (task.hidden_cells or task.sensor_noise):
            raise UserError(
                "hindsight works out a cost on the state from observations, so it cannot be used "
                "with hidden_cells or sensor_noise"
            )
        self.n_steps, self.prioritised, self.hindsight = n_steps, prioritised, hindsight
        self.priorities = torch.empty_like(self.rewards)

    def arrays(self) -> list[Tensor]:
        return [*super().arrays(), self.priorities]

    def add(self, *arrays: Tensor) -> Tensor:
        highest = self.priorities[: len(self)].max().item() if len(self) else 1.0
        return super().add(*arrays, torch.full_like(arrays[2], highest))

    def _choose(self, count: int, correction: float) -> tuple[Tensor, Tensor, Tensor]:
        """Episodes, steps and importance weights."""
        if not self.prioritised:
            return *self.pick(count), self.rewards.new_ones(count)
        priorities = self.priorities[: len(self)].flatten()
        total = priorities.double().cumsum(0)
        marks = torch.rand(count, dtype=total.dtype, device=total.device) * total[-1]
        index = torch.searchsorted(total, marks).clamp(max=len(total) - 1)
        weights = priorities[index] ** -correction
        return index // self.task.step_count, index % self.task.step_count, weights / weights.mean()

    def sample(self, pairs: int, correction: float = 1.0) -> Batch:
        """`correction` is the power of the importance weights, Schaul et al.'s beta."""
        task, horizon = self.task, self.task.step_count
        episodes, steps, importance = (
            x.repeat_interleave(2) for x in self._choose(pairs, correction)
        )
        episodes[1::2] ^= 1
        ends = (steps + self.n_steps).clamp(max=horizon)
        obs, after = self.observations[episodes, steps], self.observations[episodes, ends]
        costs = -self.rewards[episodes]
        if count := 2 * round(self.hindsight * pairs):
            self._relabel(episodes[:count], costs[:count], obs[:count], after[:count])
        if task.cost.quadratic is None:  # critics are positive, and a shift changes no choice
            costs += self.rewards[: len(self)].max().clamp(min=0)
        times = torch.arange(horizon, device=steps.device)
        within = (times >= steps[:, None]) & (times < ends[:, None])
        actions, places = self.actions[episodes, steps], episodes * horizon + steps
        return Batch(
            obs, actions, (costs * within).sum(1), after, ends == horizon, importance, places
        )

    def _relabel(self, episodes: Tensor, costs: Tensor, *observations: Tensor) -> None:
        """In place: as if each episode's goal had been the state in which it ended."""
        task, rank = self.task, self.task.domain.rank
        for obs in observations:
            obs[..., rank:-1] = self.observations[episodes, -1, ..., :rank]
        goal = task.read(observations[0])[1]
        first = (
            task.step_count - 1 if task.cost.quadratic else 0
        )  # of the costs that the goal moves
        for k in range(first, task.step_count):
            before, u = (task.read(self.observations[episodes, j])[0] for j in (k, k + 1))
            drive = task.actuation.drive(self.actions[episodes, k])
            costs[:, k] = task.total(task.cost(u, drive, goal, k, before))

    def reprioritise(self, places: Tensor, errors: Tensor) -> None:
        """Only the errors' sizes relative to each other matter."""
        if self.prioritised:
            new = (errors / (errors.mean() + 1e-30) + 0.01) ** PRIORITY_POWER
            # A transition that was drawn twice gets the larger value, whatever the thread order.
            self.priorities.view(-1).scatter_reduce_(0, places, new, "amax", include_self=False)
