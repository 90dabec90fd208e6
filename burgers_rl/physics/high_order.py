"""Central differences D of eighth order and the classical Runge-Kutta method, on periodic grids.

A component's advection along its own axis is (D(u^2) + u D(u)) / 3, which conserves its mean and
its energy. Like the spectral scheme, it oscillates at a shock that is thinner than its cells.
In here a state is (components, batch, *cells).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.physics.accelerated import AcceleratedScheme, Array, Vjp, import_kernels
from burgers_rl.physics.scheme import Setting
from burgers_rl.physics.stencils import to_field, to_planes
from burgers_rl.physics.substeps import check_substep_count, repeat_substep, round_up_counts

FIRST = (4 / 5, -1 / 5, 4 / 105, -1 / 280)  # weights of u[i + k] - u[i - k] in dx * u_x
SECOND = (8 / 5, -1 / 5, 8 / 315, -1 / 560)  # of u[i + k] + u[i - k] - 2 u[i] in dx^2 * u_xx
FIRST_PEAK, SECOND_PEAK = 1.74, 6.51  # their spectral radii
STABLE = 2.6  # the radius of the half disc in which the Runge-Kutta method is stable


def _differentiate(u: Tensor, dim: int) -> Tensor:
    terms = [w * (u.roll(-k, dim) - u.roll(k, dim)) for k, w in enumerate(FIRST, 1)]
    return sum(terms[1:], terms[0])


def _compute_rate(u: Tensor, force: Tensor, physics: Setting) -> Tensor:
    rate = force
    for axis, dx in enumerate(physics.spacing):
        dim = axis + 2
        second = sum(
            w * (u.roll(-k, dim) + u.roll(k, dim) - 2 * u) for k, w in enumerate(SECOND, 1)
        )
        advection = [*(u[axis] * _differentiate(u, dim))]
        advection[axis] = (_differentiate(u[axis] ** 2, dim - 1) + advection[axis]) / 3
        rate = rate + physics.usual_viscosity / dx**2 * second - torch.stack(advection) / dx
    return rate


class HighOrder(AcceleratedScheme):
    boundaries = ("periodic",)
    force_is_impulse = False

    def stable_substeps(self, diffusion: float) -> int:
        return 1  # each case takes those that it needs, `diffusion_substeps` at least

    def integrate_in_torch(
        self, u: Tensor, force: Tensor, physics: Setting, values: Any, viscosity: Any
    ) -> Tensor:
        u, force, dt = to_planes(u), to_planes(force), physics.dt
        speed = (u.detach().abs() + (dt * force.detach()).abs()).flatten(2).amax(2).double()
        cfl: Any = sum(speed[axis] * (dt / dx) for axis, dx in enumerate(physics.spacing))
        diffusion = physics.usual_viscosity * dt * sum(dx**-2 for dx in physics.spacing)
        needed = ((FIRST_PEAK * cfl) ** 2 + (SECOND_PEAK * diffusion) ** 2).sqrt() / STABLE
        counts = round_up_counts(needed, physics.diffusion_substeps).view(-1, *[1] * len(u))

        def advance_substep(u: Tensor, h: Tensor) -> Tensor:
            k1 = _compute_rate(u, force, physics)
            k2 = _compute_rate(u + h / 2 * k1, force, physics)
            k3 = _compute_rate(u + h / 2 * k2, force, physics)
            return u + h / 6 * (k1 + 2 * k2 + 2 * k3 + _compute_rate(u + h * k3, force, physics))

        return to_field(repeat_substep(advance_substep, u, counts, dt))

    def run_kernel(
        self, u: Array, force: Array, physics: Setting, values: Any, viscosity: Any
    ) -> tuple[Array, Vjp]:
        kernels, domain, dt = import_kernels("high_order_kernels"), physics.domain, physics.dt
        shape, spacing, end = (
            (len(u), domain.size, domain.rank),
            np.array(physics.spacing),
            np.empty_like(u),
        )
        ratios = dt / spacing, physics.usual_viscosity * dt / spacing**2, physics.diffusion_substeps
        layout = kernels.build_layout(domain.cells)
        args = u.reshape(shape), dt * force.reshape(shape), *ratios, *layout
        check_substep_count(kernels.step_forward(end.reshape(shape), *args))

        def compute_vjp(grad: Array) -> tuple[Array, ...]:
            return grad, dt * kernels.step_backward(grad.reshape(shape), *args).reshape(u.shape)

        return end, compute_vjp
