"""The weights of the convolutional networks, and how they are wired."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from burgers_rl.networks.wiring import Grid, Layer, Reach, run

CHUNK_CELLS = 2**13


def in_chunks(network: Callable[[Tensor], Tensor], obs: Tensor) -> Tensor:
    """Without gradients, go through a large batch in pieces that stay in the CPU's cache."""
    size = 2 * max(
        1, CHUNK_CELLS // 2 // math.prod(obs.shape[1:-1])
    )  # even, to keep twins together
    if len(obs) <= size or obs.is_cuda or torch.is_grad_enabled():
        return network(obs)
    return torch.cat([network(chunk) for chunk in obs.split(size)])


class Dense(nn.Module):
    """The weight is stored (inputs, outputs), which spares a transpose."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        weight = torch.randn(inputs, outputs, dtype=torch.float32)
        self.weight = nn.Parameter(weight * (gain / math.sqrt(inputs)))
        self.bias = nn.Parameter(weight.new_zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class Wired(nn.Module):
    """A module whose layers are listed in `wiring`, and their weights in `order`."""

    def __init__(self, inputs: int, cells: Grid, periodic: bool) -> None:
        super().__init__()
        self.periodic = periodic
        self.wiring: tuple[Layer, ...] = ()
        self.order: list[Dense] = []
        self.values = [(inputs, cells)]  # the channels and the grid of each

    def add(self, layer: Layer, width: int, gain: float = 1.0) -> Dense:
        """Append a layer. The caller stores the weights that come back, under a name."""
        inputs = layer.reach.size * self.values[layer.source][0]
        self.order.append(Dense(inputs, width * layer.groups, gain))
        self.wiring += (layer,)
        self.values.append((width, layer.finer or layer.reach.target))
        return self.order[-1]

    def add_block(self) -> Dense:
        """x + silu(convolution(x)), on the latest value."""
        width, grid = self.values[-1]
        reach = Reach(grid, grid, (-1, 0, 1), self.periodic)
        return self.add(Layer(len(self.wiring), reach, residual=True), width)

    def add_output(self, source: int, width: int) -> Dense:
        """A linear layer, cell by cell, that starts out close to zero."""
        grid = self.values[source][1]
        return self.add(Layer(source, Reach(grid, grid), linear=True), width, gain=0.01)

    def weights(self) -> list[Tensor]:
        return [tensor for dense in self.order for tensor in (dense.weight, dense.bias)]

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return run(self.wiring, x, self.weights())


class Encoder(Wired):
    """A CNN that halves the grid from each width to the next. Its owner may add layers.

    A `deep` one halves by blocks of two cells, and has a residual layer on each coarser grid.
    """

    def __init__(
        self, inputs: int, widths: tuple[int, ...], cells: Grid, periodic: bool, deep: bool = False
    ) -> None:
        super().__init__(inputs, cells, periodic)
        self.grids = [tuple(-(-n // 2**level) for n in cells) for level in range(len(widths))]
        self.layers, self.blocks = nn.ModuleList(), nn.ModuleList()
        self.levels = []  # each grid's last value
        for level, (grid, width) in enumerate(zip(self.grids, widths, strict=True)):
            taps = (-1, 0, 1) if not level else (0, 1) if deep else (-1, 0, 1, 2)
            reach = Reach(self.values[-1][1], grid, taps, periodic)
            self.layers.append(self.add(Layer(len(self.wiring), reach), width))
            if level == len(widths) - 1:
                self.bottom = self.add_block()
            elif deep and level:
                self.blocks.append(self.add_block())
            self.levels.append(len(self.wiring))


class UNet(nn.Module):
    """(inputs, batch * cells) to (outputs, batch * cells); starts out close to zero."""

    def __init__(
        self, inputs: int, outputs: int, widths: tuple[int, ...], cells: Grid, periodic: bool,
        deep: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.encoder = net = Encoder(inputs, widths, cells, periodic, deep)
        self.ups = nn.ModuleList()
        for k in reversed(range(len(widths) - 1)):  # transposed convolutions, joined with skips
            reach = Reach(net.grids[k + 1], net.grids[k + 1])
            up = Layer(len(net.wiring), reach, skip=net.levels[k], finer=net.grids[k])
            parts = {"dense": net.add(up, widths[k])}
            self.ups.append(
                nn.ModuleDict(parts | ({"block": net.add_block()} if deep and k else {}))
            )
        self.head = net.add_output(len(net.wiring), outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x)[0]
