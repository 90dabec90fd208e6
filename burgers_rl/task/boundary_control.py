"""Boundary control alone: the actions add to the boundary values, and there is no force."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.errors import UserError
from burgers_rl.task.actuation import Actuation, Drive


@dataclass(frozen=True)
class BoundaryControl(Actuation):
    pushes = False
    unused = ("unforced_cells", "actuators", "actuator_width", "actuator_shape")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plant.domain.periodic:
            raise UserError("control = 'boundary' cannot be used with boundary = 'periodic'")
        self.plant.require("boundary_values", "control = 'boundary'")

    @cached_property
    def force_size(self) -> int:
        return 0

    def _drive_force(self, actions: Tensor) -> Drive:
        return Drive(
            actions.new_zeros(*actions.shape[:-1], *self.plant.domain.field_shape), actions
        )

    @cached_property
    def _holding_rule(self) -> Constant:
        """(2, size): weight and offset of the action at which the boundary rule has u_n = 0."""
        boundaries, sides = self.plant.boundaries, list(self.controlled_sides)
        coefficients = np.nan_to_num(boundaries.rules[2, sides], posinf=1)  # Dirichlet: u = value
        weights = coefficients.repeat(self.plant.domain.rank)
        return Constant(np.stack([weights, -boundaries.nominal.array[sides].ravel()]))

    def holding(self, goal: Tensor) -> Tensor:
        weight, offset = self._holding_rule.like(goal)
        actions = offset.addcmul(weight, self.average_edges(goal))
        return actions.clamp(-0.99 * self.max_force, 0.99 * self.max_force)

    def actions(self, force: Tensor) -> Tensor:
        raise UserError("this method chooses a force, and under control = 'boundary' there is none")
