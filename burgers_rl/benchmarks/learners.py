"""Each learner's pace beside stock PPO. Steps are not progress: docs/results.md has that."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from burgers_rl import learners
from burgers_rl.benchmarks.timing import Row, clock, describe, row
from burgers_rl.experiment.config import Config
from burgers_rl.physics import Domain
from burgers_rl.rollouts.references import GroundTruth
from burgers_rl.task import Cases, Task


def _timed(name: str, task: Task, seconds: float, **settings: Any) -> tuple[Any, float]:
    """The learner, and the seconds that one `advance` takes."""
    kind = learners.find(name)
    chosen = Config.from_dict({"task": task, "algo": name, **settings}).settings
    teacher = GroundTruth(task) if kind.default_teacher else None
    setup = learners.Setup(task, chosen, partial(Cases.draw, task), teacher=teacher)
    learner = kind(setup)
    work = partial(learner.advance, 1.0, np.random.default_rng(0))
    return learner, clock(work, seconds, warm_up=name != "stock-ppo")


def measure(seconds: float) -> Iterator[Row]:
    plane = Task(Domain((32, 32)))
    for task, names, for_stock in (
        (Task(), [name for name in learners.BUILT_IN if name != "stock-ppo"], {}),
        (plane, ["ppo", "diffphys"], {"n_envs": 2, "steps_per_rollout": 32, "batch_size": 64}),
    ):
        stock, stock_time = _timed("stock-ppo", task, seconds, **for_stock)
        for name in names:
            learner, ours = _timed(name, task, seconds)
            unit, count, theirs = "steps", learner.rollout_steps, stock.rollout_steps
            if name in ("bc", "dynamics"):  # they mostly fit stored data, and take no steps
                unit, theirs = "samples fitted", theirs * stock.settings.n_epochs
            if name == "dynamics":
                count = learner.settings.gradient_steps * learner.settings.batch_size
            size = describe(learner.settings.n_envs, task.domain.cells)
            theirs = stock_time * count / theirs
            yield row(f"train {name}", size, unit, count, ours, "stock PPO", theirs)
