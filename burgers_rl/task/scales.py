"""How large a problem's speeds and forces are, so that methods work the same in any units."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burgers_rl.task.cases import Cases
from burgers_rl.task.task import Task


class Scales(NamedTuple):
    """Both are about 1 on the default task, for which the learners' settings are tuned."""

    field: float = 1.0  # length / time
    force: float = 1.0  # the size of an action: length / time^2, or under boundary control a speed

    @classmethod
    def of(cls, cases: Cases) -> "Scales":
        """From the fields' peaks, and from how far the unforced flow ends from the goal."""
        gaps = cases.goal - cases.end(np.zeros_like(cases.initial))
        largest = np.maximum(abs(cases.initial), abs(cases.goal))
        speed, gap = (peaks(torch.tensor(x)).double().mean() for x in (largest, gaps))
        sizes = speed / USUAL_PEAK, action_size(cases.task, speed, gap)
        return cls(*(float(f"{size:.6g}") or 1.0 for size in sizes))


USUAL_PEAK = 2.05  # of the default task's fields


def peaks(fields: Tensor) -> Tensor:
    return fields.abs().flatten(1).amax(1)


def action_size(task: Task, speed: Tensor, gap: Tensor) -> Tensor:
    """From the peak of the fields, and that of the gap which the unforced flow leaves."""
    if not task.actuation.pushes:
        return speed / USUAL_PEAK * float(task.actuation.boundary_units.array.max())
    # Where the flow reaches the goal by itself, a part of the force that could stop it.
    size = (gap / 0.9).maximum(0.1 * speed / USUAL_PEAK) / (task.dt * task.step_count)
    # Under a running cost it pays to close a gap at the rate sqrt(state weight / effort weight).
    shared = task.domain.size / task.action_size if task.effort_on == "actions" else 1
    rate = math.sqrt(task.state_weight * shared / (task.effort_weight or 1e-30))
    return size.maximum(0.2 * speed * min(rate, 1 / task.dt))
