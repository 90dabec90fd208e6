"""Between a task's own cells and a finer grid. Each map is a matrix per axis."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.task.plant import Plant


class Map(NamedTuple):
    matrices: tuple[Constant, ...]  # (new cells, old cells) per axis

    def __call__(self, field: Tensor) -> Tensor:
        along = [matrix.like(field) for matrix in self.matrices]
        if len(along) == 1:
            return field @ along[0].T
        return torch.einsum(
            "jy,biyc->bijc", along[1], torch.einsum("ix,bxyc->biyc", along[0], field)
        ).contiguous()


class Refinement(NamedTuple):
    smooth: Map  # to a smooth fine field with these cell means
    spread: Map  # to a fine field that is constant within each cell
    mean: Map  # to the means over the task's cells


def _edges(plant: Plant, axis: int) -> np.ndarray:
    """Of the cells, as fractions of the length. A periodic grid has no preferred origin."""
    n, width = plant.domain.cells[axis], plant.spacing[axis] / plant.domain.length
    first = 0 if plant.domain.periodic else plant.axes()[axis][0] - width / 2
    return first + width * np.arange(n + 1)


def _axis_maps(coarse: np.ndarray, fine: np.ndarray, periodic: bool) -> list[np.ndarray]:
    from scipy.interpolate import CubicSpline

    n, widths = len(coarse) - 1, (coarse[1] - coarse[0], fine[1] - fine[0])
    shared = np.minimum.outer(coarse[1:], fine[1:]) - np.maximum.outer(coarse[:-1], fine[:-1])
    shared[shared < 1e-9] = 0
    mean = shared / widths[0]
    # The integral of u is known at the edges. A spline through it has a smooth slope with the
    # right means. Without the field's mean, 1 / n per cell, that integral is periodic.
    integral = np.vstack([np.zeros(n), np.cumsum(np.eye(n) - 1 / n, 0)[:-1], np.zeros(n)])
    spline = CubicSpline(coarse, integral, bc_type="periodic" if periodic else "not-a-knot")
    smooth = np.diff(spline(fine), axis=0) * (widths[0] / widths[1]) + 1 / n
    smooth = smooth @ np.linalg.inv(mean @ smooth)  # for grids whose edges do not coincide
    return [smooth, shared.T / widths[1], mean]


@lru_cache(maxsize=8)
def between(coarse: Plant, fine: Plant) -> Refinement:
    per_axis = [
        _axis_maps(_edges(coarse, axis), _edges(fine, axis), coarse.domain.periodic)
        for axis in range(coarse.domain.rank)
    ]
    return Refinement(*(Map(tuple(map(Constant, x))) for x in zip(*per_axis, strict=True)))
