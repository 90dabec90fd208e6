"""Which costs judge which force.

With thousands of cells, one number for the whole grid says little about any one cell's force.
Judging a cell by the costs around it has far less variance, and some bias, since the flow
carries a force's effect further.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from burgers_rl.task import Task


class Regions:
    """Sums over a window around each cell; with a radius of 0, one sum over the whole grid."""

    def __init__(self, task: Task, radius: int) -> None:
        self.domain = task.domain
        self.radii = [min(radius, (n - 1) // 2) for n in task.domain.cells] if radius else []

    def total(self, values: Tensor) -> Tensor:
        """(..., cells * components) to (..., regions)."""
        if not self.radii:
            return values.sum(-1, keepdim=True)
        x = values.reshape(-1, *self.domain.cells, values.shape[-1] // self.domain.size).sum(-1)
        mode = "circular" if self.domain.periodic else "constant"
        for radius in reversed(self.radii):  # the last axis, and then swap it with the first
            rows = pad(x.reshape(-1, 1, x.shape[-1]), (radius, radius), mode)
            sums = avg_pool1d(rows, 2 * radius + 1, stride=1) * (2 * radius + 1)
            x = sums.view(x.shape).transpose(1, -1)
        return x.reshape(*values.shape[:-1], -1)

    def per_action(self, values: Tensor, size: int) -> Tensor:
        """(..., regions) to (..., size): each action gets the value of its cell's region."""
        return torch.repeat_interleave(values, size // values.shape[-1], -1)
