"""What a numerical scheme is. To add one, subclass `Scheme` and list it in `equation.SCHEMES`."""

import math
from typing import Protocol

import numpy as np
from torch import Tensor

from burgers_rl.physics.boundaries import Boundaries
from burgers_rl.physics.domain import Domain


class Setting(Protocol):
    """What a scheme reads. `Physics` and `Task` both have it."""

    @property
    def domain(self) -> Domain: ...
    @property
    def dt(self) -> float: ...
    @property
    def usual_viscosity(self) -> float: ...
    @property
    def diffusion_substeps(self) -> int: ...
    @property
    def spacing(self) -> tuple[float, ...]: ...
    @property
    def boundaries(self) -> Boundaries: ...
    @property
    def solver(self) -> "Scheme": ...


class Scheme:
    """A step, the grid that it works on, and the substeps that keep it stable."""

    ranks: tuple[int, ...] = (1, 2)
    boundaries: tuple[str, ...] = ("zero", "periodic")
    force_is_impulse = True  # whether step(u, f) is exactly step(u, 0) + dt * f
    # The fraction of dt * force that networks add to u where they model the flow: 1 / 2 is second
    # order for a force that is held. Stored networks of the other schemes were trained with 0.
    force_lead = 0.0
    boundary_types: tuple[str, ...] = ("dirichlet",)
    # Keywords of `step`: "boundary_values", (batch, sides, components), and "viscosity", (batch,).
    # Without the first, a scheme has only zero Dirichlet sides.
    extras: tuple[str, ...] = ()

    @property
    def is_force_local(self) -> bool:
        """Whether methods may assume that a force mostly changes its own cell within a step."""
        return self.force_is_impulse or self.force_lead > 0

    def step(self, u: Tensor, force: Tensor, physics: Setting) -> Tensor:
        raise NotImplementedError

    def require_gradients(self, physics: Setting) -> None:
        """Refuse if `step` has none. The built-in schemes have."""

    def axes(self, domain: Domain) -> list[np.ndarray]:
        """Where the values sit along each axis, as fractions of the length: at cell centres."""
        return [(np.arange(n) + 0.5) / n for n in domain.cells]

    def spacing(self, domain: Domain) -> tuple[float, ...]:
        return tuple(domain.length / n for n in domain.cells)

    def refined(self, domain: Domain, factor: int) -> tuple[int, ...]:
        """The cells of the grid whose spacing is `factor` times smaller."""
        return tuple(factor * n for n in domain.cells)

    def stable_substeps(self, diffusion: float) -> int:
        """The fewest that are stable, given viscosity * dt / dx^2 summed over the axes."""
        return max(1, math.ceil(diffusion / 0.5 - 1e-9))

    def chosen_substeps(self, stable: int, crossing: float) -> int:
        """For a user who gives none. A flow that crosses the domain once in an episode crosses
        `crossing` cells in a step."""
        return stable
