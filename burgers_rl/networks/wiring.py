"""A convolutional network as a list of layers, and the two ways to run one.

An index table says which cells each cell reads, so one layer serves 1D and 2D, odd sizes and
both boundaries. `in_torch` says what a list means. For float32 on the CPU, `kernels.py` does the
same several times as fast: it gathers nothing, and autograd sees one operation.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from burgers_rl.base.tracing import is_tracing

Grid = tuple[int, ...]


class Reach(NamedTuple):
    source: Grid
    target: Grid
    taps: tuple[int, ...] = (0,)  # offsets along each axis
    periodic: bool = False  # otherwise a cell outside is the nearest one inside

    @property
    def size(self) -> int:
        return len(self.taps) ** len(self.source)


class Layer(NamedTuple):
    """Value 0 is the network's input, and value k is what the k-th layer gives."""

    source: int
    reach: Reach
    linear: bool = False  # no activation
    residual: bool = False  # the source is added after the activation
    skip: int = 0  # if set, each cell emits 2^rank children, which are added to this value
    finer: Grid = ()  # the skip's grid

    @property
    def groups(self) -> int:
        return 2 ** len(self.finer)


def _table(reach: Reach) -> np.ndarray:
    """(target cells, reach.size): the source cells that each target cell reads."""
    table = np.zeros((1, 1), np.int64)
    for old, new in zip(reach.source, reach.target, strict=True):
        index = (np.arange(new) * old // new)[:, None] + reach.taps
        index = index % old if reach.periodic else index.clip(0, old - 1)
        table = table[:, None, :, None] * old + index[None, :, None, :]
        table = table.reshape(len(table) * new, -1)
    return table


def _children(layer: Layer) -> np.ndarray:
    """(finer cells,): each one's number among the children of all cells."""
    coarse, fine = layer.reach.target, layer.finer
    order = np.zeros(fine, np.int64)
    for axis, (old, new) in enumerate(zip(coarse, fine, strict=True)):
        owner = np.arange(new) * old // new
        second = np.arange(new) - np.searchsorted(owner, owner)
        order = 2 * order + second.reshape(-1, *[1] * (len(fine) - 1 - axis))
    return _table(Reach(coarse, fine)).ravel() * layer.groups + order.ravel()


def _index(of: Reach | Layer, device: torch.device) -> Tensor:
    return torch.tensor(_table(of).ravel() if isinstance(of, Reach) else _children(of)).to(device)


# What is cached outlives the caller's inference mode, and autograd refuses tensors made in it.
_cached_index = lru_cache(maxsize=256)(torch.inference_mode(False)(_index))


def pick(x: Tensor, of: Reach | Layer) -> Tensor:
    """From (batch, cells, channels), the cells that a reach reads, or a layer's children."""
    index = _index if is_tracing() else _cached_index
    return x.index_select(1, index(of, x.device))


def outputs(layers: Sequence[Layer]) -> list[int]:
    """The values that no layer reads."""
    sources = [layer.source for layer in layers]
    return [k for k in range(len(layers) + 1) if k not in sources]


def in_torch(layers: Sequence[Layer], x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    values = [x.T.reshape(-1, math.prod(layers[0].reach.source), len(x))]
    for layer, weight, bias in zip(layers, weights[::2], weights[1::2], strict=True):
        source = values[layer.source]
        read = source if layer.reach.size == 1 else pick(source, layer.reach)
        z = torch.addmm(bias, read.reshape(-1, len(weight)), weight)
        z = z.view(-1, math.prod(layer.reach.target) * layer.groups, len(bias) // layer.groups)
        if layer.skip:
            z = pick(z, layer) + values[layer.skip]
        y = z if layer.linear else silu(z)
        values.append(y + source if layer.residual else y)
    return [values[k].flatten(0, 1).T for k in outputs(layers)]


@lru_cache(maxsize=32)
def _tables(layers: tuple[Layer, ...], batch: int) -> list[tuple[np.ndarray, np.ndarray, int]]:
    """Per layer, over a whole batch: the kernels' table, the children's places, and the rows."""
    from burgers_rl.networks.tiles import ROWS

    tables, cases = [], np.arange(batch)[:, None]
    for layer in layers:
        cells, reach = math.prod(layer.reach.target), layer.reach
        table = _table(reach).T[:, None] + cases * math.prod(reach.source)
        table = np.pad(table.reshape(reach.size, -1), ((0, 0), (0, -batch * cells % ROWS)))
        places = (_children(layer) if layer.skip else 0) + cases * cells * layer.groups
        tables.append((np.ascontiguousarray(table), places.ravel(), batch * cells))
    return tables


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: tuple[Layer, ...], x: Tensor, *weights: Tensor) -> Any:
        from burgers_rl.networks import kernels  # numba takes half a second to load

        tables = _tables(layers, x.shape[1] // math.prod(layers[0].reach.source))
        arrays = [w.detach().contiguous().numpy() for w in weights]
        values, sums = [kernels.from_planes(x.detach().contiguous().numpy())], []
        for k, (layer, (table, places, _)) in enumerate(zip(layers, tables, strict=True)):
            source = values[layer.source]
            z = kernels.convolve(source, table, arrays[2 * k], arrays[2 * k + 1], layer.groups)
            if layer.skip:
                z = kernels.join(z, places, values[layer.skip])
            y = z if layer.linear else kernels.activate(z)
            if layer.residual:
                y += source
            values.append(y)
            sums.append(z)
        ctx.plan = layers, tables, arrays
        ctx.save_for_backward(x, *weights, *map(torch.from_numpy, values + sums))
        sizes = [(k, len(arrays[2 * k - 1]), tables[k - 1][2]) for k in outputs(layers)]
        return tuple(torch.from_numpy(kernels.to_planes(values[k], *size)) for k, *size in sizes)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        from burgers_rl.networks import kernels

        (x, *saved), (layers, tables, arrays) = ctx.saved_tensors, ctx.plan
        weights, kept = saved[: len(arrays)], [tensor.numpy() for tensor in saved[len(arrays) :]]
        values, sums, needed = kept[: -len(layers)], kept[-len(layers) :], ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # a second derivative is coming, which only torch can give
            # Views give partial derivatives, also where x depends on the weights, as in a rollout.
            inputs = [tensor.view_as(tensor) for tensor in (x, *weights)]
            tracked = [tensor for tensor in inputs if tensor.requires_grad]
            again = in_torch(layers, inputs[0], inputs[1:])
            found = iter(torch.autograd.grad(again, tracked, d_outputs, create_graph=True))
            return None, *(next(found) if need else None for need in needed)
        given = dict(zip(outputs(layers), d_outputs, strict=True))
        d_values = [
            kernels.from_planes(given[k].contiguous().numpy())
            if k in given
            else kernels.blank(*value.shape)
            for k, value in enumerate(values)
        ]
        d_weights: list[Tensor | None] = [None] * len(weights)
        for k in reversed(range(len(layers))):
            layer, (table, places, rows), weight = layers[k], tables[k], arrays[2 * k]
            d_z = d_values[k + 1]
            if layer.residual:
                d_values[layer.source] += d_z
            if not layer.linear:
                kernels.pull_activation(d_z, sums[k])
            if layer.skip:
                d_values[layer.skip] += d_z
                d_z = kernels.pull_join(d_z, places, rows, layer.groups)
            if layer.source or needed[0]:
                kernels.pull_source(d_z, table, weight, layer.groups, d_values[layer.source])
            if needed[2 * k + 1] or needed[2 * k + 2]:
                both = kernels.pull_weights(d_z, values[layer.source], table, weight, layer.groups)
                d_weights[2 * k : 2 * k + 2] = map(torch.from_numpy, (both[:-1], both[-1]))
        d_x = torch.from_numpy(kernels.to_planes(d_values[0], *x.shape)) if needed[0] else None
        return None, d_x, *d_weights


def run(layers: tuple[Layer, ...], x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """The values that no layer reads. They and `x` are planes, (channels, batch * cells).

    `weights` has each layer's matrix, (reach.size * inputs, groups * outputs), then its bias.
    """
    usual = x.is_cpu and x.dtype == weights[0].dtype == torch.float32
    if not usual or is_tracing():
        return in_torch(layers, x, weights)
    first = layers[0].reach
    if len(x) * first.size != len(weights[0]) or x.shape[1] % math.prod(first.source):
        raise ValueError(f"inputs {tuple(x.shape)} do not fit the network")  # no kernel checks
    return _Compiled.apply(layers, x, *weights)
