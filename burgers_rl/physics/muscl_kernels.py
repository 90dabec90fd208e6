"""The step of `muscl.py` and its adjoint, as loops that numba compiles.

Cases with the same substep count and viscosity form a block. Each component of a block is one
flat array: a margin, the cases' grids with a ghost layer on every side, and another margin. Along
an axis the neighbours of i are i - s and i + s, so one loop serves all cases and both axes.
Indices are unsigned, and a loop writes one array: LLVM vectorises it only then.

In the adjoint, `d_x` is d loss / d x.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from burgers_rl.physics.muscl import CFL_LIMIT
from burgers_rl.physics.planes import HALF, ONE, QUARTER, ZERO, Array, compiled, inlined
from burgers_rl.physics.substeps import MAX_SUBSTEPS

BLOCK_VALUES = 1024  # per array, so that a block's arrays stay in the first-level cache
U = np.uint64


class Layout(NamedTuple):
    """Indices into a block's arrays, for its first case. The next case is `size` further on."""

    size: np.uint64
    strides: tuple[np.uint64, ...]  # per axis; the first is also the margin
    rows: Array  # the first cell of each line along the last axis
    ghosts: Array
    sources: Array  # the cell that each ghost is computed from
    sides: Array  # the side that each ghost lies on
    corners: Array  # these belong to no side, and are kept at zero


@lru_cache(maxsize=32)
def build_layout(cells: tuple[int, ...], periodic: bool) -> Layout:
    padded, interior = [count + 2 for count in cells], (slice(1, -1),) * len(cells)
    size, margin = math.prod(padded), math.prod(padded[1:])
    index = np.arange(margin, margin + size, dtype=U).reshape(padded)
    table = []
    for side in range(2 * len(cells)):
        layers = np.moveaxis(index, side // 2, 0)[:, *interior[1:]]
        ghosts, sources = layers[-(side % 2)], layers[1 if side % 2 == periodic else -2]
        table.append(np.reshape([ghosts, sources, np.full_like(ghosts, side)], (3, -1)))
    ghosts, sources, sides = np.concatenate(table, 1)
    corners = np.setdiff1d(index, np.append(index[interior], ghosts))
    strides = tuple(U(stride // index.itemsize) for stride in index.strides)
    rows = index[interior][..., 0].flatten()
    return Layout(U(size), strides, rows, ghosts, sources, sides, corners)


class Block(NamedTuple):
    cases: Array  # their indices in the batch
    start: np.uint64  # of the part of an array that they fill
    stop: np.uint64
    substeps: int
    h: float
    viscosity: float
    spacing: tuple[float, ...]
    rules: Array  # rows 0 and 1, per side: ghost = factor * source + gain * value
    values: Array  # (batch, sides, components)
    periodic: bool


@inlined
def _count_substeps(
    u: Array, force: Array, values: Array, nu: Array, dt: float, spacing: Any, rules: Array,
    minimum: int,
) -> Array:  # fmt: skip
    """`muscl.count_substeps`, negated for a non-finite case."""
    counts, ndim, scale = np.empty(len(u)), len(spacing), u.dtype.type(dt)
    for case in range(U(len(u))):
        rate, has_nan = 0.0, False
        for axis in range(ndim):
            peak = u.dtype.type(0)
            for k in range(U(u.shape[1] // ndim)):
                i = k * U(ndim) + U(axis)
                speed = abs(u[case, i]) + scale * abs(force[case, i])
                peak = speed if speed > peak else peak
                has_nan |= speed != speed
            fastest = float(peak)
            for side in range(2 * ndim):
                bound = value = float(abs(values[case, side, axis]))
                has_nan |= not math.isfinite(value)
                gradient = max(abs(values[case, side, 0]), abs(values[case, side, -1]))
                coefficient = rules[2, side]
                if gradient and coefficient < np.inf:
                    length = spacing[side // 2] / 2 + 2 * math.sqrt(nu[case] * dt / math.pi)
                    bound = (peak + value * length) * math.exp(min(dt * gradient, 50.0))
                    bound = min(bound, value / coefficient) if coefficient else bound
                fastest = max(fastest, bound)
            rate += fastest / spacing[axis] + 2 * nu[case] / spacing[axis] ** 2
        is_finite = math.isfinite(rate) and not has_nan
        counts[case] = max(np.ceil(rate * (dt / CFL_LIMIT)), minimum) if is_finite else -minimum
    return counts


@inlined
def _group_cases(counts: Array, nu: Array, layout: Layout) -> tuple[list[Array], int]:
    """Each block's case indices, and the length of an array that holds any of the blocks.

    A non-finite case stays alone, or 0 * NaN would carry it into its neighbours' gradients.
    """
    batch, margin = len(counts), int(layout.strides[0])
    capacity = max(1, min(batch, BLOCK_VALUES // int(layout.size)))
    order, is_done, stop = np.empty(batch, U), np.zeros(batch, np.bool_), 0
    groups = []
    for first in range(batch):
        if is_done[first]:
            continue
        start = stop
        for case in range(first, min(batch, first + 8 * capacity)):
            is_alike = counts[case] == counts[first] and nu[case] == nu[first]
            if case == first or (is_alike and not is_done[case]):
                order[stop], is_done[case] = case, True
                stop += 1
                if stop - start == capacity or counts[first] < 0:
                    break
        groups.append(order[start:stop])
    return groups, capacity * int(layout.size) + 2 * margin


@inlined
def _load_block(planes: Array, fields: Array, scale: float, block: Block, layout: Layout) -> None:
    """planes = scale * the block's cases of `fields`, (batch, cells * components)."""
    ndim, factor = U(len(layout.strides)), fields.dtype.type(scale)
    width = U(fields.shape[1] // len(layout.rows)) // ndim
    for slot in range(U(len(block.cases))):
        case = block.cases[slot]
        for row in range(U(len(layout.rows))):
            first = layout.rows[row] + slot * layout.size
            for c in range(ndim):
                for k in range(width):
                    planes[c, first + k] = factor * fields[case, (row * width + k) * ndim + c]


@inlined
def _store_block(planes: Array, fields: Array, scale: float, block: Block, layout: Layout) -> None:
    """The inverse of `_load_block`."""
    ndim, factor = U(len(layout.strides)), fields.dtype.type(scale)
    width = U(fields.shape[1] // len(layout.rows)) // ndim
    for slot in range(U(len(block.cases))):
        case = block.cases[slot]
        for row in range(U(len(layout.rows))):
            first = layout.rows[row] + slot * layout.size
            for k in range(width):
                for c in range(ndim):
                    fields[case, (row * width + k) * ndim + c] = factor * planes[c, first + k]


@inlined
def _count_ghosts(layout: Layout) -> Any:
    """In 1D a constant, so that the loop is unrolled."""
    return U(len(layout.ghosts) if len(layout.strides) > 1 else 2)


@inlined
def _get_ghost(layout: Layout, slot: Any, k: Any) -> tuple[Any, Any, Any]:
    """The index of a case's k-th ghost, that of its source, and its side."""
    shift = slot * layout.size
    return layout.ghosts[k] + shift, layout.sources[k] + shift, layout.sides[k]


@inlined
def _fill_ghosts(u: Array, block: Block, layout: Layout) -> None:
    for c in range(U(len(layout.strides))):
        for slot in range(U(len(block.cases))):
            for k in range(_count_ghosts(layout)):
                i, j, side = _get_ghost(layout, slot, k)
                offset = block.rules[1, side] * block.values[block.cases[slot], side, c]
                u[c, i] = block.rules[0, side] * u[c, j] + offset
            for k in range(U(4 * (len(layout.strides) - 1))):
                u[c, layout.corners[k] + slot * layout.size] = ZERO


@inlined
def _fill_ghosts_backward(d_u: Array, d_values: Array, block: Block, layout: Layout) -> None:
    for c in range(U(len(layout.strides))):
        for slot in range(U(len(block.cases))):
            for k in range(_count_ghosts(layout)):
                i, j, side = _get_ghost(layout, slot, k)
                d_values[block.cases[slot], side, c] += block.rules[1, side] * d_u[c, i]
                d_u[c, j] += block.rules[0, side] * d_u[c, i]
                d_u[c, i] = ZERO


@inlined
def _fill_ghost_slopes(slopes: Array, mid: Array, block: Block, layout: Layout) -> None:
    """The opposite edge's slope, or the one that makes a ghost's face state the boundary's."""
    for c in range(U(len(layout.strides))):
        for slot in range(U(len(block.cases))):
            for k in range(_count_ghosts(layout)):
                i, j, side = _get_ghost(layout, slot, k)
                axis, half = side // U(2), -HALF if side % U(2) else HALF
                inward = half * (mid[c, j] - mid[c, i])
                slopes[axis, c, i] = slopes[axis, c, j] if block.periodic else inward


@inlined
def _fill_ghost_slopes_backward(
    d_slopes: Array, d_mid: Array, block: Block, layout: Layout
) -> None:
    for c in range(U(len(layout.strides))):
        for slot in range(U(len(block.cases))):
            for k in range(_count_ghosts(layout)):
                i, j, side = _get_ghost(layout, slot, k)
                axis, half = side // U(2), -HALF if side % U(2) else HALF
                if block.periodic:
                    d_slopes[axis, c, j] += d_slopes[axis, c, i]
                else:
                    d_mid[c, j] += half * d_slopes[axis, c, i]
                    d_mid[c, i] -= half * d_slopes[axis, c, i]
                d_slopes[axis, c, i] = ZERO


@inlined
def _select_max(a: Any, b: Any) -> Any:
    """One instruction, which the built-in `max` is not."""
    return a if a > b else b


@inlined
def _select_min(a: Any, b: Any) -> Any:
    return a if a < b else b


@inlined
def _limit_slope(backward: Any, forward: Any) -> Any:
    low = _select_min(_select_max(backward, forward), ZERO)
    high = _select_max(_select_min(backward, forward), ZERO)
    return _select_min(_select_max((backward + forward) * QUARTER, low), high)


@inlined
def _differentiate_limiter(slope: Any, jump: Any, other: Any) -> Any:
    """d slope / d jump."""
    limited = ONE if slope == jump else ZERO
    return QUARTER if slope == (jump + other) * QUARTER else limited


@inlined
def _compute_godunov_speed(left: Any, right: Any) -> Any:
    """The speed whose u^2 / 2 is Godunov's flux."""
    return _select_max(_select_max(left, -right), ZERO)


@inlined
def _compute_second_difference(u: Array, i: Any, s: Any) -> Any:
    return (u[i + s] - u[i]) - (u[i] - u[i - s])


@inlined
def _get_axis_coefficients(like: Array, axis: int, block: Block) -> tuple[Any, Any]:
    """h / dx and viscosity * h / dx^2, in the precision of `like`."""
    ratio, dx = block.h / block.spacing[axis], block.spacing[axis]
    return like.dtype.type(ratio), like.dtype.type(ratio * block.viscosity / dx)


@inlined
def _predict_midpoint(stage: Array, impulse: Array, block: Block, layout: Layout) -> None:
    """From the state, stage[0], fill in the midpoint, stage[1], and each axis's half slopes."""
    state, start, stop = stage[0], block.start, block.stop
    _fill_ghosts(state, block, layout)
    for axis in range(len(layout.strides)):
        s, speed = layout.strides[axis], state[axis]
        ratio, diffusion = _get_axis_coefficients(stage, axis, block)
        for c in range(len(layout.strides)):
            u, mid, slope, push = state[c], stage[1, c], stage[2 + axis, c], impulse[c]
            for i in range(start, stop):
                slope[i] = _limit_slope(u[i] - u[i - s], u[i + s] - u[i])
            for i in range(start, stop):
                change = HALF * diffusion * _compute_second_difference(u, i, s)
                change -= ratio * speed[i] * slope[i]
                mid[i] = (mid[i] if axis else u[i] + HALF * push[i]) + change
    _fill_ghosts(stage[1], block, layout)
    _fill_ghost_slopes(stage[2:], stage[1], block, layout)


@inlined
def _correct_state(
    state: Array, stage: Array, impulse: Array, block: Block, layout: Layout
) -> None:
    """Advance `state` in place by the substep that `stage` has predicted."""
    start, stop = block.start, block.stop
    for axis in range(len(layout.strides)):
        s, u, push = layout.strides[axis], state[axis], impulse[axis]
        mid, slope = stage[1, axis], stage[2 + axis, axis]
        ratio, diffusion = _get_axis_coefficients(stage, axis, block)
        for i in range(start, stop):
            lower = _compute_godunov_speed(mid[i - s] + slope[i - s], mid[i] - slope[i])
            upper = _compute_godunov_speed(mid[i] + slope[i], mid[i + s] - slope[i + s])
            change = push[i] + diffusion * _compute_second_difference(mid, i, s)
            u[i] += change - HALF * ratio * (upper * upper - lower * lower)
        if len(layout.strides) == 2:
            speed, v = mid, state[1 - axis]
            mid, slope = stage[1, 1 - axis], stage[2 + axis, 1 - axis]
            for i in range(start, stop):
                backward = (mid[i] - mid[i - s]) + (slope[i] - slope[i - s])
                forward = (mid[i + s] - mid[i]) - (slope[i + s] - slope[i])
                upwind = backward if speed[i] > ZERO else forward
                v[i] += (
                    diffusion * _compute_second_difference(mid, i, s) - ratio * speed[i] * upwind
                )


@inlined
def _correct_state_backward(
    d_state: Array, stage: Array, d_stage: Array, block: Block, layout: Layout
) -> None:
    """Overwrite d_stage[1:] from d_state, which is zero outside the cells."""
    start, stop = block.start, block.stop
    d_upper, d_lower = d_stage[0, 0], d_stage[-1, 0]  # of the face states mid +- slope
    for normal in (True, False):
        for axis in range(len(layout.strides) if normal or len(layout.strides) == 2 else 0):
            s, c = layout.strides[axis], axis if normal else 1 - axis
            g, speed, mid, slope = d_state[c], stage[1, axis], stage[1, c], stage[2 + axis, c]
            d_mid, d_speed, d_slope = d_stage[1, c], d_stage[1, axis], d_stage[2 + axis, c]
            ratio, diffusion = _get_axis_coefficients(stage, axis, block)
            if normal:  # of a face's two states, only the one that sets its flux has a gradient
                for i in range(start, stop):
                    left, right = mid[i] + slope[i], mid[i + s] - slope[i + s]
                    active = left if left >= _select_max(-right, ZERO) else ZERO
                    d_upper[i] = ratio * active * (g[i + s] - g[i])
                for i in range(start, stop):
                    left, right = mid[i - s] + slope[i - s], mid[i] - slope[i]
                    active = right if -right > _select_max(left, ZERO) else ZERO
                    d_lower[i] = ratio * active * (g[i] - g[i - s])
            else:
                for i in range(start, stop):
                    ahead = g[i + s] * _select_max(speed[i + s], ZERO)
                    d_upper[i] = ratio * (ahead - g[i] * _select_max(speed[i], ZERO))
                for i in range(start, stop):
                    behind = g[i - s] * _select_min(speed[i - s], ZERO)
                    d_lower[i] = ratio * (g[i] * _select_min(speed[i], ZERO) - behind)
                for i in range(start, stop):
                    backward = (mid[i] - mid[i - s]) + (slope[i] - slope[i - s])
                    forward = (mid[i + s] - mid[i]) - (slope[i + s] - slope[i])
                    d_speed[i] -= ratio * g[i] * (backward if speed[i] > ZERO else forward)
            for i in range(start, stop):
                d_slope[i] = d_upper[i] - d_lower[i]
            for i in range(start, stop):
                change = d_upper[i] + d_lower[i] + diffusion * _compute_second_difference(g, i, s)
                d_mid[i] = change if normal else d_mid[i] + change


@inlined
def _predict_midpoint_backward(
    d_state: Array, stage: Array, d_stage: Array, block: Block, layout: Layout
) -> None:
    """Add to d_state what d_stage[1:], which is zero outside the cells, passes on."""
    start, stop = block.start, block.stop
    d_backward, d_forward = d_stage[0, 0], d_stage[-1, 0]  # of the jumps at a cell's faces
    for axis in range(len(layout.strides)):
        s, speed, d_speed = layout.strides[axis], stage[0, axis], d_state[axis]
        ratio, diffusion = _get_axis_coefficients(stage, axis, block)
        for c in range(len(layout.strides)):
            u, slope, d_u = stage[0, c], stage[2 + axis, c], d_state[c]
            g, d_slope = d_stage[1, c], d_stage[2 + axis, c]
            for i in range(start, stop):
                d_slope[i] -= ratio * speed[i] * g[i]
            for i in range(start, stop):
                share = _differentiate_limiter(slope[i], u[i] - u[i - s], u[i + s] - u[i])
                d_backward[i] = share * d_slope[i] - HALF * diffusion * g[i]
            for i in range(start, stop):
                share = _differentiate_limiter(slope[i], u[i + s] - u[i], u[i] - u[i - s])
                d_forward[i] = share * d_slope[i] + HALF * diffusion * g[i]
            for i in range(s):  # a larger block may have left values past this one's end
                d_backward[stop + i] = ZERO
            for i in range(start, stop):
                jumps = (d_backward[i] - d_backward[i + s]) + (d_forward[i - s] - d_forward[i])
                d_u[i] += jumps + (ZERO if axis else g[i])
            for i in range(start, stop):
                d_speed[i] -= ratio * slope[i] * g[i]


@inlined
def _make_block(
    cases: Array, counts: Array, nu: Array, dt: float, layout: Layout, *shared: Any
) -> Block:
    start, substeps = layout.strides[0], int(abs(counts[cases[0]]))
    stop = start + U(len(cases)) * layout.size
    return Block(cases, start, stop, substeps, dt / substeps, nu[cases[0]], *shared)


@compiled
def step_forward(
    u: Array, force: Array, values: Array, nu: Array, dt: float, spacing: Any, rules: Array,
    minimum: int, periodic: bool, *indices: Any,
) -> tuple[Array, float]:  # fmt: skip
    """The next state, and the largest substep count; if that is past the limit, nothing is done.

    `u` and `force` are (batch, cells * components), and `nu` is each case's viscosity. `values`
    and `rules` are those of `Boundaries`. Each case takes `minimum` substeps at least.
    """
    counts = _count_substeps(u, force, values, nu, dt, spacing, rules, minimum)
    if (largest := np.abs(counts).max() if len(u) else 0.0) > MAX_SUBSTEPS:
        return u, largest
    layout, ndim, end = Layout(*indices), len(spacing), np.empty_like(u)
    groups, length = _group_cases(counts, nu, layout)
    work, rule = np.zeros((3 + ndim, ndim, length), u.dtype), rules.astype(u.dtype)
    stage, impulse = work[1:], work[0]
    for cases in groups:
        block = _make_block(cases, counts, nu, dt, layout, spacing, rule, values, periodic)
        _load_block(stage[0], u, 1.0, block, layout)
        _load_block(impulse, force, block.h, block, layout)
        for _ in range(block.substeps):
            _predict_midpoint(stage, impulse, block, layout)
            _correct_state(stage[0], stage, impulse, block, layout)
        _store_block(stage[0], end, 1.0, block, layout)
    return end, largest


@compiled
def step_backward(
    d_u: Array, u: Array, force: Array, values: Array, nu: Array, dt: float, spacing: Any,
    rules: Array, minimum: int, periodic: bool, *indices: Any,
) -> tuple[Array, Array]:  # fmt: skip
    """Turn d_end into d_u in place, and return d_force and d_values.

    The substeps are computed again, so that autograd keeps one state per control interval.
    """
    layout, ndim = Layout(*indices), len(spacing)
    counts = _count_substeps(u, force, values, nu, dt, spacing, rules, minimum)
    d_force, d_values = np.empty_like(u), np.zeros_like(values)
    groups, length = _group_cases(counts, nu, layout)
    work, rule = np.zeros((6 + ndim, ndim, length), u.dtype), rules.astype(u.dtype)
    impulse, d_state, d_impulse, d_stage = work[0], work[1], work[2], work[3:]
    stages = np.zeros((0, 2 + ndim, ndim, length), u.dtype)
    for cases in groups:
        block = _make_block(cases, counts, nu, dt, layout, spacing, rule, values, periodic)
        if len(stages) < block.substeps:
            stages = np.zeros((block.substeps, 2 + ndim, ndim, length), u.dtype)
        _load_block(stages[0, 0], u, 1.0, block, layout)
        _load_block(impulse, force, block.h, block, layout)
        for k in range(block.substeps):
            _predict_midpoint(stages[k], impulse, block, layout)
            if k + 1 < block.substeps:
                for c in range(U(ndim)):
                    before, after = stages[k, 0, c], stages[k + 1, 0, c]
                    for i in range(block.start, block.stop):
                        after[i] = before[i]
                _correct_state(stages[k + 1, 0], stages[k], impulse, block, layout)
        for c in range(U(ndim)):
            for i in range(block.stop + block.start):
                d_state[c, i] = d_impulse[c, i] = ZERO
        _load_block(d_state, d_u, 1.0, block, layout)
        for k in range(block.substeps - 1, -1, -1):
            _correct_state_backward(d_state, stages[k], d_stage, block, layout)
            _fill_ghost_slopes_backward(d_stage[2:], d_stage[1], block, layout)
            _fill_ghosts_backward(d_stage[1], d_values, block, layout)
            for c in range(U(ndim)):
                total, d_end, d_mid = d_impulse[c], d_state[c], d_stage[1, c]
                for i in range(block.start, block.stop):
                    total[i] += d_end[i] + HALF * d_mid[i]
            _predict_midpoint_backward(d_state, stages[k], d_stage, block, layout)
            _fill_ghosts_backward(d_state, d_values, block, layout)
        _store_block(d_state, d_u, 1.0, block, layout)
        _store_block(d_impulse, d_force, block.h, block, layout)
        if counts[cases[0]] < 0:  # its NaNs would reach the next block through the margins
            stages[:], work[:] = ZERO, ZERO
    return d_force, d_values
