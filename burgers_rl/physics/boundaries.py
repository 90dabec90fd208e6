"""Boundary conditions, and the ghost cells that impose them.

With n the outward normal, a side has u = value (Dirichlet), du/dn = value (Neumann) or
du/dn + coefficient * u = value (Robin). Taking u at the face as (ghost + edge) / 2 and du/dn as
(ghost - edge) / dx makes each of them an affine rule, ghost = factor * edge + gain * value.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import Checked, within

# Side 2 * axis is the lower end of that axis, and side 2 * axis + 1 its upper end.
SIDE_KEYS = ("left_boundary", "right_boundary", "bottom_boundary", "top_boundary")


@dataclass(frozen=True)
class BoundaryCondition(Checked):
    """One side's condition. `value` is a speed for Dirichlet, and otherwise a speed / length."""

    type: Literal["dirichlet", "neumann", "robin"] = "dirichlet"
    value: float | tuple[float, ...] = within(0.0, -1e12, 1e12)  # in 2D also one per component
    coefficient: float | None = within(None, 0, 1e12)  # 1 / length
    controlled: bool = False  # an action is added to `value`
    noise: float = within(0.0, 0, 1e12)  # standard deviation, drawn once per control interval
    distribution: Literal["normal", "uniform"] = "normal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.type == "robin") != (self.coefficient is not None):
            raise UserError("type = 'robin' needs a coefficient, and no other type takes one")
        if self.distribution != "normal" and not self.noise:
            raise UserError("distribution has no effect without noise")

    def get_ghost_rule(self, dx: float) -> tuple[float, float, float]:
        """(factor, gain, coefficient) for the spacing `dx`. Dirichlet is Robin's infinite limit."""
        if self.type == "dirichlet":
            return -1.0, 2.0, np.inf
        half = (self.coefficient or 0) * dx / 2
        return (1 - half) / (1 + half), dx / (1 + half), self.coefficient or 0.0


class Boundaries:
    """The conditions on all sides of a grid. A periodic grid has the rule ghost = opposite edge.

    Boundary values are (..., sides, components), with two sides and one component per axis.
    """

    def __init__(
        self, sides: tuple[BoundaryCondition, ...], spacing: tuple[float, ...], periodic: bool
    ) -> None:
        self.sides, self.periodic = sides, periodic
        rules = [side.get_ghost_rule(spacing[k // 2]) for k, side in enumerate(sides)]
        self.rules = np.array([(1, 0, np.inf)] * len(sides) if periodic else rules).T.copy()
        self.nominal = Constant(np.stack([np.resize(side.value, len(spacing)) for side in sides]))
        self.is_homogeneous = not self.nominal.array.any()
        self.is_default = all(side == BoundaryCondition() for side in sides)
        self.is_noisy = any(side.noise for side in sides)

    def get_values(self, u: Tensor) -> Tensor | None:
        """The values without control or noise for the batch `u`; None if all are zero."""
        return None if self.is_homogeneous else self.nominal.like(u).expand(len(u), -1, -1)

    def compute_ghosts(self, u: Tensor, axis: int, values: Tensor | None) -> list[Tensor] | None:
        """The two ghost layers along `axis` of u, (components, batch, *cells); None if periodic."""
        if self.periodic:
            return None
        ghosts = []
        for side, index in ((2 * axis, 0), (2 * axis + 1, -1)):
            factor, gain, _ = self.rules[:, side].tolist()
            ghost = factor * u.narrow(axis + 2, index, 1)
            ghosts.append(ghost if values is None else ghost + gain * broadcast_side(values, side))
        return ghosts

    def sample_noise(self, rng: np.random.Generator, step_count: int) -> np.ndarray:
        """One episode's additions to the values, (step_count, sides, components)."""
        shape = step_count, self.nominal.array.shape[1]
        draws = [
            rng.normal(0, side.noise, shape)
            if side.distribution == "normal"
            else rng.uniform(-1, 1, shape) * (side.noise * 3**0.5)
            for side in self.sides
        ]
        return np.stack(draws, 1)


def broadcast_side(values: Tensor, side: int) -> Tensor:
    """One side's values as (components, batch, 1, ...), to broadcast over the cells."""
    return values[:, side].T[(..., *[None] * values.shape[-1])]


def add_ghost_cells(u: Tensor, dim: int, ghosts: list[Tensor] | None, width: int = 1) -> Tensor:
    """Extend `dim` at both ends by `width` copies of the `ghosts`; None wraps around."""
    count = u.shape[dim]
    if ghosts is None:
        return u.index_select(dim, torch.arange(-width, count + width, device=u.device) % count)
    lower, upper = (ghost.expand_as(u.narrow(dim, 0, 1)) for ghost in ghosts)
    return torch.cat([*[lower] * width, u, *[upper] * width], dim)
