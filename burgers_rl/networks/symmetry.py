"""Mirror symmetry, built into a network's weights.

Burgers' equation looks the same in a mirror, if the velocities are mirrored too. A network that
knows this learns from each case what it would from all its mirror images. Hidden channels come in
sets, one member per mirror image, and a mirror swaps the members. So each weight has partners
that it must equal, up to a sign, and the optimiser keeps it so. The network itself is unchanged.

A mirror is a matrix that acts on positions and velocities. What it does to a list of things is
a `Swap`: thing i becomes sign[i] times thing source[i].
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from burgers_rl.networks.wiring import outputs
from burgers_rl.physics import Domain


class Swap(NamedTuple):
    source: np.ndarray
    sign: np.ndarray


def mirrors(domain: Domain) -> list[np.ndarray]:
    """The point reflection, and on a square the one that swaps the axes."""
    square = domain.rank == 2 and domain.cells[0] == domain.cells[1]
    return [-np.eye(domain.rank), np.eye(domain.rank)[::-1]][: 1 + square]


def scalars(count: int) -> Swap:
    return Swap(np.arange(count), np.ones(count))


def vector(mirror: np.ndarray) -> Swap:
    """The components of a velocity."""
    return Swap(abs(mirror).argmax(0), mirror.sum(0))


def places(points: np.ndarray, mirror: np.ndarray) -> Swap:
    """Values that sit at `points`, (count, rank)."""
    return Swap(abs((points @ mirror.T)[:, None] - points).sum(2).argmin(1), np.ones(len(points)))


def pairs(outer: Swap, inner: Swap) -> Swap:
    """The entries of a flattened matrix."""
    index = outer.source[:, None] * len(inner.source) + inner.source
    return Swap(index.ravel(), np.outer(outer.sign, inner.sign).ravel())


def chain(*swaps: Swap) -> Swap:
    starts = np.cumsum([0, *(len(swap.source) for swap in swaps)])
    index = np.concatenate(
        [swap.source + start for swap, start in zip(swaps, starts, strict=False)]
    )
    return Swap(index, np.concatenate([swap.sign for swap in swaps]))


def _block(side: int, mirror: np.ndarray) -> Swap:
    """A square of taps or of children."""
    offsets = np.arange(side) - (side - 1) / 2
    return places(np.array([*itertools.product(offsets, repeat=len(mirror))]), mirror)


def _hidden(width: int, which: int, rank: int) -> Swap:
    """Bit `which` of a channel's number says whether it is that mirror's image of another."""
    whole = width - width % 2**rank
    return chain(Swap(np.arange(whole) ^ 2**which, np.ones(whole)), scalars(width - whole))


def _of_weights(net: Any, which: int, mirror: np.ndarray) -> list[Swap]:
    """What mirror number `which` does to each of the weights."""
    layers, rank, swaps = net.encoder.wiring, len(mirror), []
    channels = dict(zip([0, *outputs(layers)], net.mirrored(mirror), strict=True))
    for k, layer in enumerate(layers, 1):
        own = channels.setdefault(k, _hidden(net.encoder.values[k][0], which, rank))
        rows = pairs(_block(len(layer.reach.taps), mirror), channels[layer.source])
        columns = pairs(_block(2 if layer.skip else 1, mirror), own)
        swaps += [pairs(rows, columns), columns]
    return swaps


class Symmetry:
    """Ties the weights of a network that has an `encoder`, and says how its ends are `mirrored`.

    It acts on the trainable ones, as one flat vector in the order of `net.parameters()`.
    """

    def __init__(self, net: Any) -> None:
        self.weights = [p for p in net.parameters() if p.requires_grad]
        self._swaps = []
        for which, mirror in enumerate(mirrors(net.task.domain)):
            known = dict(zip(net.encoder.weights(), _of_weights(net, which, mirror), strict=True))
            index, sign = chain(*(known.get(p) or scalars(p.numel()) for p in self.weights))
            like = self.weights[0]
            self._swaps.append((torch.tensor(index).to(like.device), torch.tensor(sign).to(like)))

    def average(self, flat: Tensor) -> None:
        """Give each number the mean of its partners, in place."""
        for index, sign in self._swaps:
            flat.add_(flat.index_select(0, index).mul_(sign)).mul_(0.5)

    @torch.no_grad()
    def impose(self) -> None:
        """Make random first weights symmetric, and keep their variance."""
        self.average(flat := parameters_to_vector(self.weights))
        flat *= 2 ** (len(self._swaps) / 2)
        for weight, part in zip(
            self.weights, flat.split([p.numel() for p in self.weights]), strict=True
        ):
            weight.copy_(part.view_as(weight))

    @torch.no_grad()
    def holds(self) -> bool:
        self.average(flat := parameters_to_vector(self.weights))
        return torch.allclose(flat, parameters_to_vector(self.weights), atol=1e-6)
