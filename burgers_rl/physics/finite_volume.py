"""The limiter and the flux that the finite-volume schemes share."""

import torch
from torch import Tensor


def split_faces(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """From n + 1 values at faces along `dim`, each cell's lower and upper one."""
    count = values.shape[dim] - 1
    return values.narrow(dim, 0, count), values.narrow(dim, 1, count)


def limit_slope(backward: Tensor, forward: Tensor) -> Tensor:
    """dx / 2 times the monotonised central slope, from the jumps at a cell's two faces."""
    central = (backward + forward) / 4
    smaller = torch.where(backward.abs() <= forward.abs(), backward, forward)
    limit = torch.where(backward * forward < 0, 0, smaller)
    return torch.where(central.abs() <= limit.abs(), central, limit)


def compute_godunov_flux(left: Tensor, right: Tensor) -> Tensor:
    """The flux u^2 / 2 of the exact Riemann solution between the two states at a face."""
    return torch.where(left >= -right, left, -right).relu().square() / 2


def compute_upwind_term(speed: Tensor, left: Tensor, right: Tensor, dim: int) -> Tensor:
    """dx * speed * v_x, from the face states of a component v that `speed` carries along `dim`."""
    return speed * torch.where(speed > 0, left.diff(dim=dim), right.diff(dim=dim))
