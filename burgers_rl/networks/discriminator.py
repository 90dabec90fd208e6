"""Tells a teacher's transitions from a learner's."""

from functools import partial

import torch
from torch import Tensor, nn

from burgers_rl.task import Task
from burgers_rl.task.scales import Scales


class Discriminator(nn.Module):
    """The log odds that a transition is the teacher's: b - mean over cells of (v f^2 + w g^2).

    f is the force, and g the gap that it leaves to the goal over the time left. A small network
    gives b, v > 0 and w > 0 from the clock. Squares keep a slope far from all examples, and
    notice the few cells at a shock that make a policy dear; a CNN's verdict does neither.
    """

    def __init__(self, task: Task, scales: Scales, width: int = 16) -> None:
        super().__init__()
        self.task, self.scales = task, scales
        linear = partial(nn.Linear, dtype=torch.float32)
        self.net = nn.Sequential(linear(2, width), nn.SiLU(), linear(width, 3))

    def weights(self, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """b, v and w, each (batch, 1), with `left` steps to go."""
        outputs = self.net(torch.stack([2 * left / self.task.step_count - 1, 2 / left], 1))
        v, w = (outputs[:, 1:] - 3).exp().split(1, 1)
        return outputs[:, :1], v, w

    def evidence(self, obs: Tensor, force: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """b, and each cell's term against the teacher, for a force that led to `after`."""
        _, goal, left = self.task.read(obs)
        gap = (goal - after).flatten(1) / (self.task.dt * left[:, None])
        b, v, w = self.weights(left)
        f, g = force.flatten(1) / self.scales.force, gap / self.scales.force
        return b, v * f * f + w * g * g

    def forward(self, obs: Tensor, force: Tensor, after: Tensor) -> Tensor:
        b, against = self.evidence(obs, force, after)
        return b[:, 0] - against.mean(1)
