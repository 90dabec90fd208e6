"""The reference step beside phiflow, then the accurate schemes beside Exponax."""

from collections.abc import Iterator
from functools import partial

import torch

from burgers_rl.benchmarks import accuracy
from burgers_rl.benchmarks.timing import Row, clock, describe, row
from burgers_rl.physics import Domain, step
from burgers_rl.physics.phiflow import stepper
from burgers_rl.task import Cases, Task


def measure(seconds: float) -> Iterator[Row]:
    for count, cells in ((10, (32,)), (1000, (32,)), (10, (32, 32)), (100, (32, 32))):
        task = Task(Domain(cells), task="book")
        cases = Cases.draw(task, count)
        u, force = torch.tensor(cases.initial), torch.tensor(cases.force)
        ours, theirs = (
            clock(partial(advance, u, force), seconds)
            for advance in (partial(step, physics=task), stepper(task))
        )
        yield row("reference step", describe(count, cells), "steps", count, ours, "phiflow", theirs)
    yield from accuracy.measure(seconds)
