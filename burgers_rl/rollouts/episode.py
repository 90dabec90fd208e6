"""A batch of cases on its way from the first step to the last."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.errors import NonFiniteError, UserError
from burgers_rl.base.streams import Stream, generator
from burgers_rl.physics.global_random import SEED_LIMIT, call_with_case_seeds
from burgers_rl.task import Cases, Task
from burgers_rl.task.actuation import Drive
from burgers_rl.task.simulator import Simulator


class Episode:
    """The true state of the cases, and their noise.

    A case's noise depends on the case and on `noise_seed` alone, so every controller meets the
    same noise in whatever batch the case comes. The draws of the user's code are independent of the
    batch only at `noise_seed` 0, which scoring uses, since that takes one call per case.
    """

    def __init__(
        self,
        task: Task,
        cases: Cases,
        device: torch.device | str = "cpu",
        noise_seed: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.task, self.cases, self.noise_seed = task, cases.under(task), noise_seed
        self.u = self._before = torch.tensor(cases.initial, device=device, dtype=dtype)
        self.goal = torch.tensor(cases.goal, device=device, dtype=dtype)
        self.step_index = 0
        own = self.cases.viscosity
        self.simulator = Simulator(task, viscosity=None if own is None else torch.tensor(own))
        self.state = self.simulator.start(self.u)  # the plant's own, of which `u` is the view
        if task.sensor_noise or task.process_noise:
            shape = (2, task.step_count + 1, *task.field_shape)
            noise = [
                generator(Stream.NOISE, noise_seed, key).standard_normal(shape, np.float32)
                for key in cases.keys().tolist()
            ]
            self._sensor, self._process = torch.from_numpy(np.stack(noise, 2)).to(self.u)
        if task.cost.has_user_code:
            seeds = [
                generator(Stream.NOISE, noise_seed, key, 1).integers(
                    SEED_LIMIT, size=task.step_count
                )
                for key in cases.keys().tolist()
            ]
            self._step_seeds = np.stack(seeds, 1).tolist()  # (step_count, cases)
        self.boundary_values: list[Tensor] = []  # of each step so far, if they vary
        if task.boundaries.is_noisy:
            streams = (generator(Stream.NOISE, noise_seed, key, 2) for key in cases.keys().tolist())
            noise = [task.boundaries.sample_noise(rng, task.step_count) for rng in streams]
            self._boundary_noise = torch.from_numpy(np.stack(noise, 1)).to(self.u)

    @property
    def done(self) -> bool:
        return self.step_index == self.task.step_count

    def observe(self) -> Tensor:
        sensing = self.task.sensing
        noise = self._sensor[self.step_index] if sensing.sensor_noise else None
        u = self._before if sensing.sensor_delay else self.u
        return sensing.observe(u, self.goal, self.step_index, noise)

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step. Returns what acted (see `Drive`), and the step's cost in each cell."""
        task, k = self.task, self.step_index
        expected = (self.u.shape[0], task.action_size)
        if actions.shape != expected:
            if actions.shape[:1] != expected[:1] or actions.numel() != math.prod(expected):
                raise UserError(f"actions have shape {tuple(actions.shape)}; expected {expected}")
            actions = actions.reshape(expected)
        drive = task.actuation.drive(actions)
        if task.boundaries.is_noisy:
            values = drive.boundary_values
            values = task.boundaries.nominal.like(self.u) if values is None else values
            drive = drive._replace(boundary_values=values + self._boundary_noise[k])
        if task.cost.has_user_code:
            step = partial(self._compute_step, drive)
            state, u, costs = call_with_case_seeds(step, self._step_seeds[k], not self.noise_seed)
        else:
            state, u, costs = self._compute_step(drive)
        if drive.boundary_values is not None:
            self.boundary_values.append(drive.boundary_values)
        self.state, self._before, self.u, self.step_index = state, self.u, u, k + 1
        return drive.acted, costs

    def _compute_step(self, drive: Drive, rows: slice | None = None) -> tuple[Tensor, ...]:
        """The next state, its field and the step's costs, of all cases or of `rows`."""
        task, simulator, k = self.task, self.simulator, self.step_index
        state, before, goal = self.state, self.u, self.goal
        if rows is not None:
            simulator = simulator.take(torch.arange(len(goal))[rows])
            drive = Drive._make(part if part is None else part[rows] for part in drive)
            state, before, goal = state[rows], before[rows], goal[rows]
        state = simulator.advance(state, drive)
        if task.process_noise:
            noise = self._process[k, rows or slice(None)]
            state = state.add(
                simulator.spread(noise), alpha=task.process_noise * math.sqrt(task.dt)
            )
        u = simulator.view(state)
        return state, u, task.cost(u, drive, goal, k, before)

    def require_finite(self, first_step: int, **arrays: Tensor) -> None:
        """Name the earliest non-finite value in arrays shaped (cases, steps, ...)."""
        found = []
        for order, (name, array) in enumerate(arrays.items()):
            if not math.isfinite(array.detach().sum()):  # far cheaper than testing each value
                places = (~array.isfinite()).transpose(0, 1).nonzero()[:1].tolist()
                found += [(step, order, name, case) for step, case, *_ in places]
        if found:
            step, _, name, case = min(found)
            raise NonFiniteError(
                f"non-finite {name} in case {self.cases.numbers[case]} at step {first_step + step}"
            )
