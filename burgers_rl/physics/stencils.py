"""Neighbours and interpolation under the domain's boundary."""

from functools import lru_cache

import torch
from torch import Tensor

from burgers_rl.base.tracing import is_tracing
from burgers_rl.physics.domain import Domain


def to_planes(field: Tensor) -> Tensor:
    """(batch, *field_shape) to (rank, batch, *cells): a short last axis would not vectorise."""
    return (field[None] if field.ndim == 2 else field.movedim(-1, 0)).contiguous()


def to_field(planes: Tensor) -> Tensor:
    return planes.squeeze(0) if planes.ndim == 3 else torch.stack(planes.unbind(0), -1)


def speeds(u: Tensor) -> tuple[Tensor, ...]:
    """The velocity along each axis, (batch, *cells), of (batch, cells) or (2, batch, nx, ny)."""
    return (u,) if u.ndim == 2 else u.unbind(0)


def pad(u: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Add zeros along `dim`; a negative count cuts cells off."""
    return torch.constant_pad_nd(u, (0, 0) * (~dim % u.ndim) + (before, after))


def neighbours(u: Tensor, dim: int, domain: Domain) -> tuple[Tensor, Tensor]:
    """u[i - 1] and u[i + 1] along `dim`."""
    if domain.periodic:
        return u.roll(1, dim), u.roll(-1, dim)
    return pad(u, dim, 1, -1), pad(u, dim, -1, 1)


def neighbour_sum(u: Tensor, dim: int, domain: Domain) -> Tensor:
    """u[i - 1] + u[i + 1]. Slices of one copy are quicker than two copies, but not backwards."""
    if domain.periodic or u.requires_grad:
        return torch.add(*neighbours(u, dim, domain))
    wide, n = pad(u, dim, 1, 1), u.shape[dim]
    return wide.narrow(dim, 0, n) + wide.narrow(dim, 2, n)


def _make_cell_indices(n: int, dim: int, start: int, device: torch.device) -> Tensor:
    return torch.arange(start, start + n, dtype=torch.int32, device=device).view(-1, *[1] * ~dim)


# Outside inference mode, or the cached tensor could never take part in a gradient.
_get_cell_indices = lru_cache(maxsize=32)(torch.inference_mode(False)(_make_cell_indices))


def sample_shifted(u: Tensor, shifts: list[Tensor], domain: Domain) -> Tensor:
    """Interpolate `u`, whose last axes are the cells, at each cell plus `shifts` (in cells).

    `shifts` is overwritten with the interpolation weights.
    """
    corners, weights = [], []
    get_indices = _make_cell_indices if is_tracing() else _get_cell_indices
    border = 0 if domain.periodic else 2  # two zeros, so both ends of a clamped pair are zero
    for dim, (n, shift) in enumerate(zip(domain.cells, shifts, strict=True), -domain.rank):
        whole = shift.detach().floor()
        weights.append(shift.sub_(whole))
        # Bounding the integer, not the float, keeps a NaN from indexing out of range.
        index = whole.int().add_(get_indices(n, dim, border, u.device))
        if domain.periodic:
            corners.append(index.remainder_(n))
            u = torch.cat([u, u.narrow(dim, 0, 1)], dim)
        else:
            corners.append(index.clamp(0, n + border))
            u = pad(u, dim, border, border)
    if domain.rank == 1:
        first = corners[0].long()  # only now, because 64-bit arithmetic is several times slower
        return u.gather(1, first).lerp(u[:, 1:].gather(1, first), weights[0])
    row, flat = u.shape[-1], u.flatten(-2)
    first = corners[1].add_(corners[0], alpha=row).flatten(-2).long().expand(2, -1, -1)
    a, b, c, d = (
        flat[..., offset:].gather(-1, first).unflatten(-1, domain.cells)
        for offset in (0, 1, row, row + 1)
    )
    return a.lerp(b, weights[1]).lerp(c.lerp(d, weights[1]), weights[0])
