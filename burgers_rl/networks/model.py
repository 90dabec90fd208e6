"""A learned stand-in for the solver."""

import torch
from torch import Tensor, nn

from burgers_rl.networks.layers import UNet, in_chunks
from burgers_rl.physics.stencils import neighbours, to_field, to_planes
from burgers_rl.task import Task
from burgers_rl.task.scales import Scales

REACH = 3  # cells that the flow may cross in one step


class StepModel(nn.Module):
    """next = u + dt * force + a mixture, chosen per cell, of the differences to nearby cells.

    The network reads the state alone, as it is at the scheme's `force_lead`. Given the force too,
    it errs for forces that it has not met, and a planner finds those errors.
    """

    def __init__(self, task: Task, widths: tuple[int, ...], scales: Scales) -> None:
        super().__init__()
        self.task, self.scales, domain = task, scales, task.domain
        self.has_inflow = not task.boundaries.is_default  # then even u = 0 changes
        outputs = (2 * REACH * domain.rank + self.has_inflow) * domain.rank
        self.net = UNet(domain.rank, outputs, widths, domain.cells, domain.periodic)

    def forward(self, u: Tensor, force: Tensor) -> Tensor:
        domain, lead = self.task.domain, self.task.solver.force_lead
        middle = u.add(force, alpha=lead * self.task.dt) if lead else u
        flow = in_chunks(self._flow, middle.reshape(-1, *domain.cells, domain.rank))
        return (u + flow).add(force, alpha=self.task.dt)

    def _flow(self, u: Tensor) -> Tensor:
        domain, fields = self.task.domain, []
        planes = to_planes(u.view(-1, *domain.field_shape))
        for dim in range(-domain.rank, 0):
            left = right = planes
            for _ in range(REACH):
                left, right = neighbours(left, dim, domain)[0], neighbours(right, dim, domain)[1]
                fields += [left, right]
        if self.has_inflow:
            fields.append(planes + self.scales.field)
        differences = torch.stack(fields, 1) - planes[:, None]
        weights = self.net(planes.flatten(1) / self.scales.field).view_as(differences)
        return to_field((weights * differences).sum(1))
