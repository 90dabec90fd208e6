"""Training episodes that lose probes, so that a policy learns to do without any one of them."""

import torch
from torch import Tensor

from burgers_rl.base.streams import Stream, generator
from burgers_rl.rollouts import Episode
from burgers_rl.task import Cases, Task

PATTERNS = 1024


class LosingProbes(Episode):
    """A lost probe reads its goal. To the built-in network, that is the same as not being there."""

    def __init__(
        self, task: Task, cases: Cases, device: torch.device, noise_seed: int, chance: float
    ) -> None:
        super().__init__(task, cases, device, noise_seed)
        self._wanted, rank = task.sensing.measure(self.goal), task.domain.rank
        lost = generator(Stream.NOISE, noise_seed).random((PATTERNS, self._wanted.shape[1] // rank))
        # By the case, so that twins lose the same probes.
        lost = lost[cases.keys() % PATTERNS].repeat(rank, 1) < chance
        self._lost = torch.tensor(lost, device=device)

    def observe(self) -> Tensor:
        obs, count = super().observe(), self._wanted.shape[1]
        return torch.cat([self._wanted.where(self._lost, obs[:, :count]), obs[:, count:]], 1)
