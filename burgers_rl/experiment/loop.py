"""The one training loop: budget, validation, logs, checkpoints and signals."""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from burgers_rl import learners
from burgers_rl.base.errors import NonFiniteError, UserError
from burgers_rl.base.settings import pick
from burgers_rl.base.streams import Stream, generator
from burgers_rl.experiment import format1, policies, process
from burgers_rl.experiment.config import (
    DEFAULT_MINUTES,
    Config,
    find_local_keys,
    refuse_contradiction,
)
from burgers_rl.experiment.data import RunData, united
from burgers_rl.experiment.folder import ExperimentFolder, versions
from burgers_rl.experiment.logs import Row
from burgers_rl.rollouts import Controller, batches, rollout
from burgers_rl.rollouts.recording import Recording
from burgers_rl.rollouts.yardstick import objection
from burgers_rl.task import sets
from burgers_rl.task.scales import Scales

SAVE_SECONDS = 15


@dataclass
class Progress:
    """How far a run has come. With the learner's state, this is the checkpoint."""

    rollouts: int = 0
    steps: int = 0
    seconds: float = 0.0
    overhead: float = 0.0  # the seconds of those that went to validation, logs and saves
    segments: list[dict[str, Any]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    best: dict[str, Any] | None = None
    inherited_uses: str = ""  # those of the policy that it started from

    def __repr__(self) -> str:
        best = f", best validation cost {self.best['val_cost']:,.5g}" if self.best else ""
        return f"Progress({self.steps:,} steps in {self.seconds:.0f} s{best})"

    def used(self, unit: str) -> float:
        return self.steps if unit == "steps" else self.seconds / 60

    @property
    def fraction(self) -> float:
        """Of the present budget."""
        segment = self.segments[-1]
        return min(1, self.used(segment["unit"]) / segment["end"]) if segment["end"] else 1

    @property
    def remaining(self) -> float:
        """The schedule: it falls linearly to zero over each segment.

        A later segment starts from the root of its share of the whole budget, so a short
        extension polishes the policy and a long one trains nearly afresh.
        """
        segment = self.segments[-1]
        left = segment["end"] - self.used(segment["unit"])
        return max(0, left) / math.sqrt((segment["end"] - segment["start"]) * segment["end"])


class Inheritance(NamedTuple):
    """What `start_from` brings, besides settings."""

    weights: dict[str, torch.Tensor]
    uses: str
    seen: dict[str, np.ndarray]


class Trainer:
    """Builds a learner from a config and trains it in a folder, new or existing."""

    def __init__(
        self,
        folder: ExperimentFolder,
        config: Config,
        teacher: Controller | Recording | None = None,
        start: Callable[[], Inheritance] | None = None,
    ) -> None:
        self.folder, self.config = folder, config
        self.device = process.find_device(config.run.device)
        self.rank, workers = process.workers()
        kind = learners.find(config.run.algo)
        if workers > 1 and not kind.parallel:
            raise UserError(f"{config.run.algo} cannot be shared between torchrun's workers")
        self.data = RunData(config, strict=not folder.is_run)
        run = config.run
        derived = Scales() if run.field_scale and run.force_scale else self.data.scales()
        scales = Scales(run.field_scale or derived.field, run.force_scale or derived.force)
        run = replace(run, field_scale=scales.field, force_scale=scales.force)
        self.config = replace(config, run=run)
        if isinstance(teacher, Recording):
            self.data.adopt(teacher)
        setup = learners.Setup(
            config.task,
            config.settings,
            self.data.draw,
            self.device,
            teacher,
            workers,
            scales,
        )
        with process.borrowed(config.run.threads):
            process.seed_globals(generator(Stream.WEIGHTS, config.run.seed), self.device)
            self.learner = kind(setup)
        self.progress, self._seen = Progress(), self.data.seen()
        if start and (not folder.is_run or folder.state() is None):
            weights, self.progress.inherited_uses, seen = start()
            self.learner.start_from(weights)
            self._seen = united(self._seen, seen)

    def train(
        self,
        rollouts: int | None = None,
        save_every: int | None = None,
        started: float | None = None,
        watch: Callable[[Progress], None] = lambda progress: None,
    ) -> Progress:
        """Train until the config's budget is used, or for `rollouts` more rollouts.

        `started` is the `process.get_budget_time()` from which this start's wall time counts.
        """
        started = process.get_budget_time() if started is None else started
        process.keep_freed_memory()
        with ExitStack() as stack:
            signals = stack.enter_context(process.deferred_signals())
            stack.enter_context(process.set_thread_count(self.config.run.threads))
            if self.rank == 0:
                stack.enter_context(self.folder.locked())
                with process.acquire_generators():
                    self._open(rollouts)
            process.agree(0)
            if self.rank:
                self._restore()
            self._epoch = started - self.progress.seconds
            try:
                self._run(signals, save_every, watch)
            except NonFiniteError as error:
                raise NonFiniteError(
                    f"training stopped at step {self.progress.steps:,}: {error}. "
                    f"The last good checkpoint is kept in {self.folder.path}."
                ) from error
        return self.progress

    def _open(self, rollouts: int | None) -> None:
        folder, config = self.folder, self.config.to_dict()
        if folder.is_run:
            record = folder.record()
            refuse_contradiction(format1.upgraded(record["config"]), config, folder.path)
            if record["config"].get("data_path") == sets.FIXED_NAME:
                record["inputs"]["data"] = sets.FIXED_NAME  # format 1 hashed computed fields
            for name in record["inputs"].keys() | self.data.inputs.keys():
                if record["inputs"].get(name) != self.data.inputs.get(name):
                    raise UserError(
                        f"the {name} differs from the {name} that {folder.path} began with"
                    )
        resumed = folder.is_run and self._restore()
        if not folder.is_run:
            folder.create(config, self.data.inputs, self.config.origins)
        self._set_budget(rollouts)
        folder.describe(self.config.to_dict(), self._seen)
        if not resumed:
            self._validate({})
        self._save()

    def _restore(self) -> bool:
        if (state := self.folder.state()) is None:
            return False
        self.learner.load_state_dict(state["learner"])
        state["rows"] = json.loads(state["rows"])
        self.progress = Progress(**pick(state, vars(Progress())))
        if best := self.progress.best:
            best |= self._shareable(best["config"])
        return True

    def _set_budget(self, rollouts: int | None) -> None:
        progress, run = self.progress, self.config.run
        end: float
        if rollouts:
            unit, end = "steps", progress.steps + rollouts * self.learner.rollout_steps
        elif run.steps is not None:
            unit, end = "steps", run.steps
        else:
            unit, end = "minutes", run.minutes or DEFAULT_MINUTES
        segment = progress.segments[-1] if progress.segments else {}
        start = progress.used(unit)
        if (unit, end) != (segment.get("unit"), segment.get("end")) and (
            end > start or not segment
        ):
            segment = {"unit": unit, "start": start, "end": end, "versions": versions()}
            progress.segments.append(segment)
        self._idle = rollouts == 0 or end <= start
        budget: dict[str, Any] = {"minutes": None, "steps": None, segment["unit"]: segment["end"]}
        self.config = replace(self.config, run=replace(run, **budget))

    def _run(
        self, signals: list[int], save_every: int | None, watch: Callable[[Progress], None]
    ) -> None:
        progress, learner = self.progress, self.learner
        every, last_save = self.config.settings.validate_every, process.get_budget_time()
        (finished,) = process.agree(self.rank == 0 and self._idle)
        stop = 0.0
        while not (finished or stop):
            with process.acquire_generators():  # per rollout, so trainers in threads alternate
                rng = generator(Stream.TRAIN, self.config.run.seed, progress.rollouts, self.rank)
                process.seed_globals(rng, self.device)
                results = learner.advance(progress.remaining, rng)
                metrics = {name: float(value) for name, value in results.items()}
                if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
                    raise NonFiniteError(f"{broken[0]} turned non-finite")
                before = progress.steps
                progress.rollouts += 1
                progress.steps += learner.rollout_steps
                now = process.get_budget_time()
                # Rank 0's clock: that of the others runs on while they wait for it to compile.
                seconds = 0 if self.rank else now - self._epoch
                progress.seconds, stop = process.agree(seconds, bool(signals))
                finished = progress.fraction >= 1
                if self.rank:
                    continue
                if finished or progress.steps // every > before // every:
                    self._validate(metrics)
                asked = save_every and progress.rollouts % save_every == 0
                if finished or stop or asked or now - last_save > SAVE_SECONDS:
                    self._save()
                    last_save = now
                progress.overhead += process.get_budget_time() - now
            watch(progress)

    def _validate(self, metrics: Row) -> None:
        progress, cases = self.progress, self.data.validation
        controller = self.learner.controller()
        scores = [rollout(cases.task, b, controller, self.device).metrics() for b in batches(cases)]
        mean = {
            key: torch.cat([s[key] for s in scores]).double().mean().item() for key in scores[0]
        }
        row: Row = {"steps": progress.steps, "rollouts": progress.rollouts}
        row |= {"seconds": round(progress.seconds, 3), "val_cost": mean["cost"]}
        costs = torch.cat([s["cost"] for s in scores]).cpu().numpy()
        if cases.best_cost is not None and not objection(cases, [("the policy", costs)]):
            row["val_cost_ratio"] = mean["cost"] / float(cases.best_cost.mean(dtype=float))
        row |= {"val_set_forces": mean["forces"], "val_final_mse": mean["final_mse"]}
        progress.rows.append(row | metrics)
        if progress.best is None or mean["cost"] < progress.best["val_cost"]:
            progress.best = self._policy(val_cost=mean["cost"])

    def _policy(self, **facts: float) -> dict[str, Any]:
        policy = policies.pack(self.learner, {}, steps=self.progress.steps, **facts)
        if inherited := self.progress.inherited_uses:
            policy["uses"] += f"; it started from a policy that may use {inherited}"
        return policy | self._shareable(self.config.to_dict())

    def _shareable(self, config: dict[str, Any]) -> dict[str, Any]:
        """A policy's file is made for sharing, so it knows its data by the hash, not the path."""
        local = find_local_keys(config)
        kept = {key: value for key, value in config.items() if key not in local}
        return {"config": kept, "data": self.data.inputs.get("data")}

    def _save(self) -> None:
        state = vars(self.progress) | {"rows": json.dumps(self.progress.rows)}
        self.folder.save(state | {"learner": self.learner.state_dict(), "latest": self._policy()})
