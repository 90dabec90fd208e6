"""Sensing: what a controller sees. Here it is the field itself, but for hidden cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.base.settings import Checked, within
from burgers_rl.task.plant import Plant


@dataclass(frozen=True)
class Sensing(Checked):
    """The keys of all kinds of sensing. A kind is a subclass, which `task.py` picks."""

    plant: Plant
    hidden_cells: tuple[range, ...] = ()
    sensor_noise: float = within(0.0, 0, 1e6)  # sigma of each reading
    sensors: Any = 0  # point probes: a count per axis, or their positions
    sensor_delay: int = within(0, 0, 1)  # steps by which a probe's reading is late

    whole_field: ClassVar[bool] = True  # whether an observation has a value for every cell
    unused: ClassVar[tuple[str, ...]] = ("sensor_delay",)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.seen

    @cached_property
    def seen(self) -> Constant:
        """(*field_shape,), 0 in hidden cells."""
        return self.plant.mask(self.hidden_cells, "hidden_cells")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one observation. Its last value is always the fraction of the steps done."""
        return (*self.plant.domain.cells, 2 * self.plant.domain.rank + 1)

    def observe(self, u: Tensor, goal: Tensor, step: int, noise: Tensor | None = None) -> Tensor:
        """(batch, *cells, 2 rank + 1): state, goal and time. `noise` has sigma 1, shaped like u."""
        if noise is not None:
            u = u.add(noise, alpha=self.sensor_noise)
        if self.hidden_cells:
            u, goal = u * self.seen.like(u), goal * self.seen.like(u)
        rank = self.plant.domain.rank
        obs = u.new_full((u.shape[0], *self.shape), step / self.plant.step_count)
        if rank == 1:
            obs[..., 1], obs[..., 0] = goal, u
        else:
            obs[..., rank:-1], obs[..., :rank] = goal, u
        return obs

    def steps_left(self, obs: Tensor) -> Tensor:
        return ((1 - obs.detach().flatten(1)[:, -1]) * self.plant.step_count).round()

    def read(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split observations into the readings, the goal and the steps left (batch,)."""
        rank = self.plant.domain.rank
        if rank == 1:
            return obs[..., 0], obs.detach()[..., 1], self.steps_left(obs)
        return obs[..., :rank], obs.detach()[..., rank:-1], self.steps_left(obs)

    def measure(self, u: Tensor) -> Tensor:
        """The readings of a field, without noise. This is linear in `u`."""
        return u * self.seen.like(u) if self.hidden_cells else u
