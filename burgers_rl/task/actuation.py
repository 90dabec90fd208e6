"""Actuation: what an action does to the plant. Here it is the force in every cell.

Actions that add to boundary values follow the force's: side by side, one per component.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.settings import Checked, within
from burgers_rl.task.plant import Plant


class Drive(NamedTuple):
    """What acts in a step. Leading axes are those of the actions."""

    force: Tensor  # (..., *field_shape)
    actions: Tensor  # (..., action_size), without what the bound cuts off where that is known
    boundary_actions: Tensor | None = None  # the last entries of `actions`
    boundary_values: Tensor | None = None  # (..., sides, components); None means the nominal ones

    @property
    def acted(self) -> Tensor:
        """The force, or under `control = "boundary"` the actions."""
        boundary = self.boundary_actions
        has_force = boundary is None or boundary.shape[-1] < self.actions.shape[-1]
        return self.force if has_force else self.actions


@dataclass(frozen=True)
class Actuation(Checked):
    """The keys of all kinds of actuation. A kind is a subclass, which `task.py` picks."""

    plant: Plant
    # Infinite without `clip_force`. Tasks compare `Task.max_force`, which is always finite.
    max_force: float = field(default=64.0, compare=False, metadata={"limits": (1e-30, 1e30)})
    clip_force: bool = field(default=False, compare=False)
    unforced_cells: tuple[range, ...] = ()
    actuators: int = within(0, 0, 1024)  # per axis; 0 drives every cell on its own
    actuator_width: float = within(0.5, 0.05, 2)  # sigma or half width, in actuator spacings
    actuator_shape: Literal["gaussian", "boxcar"] = "gaussian"
    control: Literal["force", "boundary"] = "force"

    pushes: ClassVar[bool] = True  # whether the actions make a force at all
    unused: ClassVar[tuple[str, ...]] = ("actuator_width", "actuator_shape")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.clip_force:
            object.__setattr__(self, "max_force", math.inf)
        _ = self.forced

    @cached_property
    def forced(self) -> Constant:
        """(*field_shape,), 1 where a force can act."""
        return self.plant.mask(self.unforced_cells, "unforced_cells")

    @cached_property
    def controlled_sides(self) -> tuple[int, ...]:
        """Those that are marked; under `control = "boundary"` all, if none is."""
        sides = self.plant.boundaries.sides
        marked = tuple(index for index, side in enumerate(sides) if side.controlled)
        return marked if marked or self.pushes else tuple(range(len(sides)))

    @cached_property
    def per_cell(self) -> bool:
        """Whether every action k is the force in cell k."""
        return not self.actuators and not self.controlled_sides

    @cached_property
    def force_size(self) -> int:
        """The number of actions that make the force."""
        return self.plant.domain.size * self.plant.domain.rank

    @cached_property
    def size(self) -> int:
        return self.force_size + len(self.controlled_sides) * self.plant.domain.rank

    @cached_property
    def boundary_units(self) -> Constant:
        """Each boundary action's unit over that of a speed: 1, or 1 / length for a gradient."""
        domain, sides = self.plant.domain, self.plant.boundaries.sides
        is_value = [sides[index].type == "dirichlet" for index in self.controlled_sides]
        return Constant(np.where(is_value, 1, 1 / domain.length).repeat(domain.rank))

    @cached_property
    def _boundary_matrix(self) -> Constant:
        """(boundary actions, sides * components): 1 where an action adds to a value."""
        rank = self.plant.domain.rank
        return Constant(np.kron(np.eye(2 * rank)[list(self.controlled_sides)], np.eye(rank)))

    def drive(self, actions: Tensor) -> Drive:
        """What flat actions, (..., size), do."""
        if not self.controlled_sides:
            return self._drive_force(actions)
        force, applied, *_ = self._drive_force(actions[..., : self.force_size])
        boundary = actions[..., self.force_size :].clamp(-self.max_force, self.max_force)
        nominal = self.plant.boundaries.nominal.like(actions)
        added = (boundary @ self._boundary_matrix.like(actions)).unflatten(-1, nominal.shape)
        return Drive(force, torch.cat([applied, boundary], -1), boundary, nominal + added)

    def _drive_force(self, actions: Tensor) -> Drive:
        """What the first `force_size` actions do."""
        force = self._limited(actions)
        return Drive(force, force if self.plant.domain.rank == 1 else force.flatten(-3))

    def average_edges(self, field: Tensor) -> Tensor:
        """A batch of fields' means along the controlled sides, laid out as the boundary actions."""
        edges = [field.select(1 + side // 2, -(side % 2)) for side in self.controlled_sides]
        return (
            torch.stack(edges, 1) if field.ndim == 2 else torch.cat([x.mean(1) for x in edges], 1)
        )

    def _pad_boundary(self, actions: Tensor) -> Tensor:
        """The force's actions, followed by zero for each boundary action."""
        missing = self.size - self.force_size
        return torch.constant_pad_nd(actions, (0, missing)) if missing else actions

    def _limited(self, values: Tensor) -> Tensor:
        """A flat force as a field, within the bound and the mask."""
        force = values.clamp(-self.max_force, self.max_force)
        if self.plant.domain.rank > 1:
            force = force.unflatten(-1, self.plant.domain.field_shape)
        return force * self.forced.like(force) if self.unforced_cells else force

    def actions(self, force: Tensor) -> Tensor:
        """The flat actions whose force is closest to a batch of forces, the bound aside."""
        masked = force * self.forced.like(force) if self.unforced_cells else force
        return self._pad_boundary(masked.flatten(1))

    def replay(self, force: Tensor) -> Tensor:
        """The flat actions that made a force which has acted, so went through the bound."""
        return self.actions(force)

    def holding(self, goal: Tensor) -> Tensor:
        """The flat actions about which to linearise a plant that rests near `goal`."""
        return goal.new_zeros(goal.shape[0], self.size)
