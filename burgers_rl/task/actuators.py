"""A few actuators, evenly spaced, whose strengths are the actions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.errors import UserError
from burgers_rl.task.actuation import Actuation, Drive


@dataclass(frozen=True)
class Actuators(Actuation):
    unused = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        domain = self.plant.domain
        if self.actuators > min(domain.cells) or self.actuators**domain.rank > 1024:
            raise UserError("actuators may not exceed the cells per axis, nor 1,024 in all")

    @cached_property
    def force_size(self) -> int:
        return self.plant.domain.rank * self.actuators**self.plant.domain.rank

    def _outlines(self, x: np.ndarray) -> np.ndarray:
        """(cells, actuators) along one axis."""
        n, count, periodic = len(x), self.actuators, self.plant.domain.periodic
        if self.actuator_shape == "boxcar":  # in whole cells, as controlgym places them
            centres = ((np.arange(count) + 0.5) * (n // count)).astype(int)
            half = self.actuator_width * n / count
            first, last = np.floor(centres - half), np.floor(centres + half)
            offset = np.arange(n)[:, None] - first
            offset = offset % n if periodic else offset
            return 1.0 * ((offset >= 0) & (offset < last - first))
        distance = x[:, None] - (np.arange(count) + 0.5) / count
        if periodic:
            distance -= distance.round()
        return np.exp(-0.5 * (distance / (self.actuator_width / count)) ** 2)

    @cached_property
    def basis(self) -> Constant:
        """(cells, actuators): each actuator's force at unit strength."""
        basis = np.ones((1, 1))
        for x in self.plant.axes():
            basis = np.kron(basis, self._outlines(x))
        basis[basis < 1e-20] = 0  # or the tails are subnormal, where arithmetic is slow
        return Constant(basis * self.forced.array.reshape(len(basis), -1)[:, :1])

    @cached_property
    def _inverse(self) -> Constant:
        return Constant(np.linalg.pinv(self.basis.array, 1e-3))

    def _mix(self, matrix: Constant, flat: Tensor) -> Tensor:
        """Apply `matrix` to each component of flat values."""
        if self.plant.domain.rank == 1:
            return flat @ matrix.like(flat).T
        parts = flat.unflatten(-1, (-1, 2))
        return torch.einsum("ij,...jc->...ic", matrix.like(flat), parts).flatten(-2)

    def _drive_force(self, actions: Tensor) -> Drive:
        return Drive(self._limited(self._mix(self.basis, actions)), actions)

    def actions(self, force: Tensor) -> Tensor:
        return self._pad_boundary(self._mix(self._inverse, force.flatten(1)))

    def replay(self, force: Tensor) -> Tensor:
        """A clipped cell says only that the actuators gave at least the bound there.

        So refit the strengths to the other cells, and to the clipped ones that fall short.
        """
        clipped = force.flatten(1).abs() >= self.max_force
        if not clipped.any():
            return self.actions(force)
        wanted, rank = force.flatten(1).double(), self.plant.domain.rank
        actions, basis = self._mix(self._inverse, wanted), self.basis.like(wanted)
        damping = 1e-9 * torch.eye(basis.shape[1]).to(basis)
        lengths = 0.5 ** torch.arange(20).to(basis)[:, None, None]

        def misfit(strengths: Tensor) -> Tensor:
            gap = wanted - self._mix(self.basis, strengths)
            return gap * (~clipped | (gap * wanted > 0))

        for _ in range(100):  # Newton's method, on a misfit that is convex and piecewise quadratic
            gap = misfit(actions)
            counted = (~clipped | (gap != 0)).double()
            weights, gap = (x.unflatten(1, (-1, rank)).mT for x in (counted, gap))
            normal = (basis.T * weights[:, :, None]) @ basis + damping
            change = torch.linalg.solve(normal, (gap @ basis)[..., None])[..., 0].mT.flatten(1)
            tried = actions + lengths * change
            best = misfit(tried).square().sum(-1).argmin(0)
            before, actions = actions, tried[best, torch.arange(len(best))]
            if (actions - before).abs().max() < 1e-7 * self.max_force:
                break
        return self._pad_boundary(actions.to(force))
