"""One layer of `wiring.py` and its adjoint, as loops that numba compiles.

Activations are (rows, channels), padded with zeros to whole tiles. `table[tap, row]` is the row
of the source that a row reads. `weight` is (taps * inputs, groups * outputs), where a layer that
makes a finer grid has one group per child of a cell. `d_x` is d loss / d x.
"""

from typing import Any

import numpy as np

from burgers_rl.base.compilation import make_kernel_decorator
from burgers_rl.networks.tiles import LANES, ROWS, add_outer, add_to, looked_up, spaced, zeros

Array = np.ndarray
F = np.float32
BLOCK = 128  # rows that stay in the first cache while a weight's gradient is summed over them

_compiled = make_kernel_decorator(fastmath={"contract"})
_inlined = make_kernel_decorator(inline=True, fastmath={"contract"})


@_inlined
def _whole(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@_compiled
def blank(rows: int, channels: int) -> Array:
    """Zeros, padded, and aligned so that no vector straddles two cache lines."""
    rows, channels = _whole(rows, ROWS), _whole(channels, LANES)
    room = np.zeros(rows * channels + 16, F)
    skipped = -np.int64(room.ctypes.data) % 64 // 4
    return room[skipped : skipped + rows * channels].reshape(rows, channels)


@_compiled
def from_planes(planes: Array) -> Array:
    """(channels, rows) to padded activations."""
    x = blank(planes.shape[1], planes.shape[0])
    for first in range(0, planes.shape[1], BLOCK):
        for channel in range(len(planes)):
            for row in range(np.uint64(first), np.uint64(min(first + BLOCK, planes.shape[1]))):
                x[row, np.uint64(channel)] = planes[np.uint64(channel), row]
    return x


@_compiled
def to_planes(x: Array, channels: int, rows: int) -> Array:
    planes = np.empty((channels, rows), F)
    for first in range(0, rows, BLOCK):
        for channel in range(np.uint64(channels)):
            for row in range(np.uint64(first), np.uint64(min(first + BLOCK, rows))):
                planes[channel, row] = x[row, channel]
    return planes


@_inlined
def _regroup(source: Array, target: Array, groups: int) -> None:
    """Copy between rows whose groups are padded and rows whose groups are not."""
    old, new = source.shape[1] // groups, target.shape[1] // groups
    for row in range(np.uint64(min(len(source), len(target)))):
        for group in range(groups):
            a, b = np.uint64(group * old), np.uint64(group * new)
            for k in range(np.uint64(min(old, new))):
                target[row, b + k] = source[row, a + k]


@_compiled
def _padded(weight: Array, groups: int) -> Array:
    wide = blank(len(weight), groups * _whole(weight.shape[1] // groups, LANES))
    _regroup(weight, wide, groups)
    return wide


@_compiled
def convolve(x: Array, table: Array, weight: Array, bias: Array, groups: int) -> Array:
    """bias + the rows that each row reads, times the weight."""
    wide, offset = _padded(weight, groups), _padded(bias.reshape(1, -1), groups)
    (taps, rows), inputs, width = table.shape, len(weight) // len(table), wide.shape[1]
    z, one = blank(rows, width), np.ones(1, F)
    for row in range(0, rows, ROWS):
        for column in range(0, width, LANES):
            tile = add_outer(zeros(), one, spaced(0, 0), 0, offset, column)
            for tap in range(taps):
                starts = looked_up(table, tap * rows + row, x.shape[1])
                for k in range(inputs):
                    tile = add_outer(tile, x, starts, k, wide, (tap * inputs + k) * width + column)
            add_to(z, spaced(row * width, width), column, tile)
    return z


@_compiled
def pull_source(d_z: Array, table: Array, weight: Array, groups: int, d_x: Array) -> None:
    """Add the adjoint of `convolve` to d_x."""
    (taps, rows), inputs, width = table.shape, len(weight) // len(table), d_z.shape[1]
    wide, channels = _padded(weight, groups), d_x.shape[1]
    depth = width if groups > 1 else weight.shape[1]
    for tap in range(taps):
        turned = from_planes(wide[tap * inputs : (tap + 1) * inputs])
        for row in range(0, rows, ROWS):
            starts = looked_up(table, tap * rows + row, channels)
            for column in range(0, channels, LANES):
                tile, own = zeros(), spaced(row * width, width)
                for k in range(depth):
                    tile = add_outer(tile, d_z, own, k, turned, k * channels + column)
                add_to(d_x, starts, column, tile)


@_compiled
def pull_weights(d_z: Array, x: Array, table: Array, weight: Array, groups: int) -> Array:
    """The weight's gradient, with the bias's as one more row."""
    (taps, rows), inputs, width = table.shape, len(weight) // len(table), d_z.shape[1]
    sums, one = blank(len(weight) + ROWS, width), np.ones(1, F)
    biases = blank(ROWS, width)
    for first in range(0, rows, BLOCK):
        last = min(first + BLOCK, rows)
        for column in range(0, width, LANES):
            for tap in range(taps):
                for channel in range(0, inputs, ROWS):  # x is zero past `inputs`, so adds nothing
                    tile = zeros()
                    for row in range(np.uint64(first), np.uint64(last)):
                        start = table[tap, row] * x.shape[1] + channel
                        place = np.int64(row) * width + column
                        tile = add_outer(tile, x, spaced(0, 1), start, d_z, place)
                    add_to(sums, spaced((tap * inputs + channel) * width, width), column, tile)
            tile = zeros()
            for row in range(first, last):
                tile = add_outer(tile, one, spaced(0, 0), 0, d_z, row * width + column)
            add_to(biases, spaced(0, width), column, tile)
    gradient = np.empty((len(weight) + 1, weight.shape[1]), F)
    _regroup(sums, gradient[:-1], groups)
    _regroup(biases, gradient[-1:], groups)
    return gradient


@_compiled
def join(z: Array, places: Array, skip: Array) -> Array:
    """skip + the children in z, of which row i is number places[i]."""
    out, children = blank(*skip.shape), z.reshape(-1, skip.shape[1])
    for row in range(len(places)):
        for k in range(np.uint64(skip.shape[1])):
            out[row, k] = skip[row, k] + children[np.uint64(places[row]), k]
    return out


@_compiled
def pull_join(d_out: Array, places: Array, rows: int, groups: int) -> Array:
    d_z = blank(rows, groups * d_out.shape[1])
    d_children = d_z.reshape(-1, d_out.shape[1])
    for row in range(len(places)):
        for k in range(np.uint64(d_out.shape[1])):
            d_children[np.uint64(places[row]), k] = d_out[row, k]
    return d_z


@_inlined
def _sigmoid(z: Any) -> Any:
    """1 / (1 + exp(-z)), with exp as 2^n times a Taylor series: libm's does not vectorise."""
    power = min(max(-z, F(-40)), F(40)) * F(1 / np.log(2))
    n = np.rint(power)
    r = (power - n) * F(np.log(2))
    series = F(1 / 24) + r * (F(1 / 120) + r * F(1 / 720))
    series = F(1) + r * (F(1) + r * (F(1 / 2) + r * (F(1 / 6) + r * series)))
    return F(1) / (F(1) + series * np.int32((np.int32(n) + 127) << 23).view(F))


@_compiled
def activate(z: Array) -> Array:
    """silu(z) = z sigmoid(z)."""
    y = blank(*z.shape)
    flat, out = z.ravel(), y.ravel()
    for i in range(len(flat)):
        out[i] = flat[i] * _sigmoid(flat[i])
    return y


@_compiled
def pull_activation(d_y: Array, z: Array) -> None:
    """Turn d_y into d_z, in place."""
    flat, d = z.ravel(), d_y.ravel()
    for i in range(len(flat)):
        s = _sigmoid(flat[i])
        d[i] *= s * (F(1) + flat[i] * (F(1) - s))
