"""DiffPhyCon's scheme in 1D: central differences of u^2 / 2 and of diffusion, midpoint rule."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.errors import NonFiniteError
from burgers_rl.physics.accelerated import AcceleratedScheme, Array, Vjp, import_kernels
from burgers_rl.physics.domain import Domain
from burgers_rl.physics.overflow import is_overflow_allowed
from burgers_rl.physics.scheme import Setting
from burgers_rl.physics.stencils import neighbours
from burgers_rl.physics.substeps import get_distinct_counts, repeat_substep, round_up_counts

MAX_OVERSHOOT = 1.4  # of the maximum principle's bound; bounded ripples at a shock reach 1.3


def _bound_speed(u: Tensor, force: Tensor, dt: float) -> Tensor:
    """(batch,): the equation keeps |u| below max |u| + dt * max |f|."""
    return u.detach().abs().amax(1).add(force.detach().abs().amax(1), alpha=dt)


def _count_substeps(u: Tensor, force: Tensor, physics: Setting) -> Tensor:
    """`diffusion_substeps`, or more where the CFL number would exceed 1."""
    cfl = _bound_speed(u, force, physics.dt).double() * (physics.dt / physics.spacing[0])
    return round_up_counts(cfl, physics.diffusion_substeps)


class Central(AcceleratedScheme):
    """Values sit on the interior nodes, with zero on the boundary nodes."""

    ranks = (1,)
    force_is_impulse = False

    def axes(self, domain: Domain) -> list[np.ndarray]:
        if domain.periodic:
            return super().axes(domain)
        return [np.arange(1, n + 1) / (n + 1) for n in domain.cells]

    def spacing(self, domain: Domain) -> tuple[float, ...]:
        return tuple(domain.length / (n + (not domain.periodic)) for n in domain.cells)

    def refined(self, domain: Domain, factor: int) -> tuple[int, ...]:
        return tuple(factor * n + (factor - 1) * (not domain.periodic) for n in domain.cells)

    def chosen_substeps(self, stable: int, crossing: float) -> int:
        return max(stable, math.ceil(8 * crossing - 1e-9))  # Courant number 0.5 for 4 crossings

    def step(
        self, u: Tensor, force: Tensor, physics: Setting, *extras: Any, **named: Any
    ) -> Tensor:
        end = super().step(u, force, physics)
        bound = _bound_speed(u, force.expand_as(u), physics.dt)
        has_grown = ~(end.detach().abs().amax(1) <= MAX_OVERSHOOT * bound) & bound.isfinite()
        if is_overflow_allowed():
            return end.masked_fill(has_grown[:, None], torch.nan)
        if get_distinct_counts(has_grown.long())[-1]:  # unlike any(), this works under vmap
            raise NonFiniteError(
                f"scheme = 'central' is under-resolved on {physics.domain.size} cells at viscosity "
                f"{physics.usual_viscosity:g}: max |u| grew past what the equation allows. Raise "
                "cells or viscosity, or use scheme = 'muscl'"
            )
        return end

    def integrate_in_torch(
        self, u: Tensor, force: Tensor, physics: Setting, values: Any, viscosity: Any
    ) -> Tensor:
        (dx,) = physics.spacing

        def compute_rate(u: Tensor) -> Tensor:
            left, right = neighbours(u, 1, physics.domain)
            diffusion = physics.usual_viscosity * (left + right - 2 * u) / dx**2
            return force + diffusion - (right + left) * (right - left) / (4 * dx)

        def advance_substep(u: Tensor, h: Tensor) -> Tensor:
            return u + h * compute_rate(u + h / 2 * compute_rate(u))

        counts = _count_substeps(u, force, physics)[:, None]
        return repeat_substep(advance_substep, u, counts, physics.dt)

    def run_kernel(
        self, u: Array, force: Array, physics: Setting, values: Any, viscosity: Any
    ) -> tuple[Array, Vjp]:
        kernels, (dx,) = import_kernels("central_kernels"), physics.spacing
        counts = _count_substeps(torch.from_numpy(u), torch.from_numpy(force), physics)
        get_distinct_counts(counts)  # checks the limit
        coefficients = physics.dt, physics.usual_viscosity / dx**2, 1 / (4 * dx)
        args = u, force, counts.long().numpy(), *coefficients, physics.domain.periodic
        return kernels.step_forward(*args), lambda grad: (grad, kernels.step_backward(grad, *args))
