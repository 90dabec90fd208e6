"""The step of `central.py` and its adjoint, as loops that numba compiles.

A row is one case with a ghost cell at each end. `diffusion` is viscosity / dx^2, and `advection`
is 1 / (4 dx). In the adjoint, `d_x` is d loss / d x.
"""

from typing import Any

import numpy as np

from burgers_rl.physics.planes import Array, compiled, inlined

ONE = np.uint64(1)  # unsigned indices let the loops vectorise


@inlined
def _wrap_ghosts(row: Array, periodic: bool) -> None:
    if periodic:
        row[0], row[-1] = row[-2], row[1]


@compiled
def _integrate_case(
    rows: Array, force: Array, count: int, dt: float, diffusion: Any, advection: Any, periodic: bool
) -> None:
    """From rows[0], write each stage into the next row, wrapping around after the last."""
    nu, slope = force.dtype.type(diffusion), force.dtype.type(advection)
    for stage in range(2 * count):
        start, u = rows[(stage - stage % 2) % len(rows)], rows[stage % len(rows)]
        out, h = rows[(stage + 1) % len(rows)], force.dtype.type(dt / count / (2 - stage % 2))
        _wrap_ghosts(u, periodic)
        for i in range(ONE, np.uint64(len(u) - 1)):
            total, jump = u[i + ONE] + u[i - ONE], u[i + ONE] - u[i - ONE]
            rate = force[i - ONE] - slope * total * jump + nu * (total - (u[i] + u[i]))
            out[i] = start[i] + h * rate


@compiled
def step_forward(u: Array, force: Array, counts: Array, *coefficients: Any) -> Array:
    end, rows = np.empty_like(u), np.zeros((4, u.shape[1] + 2), u.dtype)
    for case in range(len(u)):
        rows[0, 1:-1] = u[case]
        _integrate_case(rows, force[case], counts[case], *coefficients)
        end[case] = rows[2 * counts[case] % 4, 1:-1]
    return end


@inlined
def _compute_rate_vjp(g: Array, u: Array, i: Any, nu: Any, slope: Any) -> Any:
    diffusion = nu * (g[i + ONE] + g[i - ONE] - (g[i] + g[i]))
    return diffusion + slope * (u[i] + u[i]) * (g[i + ONE] - g[i - ONE])


@compiled
def step_backward(
    d_u: Array, u: Array, force: Array, counts: Array, dt: float, diffusion: float,
    advection: float, periodic: bool,
) -> Array:  # fmt: skip
    """Turn d_end into d_u in place, and return d_force."""
    d_force, length = np.zeros_like(u), u.shape[1] + 2
    rows = np.zeros((2 * counts.max() + 1, length), u.dtype)
    d_state, d_mid = np.zeros(length, u.dtype), np.zeros(length, u.dtype)
    nu, slope, cells = u.dtype.type(diffusion), u.dtype.type(advection), np.uint64(length - 1)
    for case in range(len(u)):
        h, half = u.dtype.type(dt / counts[case]), u.dtype.type(dt / counts[case] / 2)
        rows[0, 1:-1], d_state[1:-1], d_f = u[case], d_u[case], d_force[case]
        _integrate_case(rows, force[case], counts[case], dt, diffusion, advection, periodic)
        for k in range(counts[case] - 1, -1, -1):
            state, mid = rows[2 * k], rows[2 * k + 1]
            _wrap_ghosts(d_state, periodic)
            for i in range(ONE, cells):
                d_mid[i] = h * _compute_rate_vjp(d_state, mid, i, nu, slope)
            _wrap_ghosts(d_mid, periodic)
            for i in range(ONE, cells):
                d_f[i - ONE] += h * d_state[i] + half * d_mid[i]
            for i in range(ONE, cells):
                d_state[i] += d_mid[i] + half * _compute_rate_vjp(d_mid, state, i, nu, slope)
        d_u[case] = d_state[1:-1]
    return d_force
