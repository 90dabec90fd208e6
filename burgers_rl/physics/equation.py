"""The settings of the equation, and one step of it: pure, batched and differentiable."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.settings import TINY, Checked, within
from burgers_rl.physics.boundaries import SIDE_KEYS, Boundaries, BoundaryCondition
from burgers_rl.physics.central import Central
from burgers_rl.physics.conservative import Conservative
from burgers_rl.physics.domain import Domain
from burgers_rl.physics.high_order import HighOrder
from burgers_rl.physics.muscl import Muscl
from burgers_rl.physics.own import OwnScheme
from burgers_rl.physics.reference import Reference
from burgers_rl.physics.scheme import Scheme, Setting
from burgers_rl.physics.spectral import Spectral
from burgers_rl.physics.substeps import MAX_SUBSTEPS, check_substep_count

SCHEMES: dict[str, Scheme] = {
    "muscl": Muscl(),
    "conservative": Conservative(),
    "reference": Reference(),
    "central": Central(),
    "spectral": Spectral(),
    "high-order": HighOrder(),
}


@dataclass(frozen=True)
class Physics(Checked):
    """Everything that one step depends on. Settings that would blow up are refused."""

    domain: Domain = Domain()
    dt: float = within(0.03, TINY, 1e6)
    viscosity: float | tuple[float, ...] = within(0.003, 0, 1e6)  # or [low, high], drawn per case
    diffusion_substeps: int = within(0, 0, MAX_SUBSTEPS)  # 0 leaves the choice to the scheme
    scheme: str = "muscl"
    _: KW_ONLY
    left_boundary: BoundaryCondition | None = None  # None is zero Dirichlet
    right_boundary: BoundaryCondition | None = None
    bottom_boundary: BoundaryCondition | None = None
    top_boundary: BoundaryCondition | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        solver, domain = self.solver, self.domain
        if domain.rank not in solver.ranks:
            raise UserError(f"the {self.scheme} scheme is one-dimensional")
        if domain.boundary not in solver.boundaries:
            raise UserError(f"the {self.scheme} scheme needs boundary = '{solver.boundaries[0]}'")
        for index, key in enumerate(SIDE_KEYS):
            if side := getattr(self, key):
                self._check_side(key, side, axis=index // 2)
        if isinstance(span := self.viscosity, tuple):
            if len(span) != 2 or not 0 < span[0] < span[1]:
                raise UserError(f"viscosity needs one number, or 0 < low < high, not {list(span)}")
            self.require("viscosity", "a viscosity per case")
        number = float(np.max(self.viscosity)) * self.dt * sum(dx**-2 for dx in self.spacing)
        needed = solver.stable_substeps(number)
        if not self.diffusion_substeps:
            chosen = solver.chosen_substeps(needed, self.crossing)
            check_substep_count(chosen)
            object.__setattr__(self, "diffusion_substeps", chosen)
        if self.diffusion_substeps < needed:
            raise UserError(
                f"explicit diffusion is unstable: viscosity * dt / dx^2 is "
                f"{number / self.diffusion_substeps:.3g} per substep, above 0.5; "
                f"set diffusion_substeps to {needed} or more, or leave it out"
            )

    def _check_side(self, key: str, side: BoundaryCondition, axis: int) -> None:
        domain = self.domain
        if domain.periodic:
            raise UserError(f"boundary = 'periodic' excludes {key}")
        if axis >= domain.rank:
            raise UserError(f"{key} needs two dimensions, and cells is {list(domain.cells)}")
        if isinstance(side.value, tuple) and (len(side.value) != 2 or domain.rank != 2):
            raise UserError(
                f"{key}: value must be a number, or with two axes of cells one per component, "
                f"not {list(side.value)}"
            )
        if side.type not in self.solver.boundary_types:
            raise UserError(
                f"{key} of type '{side.type}' needs the muscl scheme, not {self.scheme}"
            )
        if side == BoundaryCondition():  # tasks that mean the same compare equal
            object.__setattr__(self, key, None)
        else:
            self.require("boundary_values", key)

    def require(self, extra: str, what: str) -> None:
        """Refuse `what` unless the scheme's step takes the keyword `extra`."""
        if extra not in self.solver.extras:
            able = " or ".join(name for name, scheme in SCHEMES.items() if extra in scheme.extras)
            raise UserError(f"{what} needs the {able} scheme, not {self.scheme}")

    @cached_property
    def solver(self) -> Scheme:
        if plugins.is_plugin(self.scheme):
            return OwnScheme(self.scheme)
        if self.scheme not in SCHEMES:
            raise unknown("scheme", self.scheme, [*SCHEMES, "module:function"])
        return SCHEMES[self.scheme]

    @property
    def crossing(self) -> float:
        """The cells that a flow of the usual speed, one length per 32 steps, crosses in a step."""
        return max(self.domain.cells) / 32

    @cached_property
    def usual_viscosity(self) -> float:
        """The viscosity; of a range, its geometric mean, which is all that controllers know."""
        span = self.viscosity
        return math.sqrt(math.prod(span)) if isinstance(span, tuple) else span

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        return self.solver.spacing(self.domain)

    @cached_property
    def boundaries(self) -> Boundaries:
        keys = SIDE_KEYS[: 2 * self.domain.rank]
        sides = tuple(getattr(self, key) or BoundaryCondition() for key in keys)
        return Boundaries(sides, self.spacing, self.domain.periodic)

    def axes(self) -> list[np.ndarray]:
        """Where the values sit along each axis, as fractions of the domain's length."""
        return self.solver.axes(self.domain)

    def points(self) -> np.ndarray:
        """The same as one array, (*cells, rank)."""
        return np.stack(np.meshgrid(*self.axes(), indexing="ij"), axis=-1)


def step(u: Tensor, force: Tensor, physics: Setting) -> Tensor:
    """Advance `u` by `physics.dt` under a `force` that is constant over the step.

    `u` (length / time) and `force` (length / time^2) are (batch, *field_shape). Neither is
    changed, and no case's result depends on the others in its batch. `physics` may be a `Task`,
    whose own grid is stepped, without noise, boundary actions or refinement.
    """
    return physics.solver.step(u, force, physics)
