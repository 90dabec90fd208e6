"""The default scheme: unsplit MUSCL-Hancock finite volumes, second order in space and time.

With s the limited half slope along an axis, and sums over the axes, a substep of length h is

    midpoint = u + h / 2 * (f + sum(viscosity * u_xx - 2 * speed * s / dx))
    next     = u + h * (f + sum(viscosity * midpoint_xx - advection / dx))

Advection uses the face states midpoint +- s. Along a component's own axis it is the difference
of Godunov fluxes. Across it there is no conservative form, so that term is upwinded. See Toro,
"Riemann Solvers and Numerical Methods for Fluid Dynamics", chapter 14.

In here a state is (components, batch, *cells).
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.physics.accelerated import AcceleratedScheme, Array, Vjp, import_kernels
from burgers_rl.physics.boundaries import add_ghost_cells
from burgers_rl.physics.finite_volume import (
    compute_godunov_flux,
    compute_upwind_term,
    limit_slope,
    split_faces,
)
from burgers_rl.physics.scheme import Setting
from burgers_rl.physics.stencils import to_field, to_planes
from burgers_rl.physics.substeps import check_substep_count, repeat_substep, round_up_counts

CFL_LIMIT = 0.9  # on h * sum(speed / dx + 2 * viscosity / dx^2); the scheme is stable up to 1


def advance_substep(
    u: Tensor, h: Tensor, force: Tensor, physics: Setting, values: Tensor | None, viscosity: Any
) -> Tensor:
    """One substep. `h` and `viscosity` broadcast against u; `values` are the boundary values."""
    boundaries, slopes, rate = physics.boundaries, [], force
    for axis, dx in enumerate(physics.spacing):
        padded = add_ghost_cells(u, axis + 2, boundaries.compute_ghosts(u, axis, values))
        backward, forward = split_faces(padded.diff(dim=axis + 2), axis + 2)
        slopes.append(limit_slope(backward, forward))
        rate = rate + viscosity * (forward - backward) / dx**2 - 2 * u[axis] * slopes[axis] / dx
    midpoint, rate = u + h / 2 * rate, force
    for axis, dx in enumerate(physics.spacing):
        dim, ghosts = axis + 2, boundaries.compute_ghosts(midpoint, axis, values)
        diffusion = add_ghost_cells(midpoint, dim, ghosts).diff(2, dim)
        upper, lower = midpoint + slopes[axis], midpoint - slopes[axis]
        if ghosts is None:
            outside = upper.narrow(dim, -1, 1), lower.narrow(dim, 0, 1)
        else:  # beyond a boundary face the state is that face's own value
            first, last = midpoint.narrow(dim, 0, 1), midpoint.narrow(dim, -1, 1)
            outside = (ghosts[0] + first) / 2, (ghosts[1] + last) / 2
        left, right = torch.cat([outside[0], upper], dim), torch.cat([lower, outside[1]], dim)
        advection = [
            compute_godunov_flux(left[k], right[k]).diff(dim=dim - 1)
            if k == axis
            else compute_upwind_term(midpoint[axis], left[k], right[k], dim - 1)
            for k in range(len(u))
        ]
        rate = rate + viscosity * diffusion / dx**2 - torch.stack(advection) / dx
    return u + h * rate


def count_substeps(
    u: Tensor, force: Tensor, physics: Setting, values: Tensor | None, viscosity: Tensor | None
) -> Tensor:
    """(batch,), from a bound on each component's speed over the control interval."""
    dt, spacing = physics.dt, physics.spacing
    speed = inner = (u.detach().abs() + dt * force.detach().abs()).flatten(2).amax(2).double()
    nu: Any = physics.usual_viscosity if viscosity is None else viscosity.detach().double()
    for k, side in enumerate(physics.boundaries.sides if values is not None else ()):
        bound = value = values.detach()[:, k].T.abs().double()  # type: ignore[union-attr]
        if side.type != "dirichlet":
            # A gradient q adds up to 2 q sqrt(viscosity dt / pi) by diffusion, and at an inflow
            # the speed grows as exp(q t). A Robin side never exceeds value / coefficient.
            length = spacing[k // 2] / 2 + 2 * (nu * dt / math.pi) ** 0.5
            bound = (inner + value * length) * (dt * value.amax(0)).clamp(max=50).exp()
            bound = bound.minimum(value / side.coefficient) if side.coefficient else bound
        speed = speed.maximum(bound)
    rate: Any = sum(speed[axis] / dx + 2 * nu / dx**2 for axis, dx in enumerate(spacing))
    return round_up_counts(rate * (dt / CFL_LIMIT), physics.diffusion_substeps)


class Muscl(AcceleratedScheme):
    force_is_impulse, force_lead = False, 0.5
    boundary_types = ("dirichlet", "neumann", "robin")
    extras = ("boundary_values", "viscosity")

    def stable_substeps(self, diffusion: float) -> int:
        check_substep_count(2 * diffusion / CFL_LIMIT)
        return 1  # each case takes those that it needs, `diffusion_substeps` at least

    def integrate_in_torch(
        self, u: Tensor, force: Tensor, physics: Setting, values: Any, viscosity: Any
    ) -> Tensor:
        u, force, per_case = to_planes(u), to_planes(force), (-1, *[1] * physics.domain.rank)
        counts = count_substeps(u, force, physics, values, viscosity).view(per_case)
        nu = physics.usual_viscosity if viscosity is None else viscosity.to(u).view(per_case)
        substep = partial(
            advance_substep, force=force, physics=physics, values=values, viscosity=nu
        )
        return to_field(repeat_substep(substep, u, counts, physics.dt))

    def run_kernel(
        self, u: Array, force: Array, physics: Setting, values: Any, viscosity: Any
    ) -> tuple[Array, Vjp]:
        kernels, domain, boundaries = (
            import_kernels("muscl_kernels"),
            physics.domain,
            physics.boundaries,
        )
        nu, flat = np.empty(len(u)), (len(u), domain.size * domain.rank)
        nu[:] = physics.usual_viscosity if viscosity is None else viscosity
        if values is None:
            values = np.zeros((len(u), *boundaries.nominal.array.shape), u.dtype)
        args = (
            u.reshape(flat), force.reshape(flat), values, nu, physics.dt, physics.spacing,
            boundaries.rules, physics.diffusion_substeps, domain.periodic,
            *kernels.build_layout(domain.cells, domain.periodic),
        )  # fmt: skip
        end, largest_count = kernels.step_forward(*args)
        check_substep_count(largest_count)

        def compute_vjp(grad: Array) -> tuple[Array, ...]:
            d_force, d_values = kernels.step_backward(grad.reshape(flat), *args)
            return grad, d_force.reshape(u.shape), d_values

        return end.reshape(u.shape), compute_vjp
