"""Episodes that a learner keeps."""

from typing import Any

import torch
from torch import Tensor

from burgers_rl.task import Task


class EpisodeStore:
    """A ring of whole episodes on the device. A checkpoint holds only the filled part."""

    def __init__(self, task: Task, capacity: int, device: torch.device) -> None:
        task.check_size(capacity, "stored episodes", task.step_count + 1)
        self.task, self.capacity, self.added = task, capacity, 0
        steps = task.step_count
        self.rewards = torch.empty(capacity, steps, dtype=torch.float32, device=device)
        self.observations = self.rewards.new_empty(capacity, steps + 1, *task.observation_shape)
        self.actions = self.rewards.new_empty(capacity, steps, task.action_size)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def arrays(self) -> list[Tensor]:
        return [self.observations, self.actions, self.rewards]

    def add(self, *arrays: Tensor) -> Tensor:
        """Store observations, actions and rewards; return the slots that they took."""
        count = min(len(arrays[0]), self.capacity)
        slots = (self.added + torch.arange(count, device=self.rewards.device)) % self.capacity
        for mine, new in zip(self.arrays(), arrays, strict=False):
            mine[slots] = new[:count].to(mine)
        self.added += count
        return slots

    def pick(self, count: int, first: int = 0) -> tuple[Tensor, Tensor]:
        """Uniformly drawn (episode, step) indices, from episode `first` on."""
        device = self.rewards.device
        episodes = torch.randint(first, len(self), (count,), device=device)
        return episodes, torch.randint(self.task.step_count, (count,), device=device)

    def is_due(self, remaining: float) -> bool:
        """For a store that is filled once: spread the filling over half of the budget."""
        return not self.added or self.added < self.capacity * min(1, 2 * (1 - remaining))

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "arrays": [array[: len(self)] for array in self.arrays()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        for mine, stored in zip(self.arrays(), state["arrays"], strict=True):
            mine[: len(self)] = stored
