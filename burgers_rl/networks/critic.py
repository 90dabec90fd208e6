"""The cost still to come, estimated by a CNN, in units of the squared force scale."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from burgers_rl.networks.features import Features, Reading
from burgers_rl.networks.layers import Encoder
from burgers_rl.networks.symmetry import Swap, scalars
from burgers_rl.networks.unets import SteeringUNet
from burgers_rl.networks.wiring import Reach, pick
from burgers_rl.physics.stencils import to_planes
from burgers_rl.task import Task
from burgers_rl.task.scales import Scales


def stiffness(task: Task, left: Tensor) -> Tensor:
    """What a wrong force costs over its own effort; 1 where the cost has no closed form for it."""
    return task.cost.reaching.stiffness(left) if task.cost.reaching else torch.ones_like(left)


class Critic(nn.Module):
    """Per cell, effort_weight * (left * w^2 + (1 / cells + left / 10) * softplus(r)).

    The first term is the effort of holding a force w for the steps left. w is mixed from the same
    fields as the actor's force, so the estimate has the right size, over orders of magnitude,
    before any training. r comes from the coarsest grid, and takes up whatever else is to pay.
    """

    def __init__(
        self, task: Task, widths: tuple[int, ...], scales: Scales, heads: int = 1, extra: int = 0
    ) -> None:
        """`heads` estimates share all but r. `extra` input channels follow the features."""
        super().__init__()
        self.task, self.scales, domain = task, scales, task.domain
        self.features = features = Features(task, scales)
        self.encoder = Encoder(features.inputs + extra, widths, domain.cells, domain.periodic)
        self.local = self.encoder.add_output(self.encoder.levels[0], features.outputs)
        self.rest = self.encoder.add_output(self.encoder.levels[-1], heads)

    def mirrored(self, mirror: np.ndarray) -> list[Swap]:
        """What a mirror does to the encoder's input and outputs."""
        inputs, outputs = self.features.mirrored(mirror)
        return [inputs, outputs, scalars(len(self.rest.bias))]

    def terms(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """effort_weight * w^2, (batch, cells), and the second term, (batch, coarsest, heads)."""
        domain, left = self.task.domain, reading.left
        local, rest = self.encoder(reading.inputs)
        w = reading.mix(local).flatten(2) / self.scales.force
        rest, weight = softplus(rest.T).unflatten(0, (len(left), -1)), self.task.effort_weight or 1
        size = weight * (1 / domain.size + 0.1 * left)
        return weight * (w * w).sum(0), size[:, None, None] * rest

    def forward(self, obs: Tensor) -> Tensor:
        """Each cell's part of the cost, (batch, cells)."""
        reading, grids = self.features(obs), self.encoder.grids
        holding, rest = self.terms(reading)
        spread = pick(rest, Reach(grids[-1], grids[0]))
        return spread.view_as(holding).addcmul(reading.left[:, None], holding)


class SlopeCritic(SteeringUNet):
    """Each twin's cost to come, less the mean of the two, cell by cell.

    That is the value's gradient midway between their states, times the way from there to its own.
    The gradient is written -2 effort_weight w / dt, where w is a force like the actor's. Under the
    best policy, w is the force that acted last.
    """

    def __init__(self, task: Task, widths: tuple[int, ...], scales: Scales) -> None:
        super().__init__(task, widths, scales, deep=True)
        self.factor = -2 * (task.effort_weight or 1) / (task.dt * scales.force**2)

    def forward(self, obs: Tensor) -> Tensor:
        """(batch, cells), for a batch that has twins in neighbouring rows."""
        middle = obs[::2].lerp(obs[1::2], 0.5)
        way = to_planes(self.task.read(obs[::2] - middle)[0])
        first = self.factor * (self.compute_outputs(middle)[0] * way).sum(0).flatten(1)
        return torch.stack([first, -first], 1).flatten(0, 1)


class ActionCritics(nn.Module):
    """The cost of an action: its own effort, plus a `Critic` of the state u + dt * force.

    A network that sees the action through that state learns its effect from the differences
    between cases too, not from the narrow exploration noise alone. Where the cost has terms of
    unknown form, which may depend on the force itself, it reads the force as well.
    """

    def __init__(
        self, task: Task, widths: tuple[int, ...], scales: Scales, count: int, heads: int
    ) -> None:
        super().__init__()
        self.task, self.scales = task, scales
        extra = 0 if task.cost.quadratic else task.domain.rank
        self.nets = nn.ModuleList(Critic(task, widths, scales, heads, extra) for _ in range(count))

    def forward(self, obs: Tensor, actions: Tensor, count: int | None = None) -> Tensor:
        """(batch, critics, heads), from the first `count` critics."""
        task, nets = self.task, cast(list[Critic], list(self.nets)[:count])
        drive = task.actuation.drive(actions)
        effort = task.total(task.cost.effort(drive)) / self.scales.force**2
        reading = nets[0].features(obs, push=task.dt * drive.force)
        if not task.cost.quadratic:
            force = to_planes(drive.force).flatten(1) / self.scales.force
            reading = reading._replace(inputs=torch.cat([reading.inputs, force]))
        # Holding w closes a gap of left * dt * w. The later steps pay (left * w)^2 times this.
        left = reading.left
        later = stiffness(task, left) - 1 if task.cost.reaching else 1 / left
        costs = [
            (effort + left * left * later * holding.sum(1))[:, None]
            + task.domain.size * rest.mean(1)
            for holding, rest in (net.terms(reading) for net in nets)
        ]
        return torch.stack(costs, 1)
