"""Point probes. An observation is flat: the readings, the goal on the grid, and the time."""

import itertools
import numbers
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.errors import UserError
from burgers_rl.task.sensing import Sensing

MAX_PROBES = 1024


@dataclass(frozen=True)
class Probes(Sensing):
    whole_field = False
    unused = ("hidden_cells",)

    def __post_init__(self) -> None:
        super().__post_init__()
        domain, given = self.plant.domain, self.sensors
        wanted = "a count, or positions from 0 to 1" + " as [[x, y], ...]" * (domain.rank > 1)
        problem = UserError(f"sensors must be {wanted}, not {given!r}")
        if isinstance(given, numbers.Integral) and not isinstance(given, bool):
            given = int(given)
            count = max(0, given) ** domain.rank
        else:
            try:
                points = np.atleast_1d(given)
            except ValueError:
                raise problem from None
            shape = (len(points), 2)[: domain.rank]
            if points.dtype.kind not in "fiu" or points.shape != shape:
                raise problem
            if not ((points >= 0) & (points <= 1)).all():
                raise problem
            listed, count = points.astype(float).tolist(), len(points)
            given = tuple(listed if domain.rank == 1 else map(tuple, listed))
        if not count:
            raise problem
        if count > (most := min(domain.size, MAX_PROBES)):
            raise UserError(f"sensors gives {count:,} probes; the limit on this grid is {most:,}")
        object.__setattr__(self, "sensors", given)

    @cached_property
    def positions(self) -> np.ndarray:
        """(probes, rank), as fractions of the length."""
        rank = self.plant.domain.rank
        if isinstance(self.sensors, int):
            evenly = (np.arange(self.sensors) + 0.5) / self.sensors
            return np.array(list(itertools.product(evenly, repeat=rank)))
        return np.reshape(self.sensors, (-1, rank))

    @cached_property
    def weights(self) -> Constant:
        """(probes, cells): linear interpolation, which by a wall reads the nearest cell."""
        weights, period = np.ones((len(self.positions), 1)), self.plant.domain.periodic or None
        for at, x in zip(self.positions.T, self.plant.axes(), strict=True):
            along = np.stack([np.interp(at, x, unit, period=period) for unit in np.eye(len(x))], 1)
            weights = (weights[:, :, None] * along[:, None]).reshape(len(at), -1)
        return Constant(weights)

    @cached_property
    def count(self) -> int:
        """Of the readings: one per probe and component."""
        return len(self.positions) * self.plant.domain.rank

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.count + self.plant.domain.size * self.plant.domain.rank + 1,)

    def measure(self, u: Tensor) -> Tensor:
        if u.ndim == 2:
            return u @ self.weights.like(u).T
        return (self.weights.like(u) @ u.flatten(1, 2)).flatten(1)

    def observe(self, u: Tensor, goal: Tensor, step: int, noise: Tensor | None = None) -> Tensor:
        readings = self.measure(u)
        if noise is not None:
            readings = readings.add(noise.flatten(1)[:, : self.count], alpha=self.sensor_noise)
        time = u.new_full((len(u), 1), step / self.plant.step_count)
        return torch.cat([readings, goal.flatten(1), time], 1)

    def read(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        goal = obs.detach()[:, self.count : -1].unflatten(1, self.plant.domain.field_shape)
        return obs[:, : self.count], goal, self.steps_left(obs)
