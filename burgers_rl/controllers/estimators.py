"""The field, estimated from what a controller sees of it and from the actions that it took."""

import itertools
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.streams import Stream, generator
from burgers_rl.task import Task
from burgers_rl.task.scales import peaks
from burgers_rl.task.simulator import Simulator

MEMBERS = 64
# Standard deviations are fractions of the largest value in a case's first readings and goal.
PRIOR_SIGMA = 0.5  # of the initial state, whose prior mean is zero
DRIFT = 0.01  # of a model's error in one step
PRECISION = 0.005  # of a reading without noise
# Widths of the Gaussian kernels that smooth white noise, as fractions of the domain's length.
PRIOR_WIDTHS = (0.04, 0.1, 0.2)
DRIFT_WIDTH = 0.05


def _sample_smooth_fields(
    task: Task, count: int, width: float, rng: np.random.Generator
) -> np.ndarray:
    """(count, *cells, rank), with mean 0 and standard deviation 1."""
    fields = rng.standard_normal((count, *task.domain.cells, task.domain.rank))
    for axis, x in enumerate(task.axes(), 1):
        distance = x[:, None] - x
        distance -= distance.round() * task.domain.periodic
        kernel = np.exp(-0.5 * (distance / width) ** 2)
        fields = np.moveaxis(np.tensordot(kernel, fields, (1, axis)), 0, axis)
    fields = fields - fields.mean(0)
    return fields / fields.std()


@lru_cache(maxsize=8)
def _sample_priors(task: Task, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Initial states and model errors, each (count, values) with standard deviation 1.

    They depend on the grid alone: the cases need not come from the task's sampler.
    """
    rng = generator(Stream.PLANNER)
    errors = _sample_smooth_fields(task, count, DRIFT_WIDTH, rng)
    states = np.sum([_sample_smooth_fields(task, count, w, rng) for w in PRIOR_WIDTHS], 0)
    return states.reshape(count, -1) / states.std(), errors.reshape(count, -1)


class Estimator:
    """One batch of episodes. Call `estimate` and `acted` in turn. Fields are flat in here."""

    def __init__(self, task: Task, readings: Tensor, goal: Tensor, count: int = MEMBERS) -> None:
        self.task, self._actions = task, list[Tensor]()
        self.size = peaks(readings).maximum(peaks(goal)).clamp(min=1e-30)[:, None, None]
        states, self.smooth = (torch.tensor(x).to(goal) for x in _sample_priors(task, count))
        self.starts = PRIOR_SIGMA * self.size * states  # (batch, count, values)
        self.variance = task.sensor_noise**2 + (PRECISION * self.size.double()) ** 2  # of a reading

    def acted(self, actions: Tensor) -> None:
        self._actions.append(self.task.bounded(actions))

    def estimate(self, readings: Tensor) -> Tensor:
        """A late reading is of an earlier field, from which the estimate is carried forward."""
        if len(self._actions) > self.task.sensor_delay:
            self.predict(self._actions.pop(0))
        mean = self.correct(readings.flatten(1))[:, None]
        for actions in self._actions:
            mean = self.move(mean, actions)
        return mean.reshape(-1, *self.task.field_shape)

    def measure(self, fields: Tensor) -> Tensor:
        """(batch, count, values) to (batch, count, readings)."""
        readings = self.task.sensing.measure(fields.reshape(-1, *self.task.field_shape))
        return readings.reshape(*fields.shape[:2], -1)

    def move(self, fields: Tensor, actions: Tensor) -> Tensor:
        """(batch, count, values), one step on."""
        raise NotImplementedError

    def predict(self, actions: Tensor) -> None:
        raise NotImplementedError

    def correct(self, readings: Tensor) -> Tensor:
        """Take in the readings, and return the mean."""
        raise NotImplementedError


class EnsembleFilter(Estimator):
    """The deterministic ensemble Kalman filter (Sakov and Oke, 2008), on the nonlinear model."""

    def __init__(self, task: Task, model: Simulator, readings: Tensor, goal: Tensor) -> None:
        super().__init__(task, readings, goal)
        self.model, self.members, self._rng = model, self.starts, generator(Stream.PLANNER, 1)
        self._seeds = itertools.count()

    def move(self, fields: Tensor, actions: Tensor) -> Tensor:
        drive = self.task.actuation.drive(actions.repeat_interleave(fields.shape[1], 0))
        with self.task.cost.seed_user_code(next(self._seeds)):
            moved = self.model.step(fields.reshape(-1, *self.task.field_shape), drive)
        return moved.reshape(fields.shape)

    def predict(self, actions: Tensor) -> None:
        task, rng = self.task, self._rng
        white = torch.tensor(rng.standard_normal(self.smooth.shape)).to(actions)
        kicks = (white - white.mean(0)) * (task.process_noise * task.dt**0.5)
        drift = DRIFT * self.size * self.smooth[rng.permutation(MEMBERS)]
        self.members = self.move(self.members, actions) + kicks + drift

    def correct(self, readings: Tensor) -> Tensor:
        mean = self.members.mean(1, keepdim=True)
        spread = self.members - mean
        seen = self.measure(spread).double()
        surprise = (readings[:, None] - self.measure(mean)).double()
        # The gain, in the space of the members: seen' (seen seen' + (members - 1) R)^-1 spread.
        noise = (MEMBERS - 1) * self.variance * torch.eye(MEMBERS).to(seen)
        gain = seen.mT @ torch.linalg.solve(seen @ seen.mT + noise, spread.double())
        mean = mean + (surprise @ gain).to(mean)
        if self.task.sensing.whole_field and not self.task.sensor_noise:  # seen cells are known
            mean = mean + readings[:, None] - self.measure(mean)
        self.members = mean + spread - 0.5 * (seen @ gain).to(mean)
        return mean[:, 0]
