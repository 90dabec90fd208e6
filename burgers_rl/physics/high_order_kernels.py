"""The step of `high_order.py` and its adjoint, as loops that numba compiles.

They take one case at a time. Each component is a flat *plane*: the grid with ghost cells on every
side. Along an axis the neighbours of i are i - s and i + s, so one loop serves both axes. Indices
are unsigned, which lets the loops vectorise. In the adjoint, `d_x` is d loss / d x.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from burgers_rl.base.compilation import make_kernel_decorator
from burgers_rl.physics.high_order import FIRST, FIRST_PEAK, SECOND, SECOND_PEAK, STABLE
from burgers_rl.physics.planes import ZERO, Array, inlined
from burgers_rl.physics.substeps import MAX_SUBSTEPS

compiled = make_kernel_decorator(fastmath={"contract"})  # fused multiply-adds

GHOSTS = len(FIRST)
AHEAD = (0.5, 0.5, 1.0, 0.0)  # of a stage's change, in the next stage's state
SHARES = (1 / 6, 1 / 3, 1 / 3, 1 / 6)  # of a stage's change, in the substep's


class Layout(NamedTuple):
    """Indices into a plane."""

    size: np.uint64
    strides: Array  # per axis
    cells: Array
    ghosts: Array
    sources: Array  # the cell across the domain that each ghost copies


@lru_cache(maxsize=32)
def build_layout(cells: tuple[int, ...]) -> Layout:
    padded = [n + 2 * GHOSTS for n in cells]
    index = np.arange(math.prod(padded), dtype=np.uint32).reshape(padded)
    inner = index[(slice(GHOSTS, -GHOSTS),) * len(cells)]
    copied = np.pad(inner, GHOSTS, mode="wrap")
    strides = np.array(index.strides, np.uint64) // index.itemsize
    ghosts = copied != index
    return Layout(np.uint64(index.size), strides, inner.flatten(), index[ghosts], copied[ghosts])


@inlined
def fill_ghosts(u: Array, grid: Layout) -> None:
    for k in range(len(grid.ghosts)):
        u[grid.ghosts[k]] = u[grid.sources[k]]


@inlined
def _weights(u: Array, weights: Any, factor: float) -> Any:
    """In the precision of `u`, or the arithmetic would widen."""
    a, b, c, d = weights
    cast = u.dtype.type
    return cast(factor * a), cast(factor * b), cast(factor * c), cast(factor * d)


@inlined
def _span(grid: Layout) -> Any:
    """The positions that have all their neighbours."""
    margin = np.uint64(GHOSTS) * grid.strides[0]
    return range(margin, grid.size - margin)


@compiled
def _change(
    at: Array, push: Array, reach: Array, spread: Array, count: int, change: Array, grid: Layout
) -> None:
    """What a substep would add at the rate of the state `at`."""
    for part in range(len(at)):
        fill_ghosts(at[part], grid)
    for part in range(len(at)):
        u, out, force = at[part], change[part], push[part]
        s, first = grid.strides[part], _weights(u, FIRST, reach[part] / count / 3)
        second = _weights(u, SECOND, spread[part] / count)
        for i in _span(grid):
            total, offset = force[i], s
            for k in range(GHOSTS):
                both, gap = u[i + offset] + u[i - offset], u[i + offset] - u[i - offset]
                total += second[k] * (both - (u[i] + u[i])) - first[k] * gap * (both + u[i])
                offset += s
            out[i] = total
        if len(at) == 2:
            axis = 1 - part
            s, first = grid.strides[axis], _weights(u, FIRST, reach[axis] / count)
            second, speed = _weights(u, SECOND, spread[axis] / count), at[axis]
            for i in _span(grid):
                total, slope, offset = out[i], ZERO, s
                for k in range(GHOSTS):
                    total += second[k] * (u[i + offset] + u[i - offset] - (u[i] + u[i]))
                    slope += first[k] * (u[i + offset] - u[i - offset])
                    offset += s
                out[i] = total - speed[i] * slope


@compiled
def _pull_change(
    at: Array, d_change: Array, reach: Array, spread: Array, count: int, d_at: Array, grid: Layout
) -> None:
    """The adjoint of `_change`. With periodic ghosts, the transpose of D is -D."""
    for part in range(len(at)):
        u, g, out = at[part], d_change[part], d_at[part]
        fill_ghosts(g, grid)
        s, first = grid.strides[part], _weights(u, FIRST, reach[part] / count / 3)
        second = _weights(u, SECOND, spread[part] / count)
        for i in _span(grid):
            total, offset = ZERO, s
            for k in range(GHOSTS):
                up, down, twice = i + offset, i - offset, u[i] + u[i]
                carried = g[up] * (u[up] + twice) - g[down] * (u[down] + twice)
                total += first[k] * (carried - g[i] * (u[up] - u[down]))
                total += second[k] * (g[up] + g[down] - (g[i] + g[i]))
                offset += s
            out[i] = total
    for part in range(2 * (len(at) - 1)):
        axis = 1 - part
        u, g, out, speed, d_speed = at[part], d_change[part], d_at[part], at[axis], d_at[axis]
        s, first = grid.strides[axis], _weights(u, FIRST, reach[axis] / count)
        second = _weights(u, SECOND, spread[axis] / count)
        for i in _span(grid):
            total, offset = out[i], s
            for k in range(GHOSTS):
                up, down = i + offset, i - offset
                total += first[k] * (g[up] * speed[up] - g[down] * speed[down])
                total += second[k] * (g[up] + g[down] - (g[i] + g[i]))
                offset += s
            out[i] = total
        for i in _span(grid):
            slope, offset = ZERO, s
            for k in range(GHOSTS):
                slope += first[k] * (u[i + offset] - u[i - offset])
                offset += s
            d_speed[i] -= g[i] * slope


@compiled
def _mix(out: Array, a: float, x: Array, b: float, y: Array) -> None:
    """out = a x + b y."""
    of_x, of_y = out.dtype.type(a), out.dtype.type(b)
    for part in range(len(out)):
        for i in range(np.uint64(out.shape[1])):
            out[part, i] = of_x * x[part, i] + of_y * y[part, i]


@compiled
def _increase(out: Array, factor: float, more: Array) -> None:
    """out += factor * more. In place, `_mix` would not vectorise."""
    scale = out.dtype.type(factor)
    for part in range(len(out)):
        for i in range(np.uint64(out.shape[1])):
            out[part, i] += scale * more[part, i]


@compiled
def _load(planes: Array, field: Array, factor: float, grid: Layout) -> None:
    scale = field.dtype.type(factor)
    for part in range(len(planes)):
        for k in range(len(field)):
            planes[part, grid.cells[k]] = scale * field[k, part]


@compiled
def _store(planes: Array, field: Array, factor: float, grid: Layout) -> None:
    scale = field.dtype.type(factor)
    for part in range(len(planes)):
        for k in range(len(field)):
            field[k, part] = scale * planes[part, grid.cells[k]]


@compiled
def _substeps(u: Array, push: Array, reach: Array, spread: Array, least: int) -> int:
    crossed = 0.0
    for part in range(len(reach)):
        fastest = ZERO
        for k in range(len(u)):
            fastest = max(fastest, abs(u[k, part]) + abs(push[k, part]))
        crossed += fastest * reach[part]
    needed = math.hypot(FIRST_PEAK * crossed, SECOND_PEAK * spread.sum()) / STABLE
    return max(least, math.ceil(min(needed, 1e15))) if math.isfinite(needed) else least


@compiled
def _flow(
    u: Array, push: Array, reach: Array, spread: Array, count: int, kept: Array, grid: Layout
) -> Array:
    """One case's next state. `kept` takes the stages' states: all of them, or the last four."""
    work = np.zeros((3, len(reach), int(grid.size)), u.dtype)
    state, force, change = work[0], work[1], work[2]  # unpacking would lose their contiguity
    _load(state, u, 1.0, grid)
    _load(force, push, 1 / count, grid)
    for substep in range(count):
        stages = kept[substep % len(kept)]
        _mix(stages[0], 1.0, state, 0.0, state)
        for k in range(4):
            _change(stages[k], force, reach, spread, count, change, grid)
            _increase(state, SHARES[k], change)
            if k < 3:
                _mix(stages[k + 1], 1.0, stages[0], AHEAD[k], change)
    return state


@compiled
def step_forward(
    out: Array, u: Array, push: Array, reach: Array, spread: Array, least: int, *positions: Any
) -> int:
    """Write the next state into `out`; return the most substeps that a case needed.

    `out`, `u` and `push`, which is dt * force, are (batch, cells, rank). Per axis, `reach` is
    dt / dx and `spread` is viscosity * dt / dx^2.
    """
    grid, most = Layout(*positions), 1
    kept = np.empty((1, 4, len(reach), int(grid.size)), u.dtype)
    for case in range(len(u)):
        count = _substeps(u[case], push[case], reach, spread, least)
        most = max(most, count)
        if count > MAX_SUBSTEPS:
            break
        _store(_flow(u[case], push[case], reach, spread, count, kept, grid), out[case], 1.0, grid)
    return most


@compiled
def step_backward(
    d_u: Array, u: Array, push: Array, reach: Array, spread: Array, least: int, *positions: Any
) -> Array:
    """The adjoint of `step_forward`. It turns d_out into d_u in place, and returns d_push."""
    grid, d_push = Layout(*positions), np.empty_like(push)
    shape = len(reach), int(grid.size)
    for case in range(len(u)):
        count = _substeps(u[case], push[case], reach, spread, least)
        kept = np.empty((count, 4, *shape), u.dtype)
        _flow(u[case], push[case], reach, spread, count, kept, grid)
        work = np.zeros((5, *shape), u.dtype)
        d_state, d_force, d_end, d_change, d_at = work[0], work[1], work[2], work[3], work[4]
        _load(d_state, d_u[case], 1.0, grid)
        for substep in range(count - 1, -1, -1):
            _mix(d_end, 1.0, d_state, 0.0, d_state)
            for k in range(3, -1, -1):
                _mix(d_change, SHARES[k], d_end, AHEAD[k], d_at)
                _pull_change(kept[substep, k], d_change, reach, spread, count, d_at, grid)
                _increase(d_state, 1.0, d_at)
                _increase(d_force, 1.0, d_change)
        _store(d_state, d_u[case], 1.0, grid)
        _store(d_force, d_push[case], 1 / count, grid)
    return d_push
