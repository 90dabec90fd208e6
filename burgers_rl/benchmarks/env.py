"""Both env faces beside their phiflow backend, over whole episodes with their resets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from burgers_rl.benchmarks.timing import Row, clock, describe, row
from burgers_rl.envs.core import DRAW_AHEAD
from burgers_rl.envs.gym import BurgersVectorEnv
from burgers_rl.envs.vec import BurgersEnv


def _step_time(face: Any, count: int, seconds: float, **options: Any) -> float:
    """Seconds per batched step. One repeat spans all the episodes that one draw of cases feeds."""
    env = face(count, task="book", **options)
    env.reset()
    task = env.task
    actions = np.full((count, task.action_size), 0.1, np.float32)
    episodes = max(1, DRAW_AHEAD // (count * task.domain.size))
    calls = episodes * (task.step_count + (face is BurgersVectorEnv))  # its reset takes a call

    def play() -> None:
        for _ in range(calls):
            env.step(actions)

    return clock(play, seconds, warm_up=False) / (episodes * task.step_count)


def measure(seconds: float) -> Iterator[Row]:
    sizes = [(BurgersEnv, count, (32,)) for count in (10, 100, 1000)] + [(BurgersEnv, 10, (32, 32))]
    for face, count, cells in [
        *sizes,
        (BurgersVectorEnv, 100, (32,)),
        (BurgersVectorEnv, 10, (32, 32)),
    ]:
        ours, theirs = (
            _step_time(face, count, seconds, cells=cells, backend=backend)
            for backend in ("torch", "phiflow")
        )
        yield row(face.__name__, describe(count, cells), "steps", count, ours, "phiflow", theirs)
    # A ratio of 1 or more means that the cost grows no faster than the size.
    usual = 10 * _step_time(BurgersEnv, 1000, seconds)
    for size, count, options in (
        ("10000 x 32", 10_000, {}),
        ("1000 x 320", 1000, {"cells": 320, "length": 10}),
        ("10 substeps", 1000, {"diffusion_substeps": 10}),
    ):
        ours = _step_time(BurgersEnv, count, seconds, **options)
        yield row("BurgersEnv, ten times", size, "steps", count, ours, "10 x (1000 x 32)", usual)
