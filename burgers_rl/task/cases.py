"""Initial states with their goals."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burgers_rl.base import files, plugins
from burgers_rl.base.errors import NonFiniteError, UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.base.streams import Stream, generator
from burgers_rl.physics.global_random import SEED_LIMIT, call_with_case_seeds
from burgers_rl.task import casefile
from burgers_rl.task.samplers import sample
from burgers_rl.task.simulator import pushed
from burgers_rl.task.task import Task, as_task

MAX_CASES = 1_000_000
DRAW_BATCH = 2**17  # values simulated at once, which keeps the work in the CPU's cache
DRAWN = ("initial", "goal", "force", "viscosity")  # what a sampler may return
REACHED = 1e-3  # a ground truth may miss by this share of the way from the start to the goal


@dataclass(frozen=True, eq=False)
class Cases:
    """Cases of one task, as float32 arrays.

    `initial` and `goal` are (cases, *field_shape). `force`, the ground truth, is shaped like
    them or is (cases, step_count, *field_shape). `force` and `best_cost` hold only under `task`.
    """

    initial: np.ndarray
    goal: np.ndarray
    force: np.ndarray | None = None
    best_cost: np.ndarray | None = None
    task: Task = field(default_factory=Task)
    index: np.ndarray | None = None  # each case's number in the set that it was taken from
    viscosity: np.ndarray | None = None  # per case, if the task has a range
    identity: np.ndarray | None = None  # of drawn cases; see `identities`
    source: str = "given cases"  # for tables

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", as_task(self.task))
        for name, array in casefile.tidy(self.arrays(), self.task).items():
            object.__setattr__(self, name, array)
        check_count(len(self), self.task)
        if isinstance(span := self.task.viscosity, tuple) and self.viscosity is None:
            drawn = span[0] * (span[1] / span[0]) ** (self.keys() / 2**63)  # log-uniform
            object.__setattr__(self, "viscosity", drawn.astype(np.float32))

    def __len__(self) -> int:
        return len(self.initial)

    def __getitem__(self, which: int | slice | range | np.ndarray) -> Cases:
        if isinstance(which, int | np.integer):
            which = range(which, which + 1)
        if isinstance(which, range):
            if which.start < 0 or which.stop > len(self):
                raise UserError(
                    f"range {which.start}:{which.stop} is outside the set of {len(self)} cases"
                )
            which = slice(which.start, which.stop, which.step)
        parts: dict[str, Any] = {name: array[which] for name, array in self.arrays().items()}
        return replace(self, **parts, index=self.numbers[which])

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(len(self)) if self.index is None else self.index

    def arrays(self) -> dict[str, np.ndarray]:
        present = {name: getattr(self, name) for name in casefile.ARRAYS}
        return {name: array for name, array in present.items() if array is not None}

    def force_at(self, step_index: int) -> np.ndarray:
        if self.force is None:
            raise make_missing_force_error(self.task)
        return self.force if self.force.ndim == self.goal.ndim else self.force[:, step_index]

    def under(self, task: Task) -> Cases:
        """The same starts and goals for `task`, without what held only under the old one."""
        if task is self.task:
            return self
        if task == self.task and (task.clip_force == self.task.clip_force or self._fits_bound()):
            return replace(self, task=task)  # it may have another backend, or trusted code
        viscosity = self.viscosity if task.viscosity == self.task.viscosity else None
        return replace(self, force=None, best_cost=None, task=task, viscosity=viscosity)

    def _fits_bound(self) -> bool:
        """Whether `force` and `best_cost` hold both with and without clipping at `max_force`."""
        bound = self.task.max_force
        if self.force is not None and abs(self.force).max() >= bound:
            return False
        # The effort of one action at the bound is a lower bound on the cost of its plan.
        return self.best_cost is None or self.best_cost.max() < self.task.effort_weight * bound**2

    def fingerprints(self) -> np.ndarray:
        """A 63-bit hash of each case's contents, which finds its copies wherever they are."""
        digests = b"".join(
            hashlib.blake2b(initial.tobytes() + goal.tobytes(), digest_size=8).digest()
            for initial, goal in zip(self.initial, self.goal, strict=True)
        )
        return (np.frombuffer(digests, "<u8") >> 1).astype(np.int64)

    def keys(self) -> np.ndarray:
        """What seeds each case's noise: its identity if it was drawn, else its contents."""
        return self.fingerprints() if self.identity is None else self.identity

    def marks(self) -> np.ndarray:
        """All the hashes by which `among` recognises these cases."""
        return np.union1d(self.fingerprints(), self.keys())

    def among(self, marks: np.ndarray) -> np.ndarray:
        return np.isin(self.fingerprints(), marks) | np.isin(self.keys(), marks)

    @classmethod
    def join(cls, parts: list[Cases]) -> Cases:
        each = [part.arrays() for part in parts]
        names = [name for name in each[0] if all(name in arrays for arrays in each)]
        arrays: dict[str, Any] = {key: np.concatenate([a[key] for a in each]) for key in names}
        numbered = all(part.index is not None for part in parts)
        index = np.concatenate([part.numbers for part in parts]) if numbered else None
        return cls(**arrays, task=parts[0].task, index=index, source=parts[0].source)

    @classmethod
    def draw(
        cls,
        task: Task | str,
        count: int,
        seed: int | np.random.Generator = 0,
        *,
        rows: slice | None = None,
    ) -> Cases:
        """New cases from the task's sampler. A number seeds the stream of `generate`.

        `rows` selects among the `count` cases before their goals are simulated.
        """
        task = as_task(task)
        check_count(count, task)
        rng = seed if isinstance(seed, np.random.Generator) else generator(Stream.GENERATE, seed)
        identity, drawn = identities(task, count, rng), dict(sample(task, count, rng))
        if strange := [key for key in drawn if key not in DRAWN]:
            raise unknown(f"key from {task.sampler}:", str(strange[0]), DRAWN)
        goal, force = drawn.get("goal"), drawn.get("force")
        if goal is None and force is None:
            raise UserError(f"{task.sampler} returned neither 'goal' nor 'force'")
        drawn["goal"] = drawn["initial"] if goal is None else goal
        if (found := len(casefile.tidy(drawn, task)["initial"])) != count:
            raise UserError(f"{task.sampler} returned {found} cases, not {count}")
        cases = cls(**drawn, task=task, identity=identity, source="freshly drawn cases")
        if rows is not None:
            cases = cases[rows]
        if goal is None:
            return cases._with_reachable_goals()
        if force is not None and not cases._is_ground_truth():
            raise UserError(f"the 'force' from {task.sampler} does not lead to its 'goal'")
        return cases

    def _through_actuators(self, replay: bool) -> np.ndarray:
        """The force as the task's actuation can give it."""
        actuation, wanted = self.task.actuation, torch.tensor(self.force)
        flat = wanted.reshape(-1, *self.task.field_shape)
        actions = actuation.replay(flat) if replay else actuation.actions(flat)
        return actuation.drive(actions).force.reshape(wanted.shape).numpy()

    def _with_reachable_goals(self) -> Cases:
        """Make the goal the state that the force leads to. Boundary control has no force."""
        force = self._through_actuators(replay=False) if self.task.actuation.pushes else None
        goal = self.end(self.force if force is None else force)
        if not np.isfinite(goal).all():
            raise NonFiniteError("the ground truth blew up; raise diffusion_substeps or viscosity")
        return replace(self, goal=goal, force=force)

    def _is_ground_truth(self) -> bool:
        if not self.task.actuation.pushes:
            return False
        miss = self.end(self._through_actuators(replay=True)).astype(float) - self.goal
        moved, size = np.linalg.norm(self.goal - self.initial), np.linalg.norm(self.goal)
        return bool(np.linalg.norm(miss) <= REACHED * moved + 1e-5 * size)

    def end(self, force: Any) -> np.ndarray:
        """Where a force, shaped as the ground truth may be, leads each case without noise."""
        size = max(1, DRAW_BATCH // self.initial[0].size)
        ends: list[torch.Tensor] = []

        def simulate_rows(batch: slice, rows: slice = slice(None)) -> tuple[torch.Tensor, ...]:
            initial = self.initial[batch][rows]
            viscosity = None if self.viscosity is None else self.viscosity[batch][rows]
            return tuple(deque(pushed(self.task, initial, force[batch][rows], viscosity), maxlen=1))

        seeds = (self.keys() % SEED_LIMIT).tolist() if self.task.cost.has_user_code else None
        for batch in (slice(start, start + size) for start in range(0, len(self), size)):
            simulate = partial(simulate_rows, batch)
            ends += call_with_case_seeds(simulate, seeds[batch]) if seeds else simulate()
        return torch.cat(ends).numpy()

    @classmethod
    def load(
        cls,
        path: PathLike,
        task: Task | str | None = None,
        *,
        trust: Any = (),
        usual: Task | None = None,
        strict: bool = True,
    ) -> Cases:
        """Read a case file or a phiflow 1.x scene folder, under `task` or else its own.

        A file that records none is tried under `usual`, the default task, the book's and the
        `conservative` scheme, until
        its force reaches its goals. If it never does, that is refused, or dropped unless `strict`.
        Arrays that are named like task keys set those keys, and unknown arrays are rejected; a run
        that has already accepted the file skips both with `strict=False`.
        """
        chosen, book = task and as_task(task), Task.named("book")
        split = Task(scheme="conservative")
        with plugins.trusting(trust):
            arrays, made_under = casefile.read(path, chosen or None)
            file_keys = casefile.read_task_keys(path) if strict else {}
        if strict:
            casefile.reject_unknown_arrays(path)

        def under(own: Task, *without: str) -> Cases:
            kept = {name: array for name, array in arrays.items() if name not in without}
            # A single viscosity is in the task by now.
            viscosity = None if isinstance(own.viscosity, tuple) else kept.pop("viscosity", None)
            cases = cls(**kept, task=own, source=Path(path).name)
            if strict and viscosity is not None and viscosity.size not in (1, len(cases)):
                raise UserError(
                    f"'viscosity' has shape {viscosity.shape}; expected ({len(cases)},)"
                )
            return cases

        try:
            if made_under:
                cases = under(casefile.apply_task_keys(file_keys, made_under, fixed=file_keys))
                return cases.under(chosen) if chosen and not Path(path).is_dir() else cases
            tried = [chosen] if chosen else [*dict.fromkeys([usual or Task(), Task(), book, split])]
            for k, candidate in enumerate(tried):
                try:
                    option = casefile.apply_task_keys(
                        file_keys, candidate, candidate.given if chosen else ()
                    )
                except UserError:
                    if not k:
                        raise
                    continue  # such as `book` with a viscosity per case
                tried[k] = option
                if k and option.field_shape != tried[0].field_shape:
                    continue
                cases = under(option, *["best_cost"] * (not strict and option != book))
                if cases.force is None or cases._is_ground_truth():
                    cases._reject_unverifiable_best_cost(file_keys)
                    return cases
            if strict:
                raise UserError(
                    f"its force does not lead to its goals under the task {tried[0].describe()}. "
                    "Give the task that made it (files for the book's scheme need --task book), "
                    "or leave the force out"
                )
        except UserError as error:
            if strict or made_under:
                raise UserError(f"{path}: {error}") from None
        return under(chosen or usual or Task(), "force", "best_cost")

    def _reject_unverifiable_best_cost(self, file_keys: dict[str, Any]) -> None:
        """A plain file's `best_cost` is for the default cost and actuation, or the file's keys."""
        if self.best_cost is None:
            return
        task = self.task
        for part in (task.cost, task.actuation):
            for key in part.config_keys():
                is_given = key in task.given and getattr(task, key) != getattr(type(part), key)
                if is_given and key not in file_keys:
                    raise UserError(
                        f"it does not say that its 'best_cost' holds for this task's {key}; add "
                        f"{key} to the file, record the task with Cases.save, or drop 'best_cost'"
                    )

    def save(self, path: PathLike, force: bool = False) -> None:
        files.refuse_existing(path, force)
        record = json.dumps({"format": casefile.FORMAT, "task": self.task.to_dict()})
        content: dict[str, Any] = self.arrays() | {"task": np.array(record)}
        with files.replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **content)


def identities(task: Task, count: int, rng: np.random.Generator) -> np.ndarray:
    """A 63-bit number for each case that `rng` is about to draw.

    A hash of the contents would not do: the last bit of a computed field differs between CPUs.
    """
    recipe = rng.bit_generator.state, str(task.sampler), task.cells, task.amplitude, task.bumps
    digest = hashlib.shake_128(repr(recipe).encode()).digest(8 * count)
    return (np.frombuffer(digest, "<u8") >> 1).astype(np.int64)


def make_missing_force_error(task: Task) -> UserError:
    return UserError(
        "ground-truth needs cases with a force that was made under this task, and these have none "
        f"(sampler = '{task.sampler}', control = '{task.control}')"
    )


def check_count(count: int, task: Task) -> None:
    if not 1 <= count <= MAX_CASES:
        raise UserError(f"the number of cases must be between 1 and {MAX_CASES:,}, not {count:,}")
    task.check_size(count, "cases")
