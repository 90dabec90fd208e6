"""The split finite-volume scheme of stored runs and of the `-v1` ids.

A step is explicit diffusion, then MUSCL-Hancock advection axis by axis, then u += dt * force. A
Dirichlet value sits in the ghost cell. Its error therefore does not vanish as the grid is refined
at a fixed dt, and it is first order at a boundary. In here a state is (components, batch, *cells).
"""

from typing import Any

import torch
from torch import Tensor

from burgers_rl.physics.boundaries import add_ghost_cells, broadcast_side
from burgers_rl.physics.finite_volume import (
    compute_godunov_flux,
    compute_upwind_term,
    limit_slope,
    split_faces,
)
from burgers_rl.physics.scheme import Scheme, Setting
from burgers_rl.physics.stencils import to_field, to_planes
from burgers_rl.physics.substeps import get_distinct_counts, round_up_counts

CFL_LIMIT = 0.8  # near 1 the limited slopes make new extrema


def _advect_axis(u: Tensor, axis: int, ratio: Tensor, ghosts: list[Tensor] | None) -> Tensor:
    """`ratio` is the substep over dx."""
    dim, count = axis + 2, u.shape[axis + 2]
    padded = add_ghost_cells(u, dim, ghosts, 2)
    slope, centre = (
        limit_slope(*split_faces(padded.diff(dim=dim), dim)),
        padded.narrow(dim, 1, count + 2),
    )
    cfl = centre[axis] * ratio
    left = (centre + (1 - cfl.relu()) * slope).narrow(dim, 0, count + 1)
    right = (centre - (1 - (-cfl).relu()) * slope).narrow(dim, 1, count + 1)
    moved = [u[axis] - ratio * compute_godunov_flux(left[axis], right[axis]).diff(dim=dim - 1)]
    if len(u) == 2:
        other, cfl = 1 - axis, (u[axis] + moved[0]) / 2 * ratio
        moved.insert(other, u[other] - compute_upwind_term(cfl, left[other], right[other], dim - 1))
    return torch.stack(moved)


class Conservative(Scheme):
    extras = ("boundary_values", "viscosity")

    def step(
        self,
        u: Tensor,
        force: Tensor,
        physics: Setting,
        boundary_values: Tensor | None = None,
        viscosity: Tensor | None = None,
    ) -> Tensor:
        dt, spacing, ndim = physics.dt, physics.spacing, physics.domain.rank
        values = physics.boundaries.nominal.like(u) if boundary_values is None else boundary_values
        values, u, per_case = values.expand(len(u), -1, -1), to_planes(u), (-1, *[1] * ndim)
        sides = [broadcast_side(values, side) for side in range(2 * ndim)]
        ghosts = [None if physics.domain.periodic else sides[2 * k :][:2] for k in range(ndim)]
        nu: Any = physics.usual_viscosity if viscosity is None else viscosity.to(u).view(per_case)
        for _ in range(physics.diffusion_substeps):
            terms = (add_ghost_cells(u, k + 2, ghosts[k]).diff(2, k + 2) for k in range(ndim))
            rate = sum(term / dx**2 for term, dx in zip(terms, spacing, strict=True))
            u = u + nu * dt / physics.diffusion_substeps * rate
        speed = u.detach().abs().flatten(2).amax(2).maximum(values.detach().abs().amax(1).T)
        cfl = torch.stack([speed[k].double() * (dt / dx) for k, dx in enumerate(spacing)]).amax(0)
        counts = round_up_counts(cfl / CFL_LIMIT, 1).view(per_case)
        for sweep in range(ndim * get_distinct_counts(counts)[-1]):
            axis = (sweep + 1) // 2 % ndim  # x, y, y, x, ... cancels the error of splitting
            ratio = (dt / spacing[axis] / counts * (sweep // ndim < counts)).to(u.dtype)
            u = _advect_axis(u, axis, ratio, ghosts[axis])
        return to_field(u).add(force, alpha=dt)
