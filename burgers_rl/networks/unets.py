"""The built-in policy networks. Their weights load on any grid of the same rank."""

import numpy as np
import torch
from torch import Tensor

from burgers_rl.networks.features import Features
from burgers_rl.networks.layers import UNet
from burgers_rl.networks.symmetry import Swap
from burgers_rl.physics.stencils import to_field
from burgers_rl.task import Task
from burgers_rl.task.scales import Scales


def _count_boundary_channels(task: Task) -> int:
    return task.domain.rank if task.actuation.controlled_sides else 0


def _make_actions(task: Task, force: Tensor, channels: Tensor, scales: Scales) -> Tensor:
    """From a force field, and the boundary channels, (rank, batch * cells), read at the edges."""
    actions, actuation = task.actions(force), task.actuation
    if not actuation.controlled_sides:
        return actions
    units = scales.field * actuation.boundary_units.like(force)
    boundary = units * actuation.average_edges(channels.T.reshape(force.shape))
    return torch.cat([actions[:, : actuation.force_size], boundary], 1)


class SteeringUNet(UNet):
    """A U-Net whose outputs mix the fields of `Features` into a force."""

    def __init__(
        self, task: Task, widths: tuple[int, ...], scales: Scales, deep: bool = False
    ) -> None:
        features, domain = Features(task, scales), task.domain
        outputs = features.outputs + _count_boundary_channels(task)
        super().__init__(features.inputs, outputs, widths, domain.cells, domain.periodic, deep)
        self.task, self.features = task, features

    def mirrored(self, mirror: np.ndarray) -> list[Swap]:
        """What a mirror does to the encoder's input and output."""
        return [*self.features.mirrored(mirror)]

    def compute_outputs(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The force as planes, (rank, batch, *cells), and the boundary channels if any."""
        reading = self.features(obs)
        weights = channels = super().forward(reading.inputs)
        if len(weights) > self.features.outputs:
            weights, channels = weights.split(self.features.outputs)
        return reading.mix(weights), channels

    def forward(self, obs: Tensor) -> Tensor:
        force, channels = self.compute_outputs(obs)
        return _make_actions(self.task, to_field(force), channels, self.features.scales)


class PlainUNet(UNet):
    """The original's network: a U-Net from the observation to the force, with no skip."""

    def __init__(self, task: Task, widths: tuple[int, ...], scales: Scales) -> None:
        domain = task.domain
        outputs = domain.rank + _count_boundary_channels(task)
        super().__init__(2 * domain.rank + 1, outputs, widths, domain.cells, domain.periodic)
        self.task, self.scales = task, scales

    def forward(self, obs: Tensor) -> Tensor:
        planes = super().forward(plain_inputs(obs, self.scales))
        task, rank = self.task, self.task.domain.rank
        force = self.scales.force * planes[:rank].T.reshape(-1, *task.field_shape)
        return _make_actions(task, force, planes[rank:], self.scales)


def plain_inputs(obs: Tensor, scales: Scales) -> Tensor:
    """(channels, batch * cells), without units. The last channel is the clock."""
    channels = obs.shape[-1]
    per_unit = obs.new_tensor([1 / scales.field] * (channels - 1) + [1])
    return (obs.reshape(-1, channels) * per_unit).T
