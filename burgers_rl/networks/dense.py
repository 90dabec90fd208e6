"""Networks for tasks without a force and a reading in every cell: boundary control, probes.

A front turns an observation into one vector, and a multi-layer perceptron does the rest.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d, silu

from burgers_rl.base.errors import UserError
from burgers_rl.networks.layers import Dense
from burgers_rl.task import Task
from burgers_rl.task.probes import Probes
from burgers_rl.task.scales import Scales

KNOTS = 12  # of the clock
RATES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 0)  # at which the memory forgets; 0 is the mean so far
PROBE_FEATURES = 12


class Front(nn.Module):
    """What both fronts read: the clock, and the goal on a coarse grid of fixed size."""

    memory_size = 0

    def __init__(self, task: Task, scales: Scales) -> None:
        super().__init__()
        self.task, self.scales, rank = task, scales, task.domain.rank
        self.coarse = (32,) if rank == 1 else (6, 6)
        self.field_size = rank * int(np.prod(self.coarse))
        self.size = KNOTS + self.field_size
        # Overlapping bumps in time, narrower at both ends, where a control changes fastest.
        phase = np.arccos(1 - 2 * np.arange(task.step_count + 1) / task.step_count) / np.pi
        bumps = np.exp(-((phase[::-1, None] * (KNOTS - 1) - np.arange(KNOTS)) ** 2))
        self.clock: Tensor  # by the steps left
        self.register_buffer("clock", torch.tensor(2 * bumps).float(), persistent=False)

    def coarsened(self, field: Tensor) -> Tensor:
        """(batch, field_size), without units."""
        if field.ndim > 2:
            field = adaptive_avg_pool2d(field.movedim(-1, 1), self.coarse[0]).flatten(1)
        elif field.shape[1] != self.field_size:
            field = adaptive_avg_pool1d(field, self.coarse)
        return field / self.scales.field


class FieldFront(Front):
    def __init__(self, task: Task, scales: Scales) -> None:
        super().__init__(task, scales)
        self.size += self.field_size

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The vector, (batch, size), and the goal."""
        u, goal, left = self.task.read(obs)
        parts = self.clock[left.long()], self.coarsened(goal), 2 * self.coarsened(u - goal)
        return torch.cat(parts, 1), goal


class ProbeFront(Front):
    """Reads the probes as a set, as PointNet does: no weight belongs to one probe.

    One small network turns each probe's misses, now and remembered, into features, gated by the
    probe's place, its goal and the time. They are summed into a few anchors, by nearness. No miss
    gives no features, so a lost probe looks like one that has nothing to report.

    The memory is a set of fading means of each probe's readings. It has no weights, so a learner
    can work it out from stored observations, and needs no gradient through time.
    """

    def __init__(self, task: Task, scales: Scales) -> None:
        super().__init__(task, scales)
        if not isinstance(probes := task.sensing, Probes):
            raise UserError("the network pointnet reads probes, and this task has no sensors")
        rank, places = task.domain.rank, probes.positions
        self.memory_size = len(RATES) * probes.count
        line = (np.arange(8 // rank) + 0.5) / (8 // rank)
        anchors = np.stack(np.meshgrid(*[line] * rank), -1).reshape(-1, 1, rank)
        distance = anchors - places
        distance -= distance.round() * task.domain.periodic
        nearness = np.exp(-0.5 * ((distance / (0.1 * rank)) ** 2).sum(-1))
        nearness /= nearness.sum(1, keepdims=True).clip(min=1)  # a crowd of probes is averaged
        waves = np.hstack([np.cos(2 * np.pi * places), np.sin(2 * np.pi * places)])
        self.nearness: Tensor
        self.waves: Tensor
        self.rates: Tensor
        for name, array in (("nearness", nearness), ("waves", waves), ("rates", RATES)):
            self.register_buffer(name, torch.tensor(array).float(), persistent=False)
        weight = torch.randn((len(RATES) + 1) * rank, PROBE_FEATURES, dtype=torch.float32)
        self.misses = nn.Parameter(weight * 0.5)
        self.gate = Dense(3 * rank + KNOTS, PROBE_FEATURES, gain=0.5)
        self.size += len(anchors) * PROBE_FEATURES

    def remember(self, obs: Tensor, memory: Tensor | None) -> Tensor:
        """(batch, memory_size). An episode's first step overwrites whatever was there."""
        readings, _, left = self.task.read(obs)
        readings = readings[..., None]
        if memory is None:
            return readings.expand(-1, -1, len(RATES)).flatten(1)
        rates = self.rates.maximum(1 / (self.task.step_count + 1 - left)[:, None, None])
        return memory.unflatten(1, (-1, len(RATES))).lerp(readings, rates).flatten(1)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """From the memory followed by the observation."""
        count, batch = len(self.waves), rows.shape[0]
        readings, goal, left = self.task.read(rows[:, self.memory_size :])
        traces = rows[:, : self.memory_size].unflatten(1, (-1, len(RATES)))
        wanted, clock = self.task.sensing.measure(goal), self.clock[left.long()]
        misses = (
            torch.cat([readings[..., None], traces], 2) - wanted[..., None]
        ) / self.scales.field
        about = [
            self.waves.expand(batch, -1, -1),
            wanted.view(batch, count, -1) / self.scales.field,
            clock[:, None].expand(-1, count, -1),
        ]
        gate = self.gate(torch.cat(about, 2).flatten(0, 1)).sigmoid().view(batch, count, -1)
        features = (misses.view(batch, count, -1) @ self.misses).tanh() * gate
        pooled = 3 * (self.nearness @ features).flatten(1)
        return torch.cat([clock, self.coarsened(goal), pooled], 1), goal


class Perceptron(nn.Module):
    """Its head also reads the front directly, which makes a linear feedback quick to learn."""

    def __init__(self, front: Front, widths: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.front, self.task, self.scales = front, front.task, front.scales
        self.memory_size = front.memory_size
        self.layers = nn.ModuleList(Dense(a, b) for a, b in pairwise((front.size, *widths)))
        self.head = Dense(front.size + widths[-1], outputs, gain=0.01)

    def remember(self, obs: Tensor, memory: Tensor | None) -> Tensor:
        return self.front.remember(obs, memory)  # type: ignore[operator]

    def outputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        vector, goal = self.front(rows)
        x = vector
        for layer in self.layers:
            x = silu(layer(x))
        return self.head(torch.cat([0.2 * vector, x], 1)), goal


class DensePolicy(Perceptron):
    """It starts from the action that holds the goal: its boundary values, or no force."""

    def __init__(self, front: Front, widths: tuple[int, ...]) -> None:
        super().__init__(front, widths, front.task.action_size)

    def forward(self, rows: Tensor) -> Tensor:
        outputs, goal = self.outputs(rows)
        return self.task.actuation.holding(goal).add(outputs, alpha=self.scales.force)


def mlp(task: Task, widths: tuple[int, ...], scales: Scales) -> DensePolicy:
    return DensePolicy(FieldFront(task, scales), widths)


def pointnet(task: Task, widths: tuple[int, ...], scales: Scales) -> DensePolicy:
    return DensePolicy(ProbeFront(task, scales), widths)


class DenseCritic(Perceptron):
    """The cost to come, (batch, 1): e^output times that of always missing by a fifth of a scale."""

    def __init__(self, task: Task, widths: tuple[int, ...], scales: Scales) -> None:
        front = FieldFront if task.sensing.whole_field else ProbeFront
        super().__init__(front(task, scales), widths, 1)
        goal = torch.zeros(1, *task.field_shape, dtype=torch.float32)
        u, drive = (
            goal + scales.field / 5,
            task.actuation.drive(goal.new_zeros(1, task.action_size)),
        )
        costs = [task.cost(u, drive, goal, k, u).sum().abs() for k in range(task.step_count)]
        to_come = goal.new_tensor([0, *reversed(costs)]).cumsum(0) / scales.force**2 + 1e-3
        self.usual: Tensor  # by the steps left
        self.register_buffer("usual", to_come[:, None], persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        left = self.task.sensing.steps_left(rows).long()
        return self.usual[left] * self.outputs(rows)[0].clamp(max=20).exp()
