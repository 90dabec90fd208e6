"""Starting or resuming a run."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from burgers_rl import learners
from burgers_rl.api.resolving import resolve, source_of
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import pick
from burgers_rl.experiment import process
from burgers_rl.experiment.config import Config, ConfigLike, for_learner, given_keys
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.experiment.loop import Inheritance, Progress, Trainer
from burgers_rl.learners import format1
from burgers_rl.rollouts import Controller, recording
from burgers_rl.targets.lookup import find_target


def _teacher(config: Config) -> Controller | recording.Recording | None:
    default = learners.find(config.run.algo).default_teacher
    name = config.run.teacher or default
    if name is None:
        return None
    if default is None:
        raise UserError(f"{config.run.algo} has no use for a teacher")
    if not recording.is_recording(name):
        target = find_target(name).for_task(config.task)
        target.require_task(config.task, "a teacher must know this task")
        return target.build(config.task, process.find_device(config.run.device))
    recorded = recording.load(name, config.task)
    config.task.require_same(recorded.task, name, "a teacher must know this task")
    return recorded


def _inheritance(name: str, config: Config) -> Inheritance:
    source, policy = source_of(name, config.task)
    ours = config.to_dict()
    for key in ("network", "widths"):
        if (theirs := policy["config"].get(key, learners.Settings.network)) != ours[key]:
            raise UserError(f"{name} has {key} {theirs}; set the same {key} here")
    seen = source.folder.seen_cases() if source.folder else {}
    return Inheritance(
        dict(policy["weights"]), format1.uses(policy["uses"], policy["config"]), seen
    )


def _refuse_idle(learner: learners.Learner, config: Config, given: Mapping[str, Any]) -> None:
    """A config file, such as a run's own, may list an idle key at its default."""
    asked, listed = (
        for_learner({**given, "algo": config.run.algo}),
        getattr(given, "from_config", ()),
    )
    for key, circumstance in pick(learner.idle_keys(), asked).items():
        tuned = Config.from_dict({"task": config.task, "algo": config.run.algo}).settings
        defaults = getattr(tuned, key), getattr(type(tuned), key)
        if key not in (listed or ()) or getattr(config.settings, key) not in defaults:
            raise UserError(f"{key} has no effect {circumstance}; leave it out")


def build_trainer(run: PathLike, given: Mapping[str, Any], trust: Any = ()) -> Trainer:
    folder = ExperimentFolder(run)
    with plugins.trusting(trust, given):
        config = resolve(folder, given)
        source = config.run.start_from
        start = partial(_inheritance, source, config) if source else None
        trainer = Trainer(folder, config, _teacher(config), start)
    if not folder.is_run:
        _refuse_idle(trainer.learner, config, given)
    return trainer


@contextmanager
def progress_bar(name: str, show: bool) -> Iterator[Callable[[Progress], None]]:
    """On stderr. Outside a terminal it prints seldom, to keep log files short."""
    bars: list[tqdm[Any]] = []

    def watch(progress: Progress) -> None:
        if not show:
            return
        row = progress.rows[-1]
        ratio = f" ({row['val_cost_ratio']:.3f} x best)" if "val_cost_ratio" in row else ""
        text = f"{progress.steps:,} steps, validation cost {row['val_cost']:,.4g}{ratio}"
        fraction = min(progress.fraction, 1 - 1e-9)  # tqdm warns if round-off exceeds the total
        if not bars:
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            pause = 0.3 if sys.stderr.isatty() else 10
            bars.append(
                tqdm(
                    desc=name, total=1, initial=fraction, bar_format=layout, postfix=text,
                    mininterval=pause, miniters=0, smoothing=0,
                )
            )  # fmt: skip
        bars[0].set_postfix_str(text, refresh=False)
        bars[0].update(max(0, fraction - bars[0].n))

    try:
        yield watch
    finally:
        for bar in bars:
            bar.close()


def train(
    run: PathLike,
    config: ConfigLike = None,
    *,
    progress: bool = True,
    started: float | None = None,
    trust: Any = (),
    **overrides: Any,
) -> Progress:
    """Train in the folder `run` until its total budget is used; an existing run resumes.

    `overrides` are config keys, such as `task`, `algo`, `seed`, `minutes` or `steps`.
    `started` is the `time.monotonic()` from which the budget's wall time counts. `trust` lists
    the modules from which a stored run may load its code.
    """
    started = process.get_budget_time() - (0 if started is None else time.monotonic() - started)
    given = given_keys(config, overrides)
    with process.joined_workers(str(given.get("device", "cpu"))):
        trainer = build_trainer(run, given, trust)
        with progress_bar(str(run), progress) as watch:
            return trainer.train(started=started, watch=watch)
