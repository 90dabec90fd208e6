"""Running a task's plant. Its state need not be the field that controllers and costs see."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from burgers_rl.physics import phiflow
from burgers_rl.task import refinement
from burgers_rl.task.actuation import Drive
from burgers_rl.task.task import Task

Step = Callable[..., Tensor]  # (state, force) -> next state


class Simulator:
    """`step` replaces the equation, on the task's own grid: a learned model, say.

    `viscosity`, (batch,), is each case's own. Without it a range stands for its usual value.
    A `forecast` is a controller's own, so it runs in torch whatever the task's backend.
    """

    def __init__(
        self,
        task: Task,
        step: Step | None = None,
        viscosity: Tensor | None = None,
        forecast: bool = False,
    ) -> None:
        self._repeats, self._maps = 1, None
        if step is None and task.refine > 1:
            self._repeats, self._maps = task.refine, refinement.between(task.plant, task.fine.plant)
            task = task.fine
        if step is None and task.backend == "phiflow" and not forecast:
            step = partial(phiflow.step, physics=task)
        self._step: Step = step or partial(task.solver.step, physics=task)
        self._extras = {} if viscosity is None else {"viscosity": viscosity}

    def take(self, rows: Tensor) -> Self:
        """The simulator of these cases, in this order."""
        taken = copy.copy(self)
        taken._extras = {key: values[rows.cpu()] for key, values in self._extras.items()}
        return taken

    def start(self, u: Tensor) -> Tensor:
        """The state that a field stands for."""
        return self._maps.smooth(u) if self._maps else u

    def view(self, state: Tensor) -> Tensor:
        """The field, on the task's own cells."""
        return self._maps.mean(state) if self._maps else state

    def spread(self, field: Tensor) -> Tensor:
        """A force or a kick, on the state's grid."""
        return self._maps.spread(field) if self._maps else field

    def advance(self, state: Tensor, drive: Drive) -> Tensor:
        force = self.spread(drive.force)
        values = drive.boundary_values
        extras = self._extras if values is None else self._extras | {"boundary_values": values}
        for _ in range(self._repeats):
            state = self._step(state, force, **extras)
        return state

    def step(self, u: Tensor, drive: Drive) -> Tensor:
        """From field to field, forgetting what a finer plant knows beyond them."""
        return self.view(self.advance(self.start(u), drive))


def pushed(
    task: Task, initial: np.ndarray, force: np.ndarray, viscosity: np.ndarray | None = None
) -> Iterator[Tensor]:
    """The field after each step under a given force, without noise.

    `force` is shaped like `initial`, or has a time axis after the first.
    """
    simulator = Simulator(task, viscosity=None if viscosity is None else torch.tensor(viscosity))
    state, forces = simulator.start(torch.tensor(initial)), torch.tensor(force)
    for k in range(task.step_count):
        now = forces if force.ndim == initial.ndim else forces[:, k]
        state = simulator.advance(state, Drive(now, now))
        yield simulator.view(state).detach()
