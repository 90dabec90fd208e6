"""The cases that are used when the user brings none, and the task of those that they bring."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import pick
from burgers_rl.base.streams import Stream, generator
from burgers_rl.task import casefile
from burgers_rl.task.cases import Cases, identities
from burgers_rl.task.sampling import SAMPLERS
from burgers_rl.task.task import Task

FOLDER = Path(__file__).parents[1] / "assets" / "cases"
# The default task has shipped cases and a policy under these schemes, in files of these names.
ASSET_NAMES = {"muscl": "default", "reference": "book", "conservative": "conservative"}
FIXED_NAME = "fixed-set"  # stands for the built-in cases wherever a data path is asked for
FIXED_COUNT = 1000
TEST_RANGE, VAL_RANGE = range(100), range(100, 200)
_BLOCKS = {
    Stream.TEST: TEST_RANGE,
    Stream.VALIDATION: VAL_RANGE,
    Stream.FIXED_SET: range(VAL_RANGE.stop, FIXED_COUNT),
}


def builtin(task: Task, which: range) -> Cases:
    """A range of the task's 1000 standard cases: test 0:100, validation 100:200, then the rest.

    They come from reserved streams, which no typed seed reaches.
    """
    name = ASSET_NAMES[task.scheme] if task == _get_default_task(task.scheme) else None
    cases = Cases.load(FOLDER / f"{name}.npz", task)[which] if name else draw_standard(task, which)
    return replace(cases, source="the standard set")


@cache
def _get_default_task(scheme: str) -> Task | None:
    return Task(scheme=scheme) if scheme in ASSET_NAMES else None


def draw_standard(task: Task, which: range = range(FIXED_COUNT)) -> Cases:
    """Simulate only the cases in `which`."""
    if which.stop > FIXED_COUNT:
        raise UserError(
            f"range {which.start}:{which.stop} is outside the set of {FIXED_COUNT} cases"
        )
    parts = []
    for stream, block in _BLOCKS.items():
        start = max(which.start, block.start) - block.start
        stop = min(which.stop, block.stop) - block.start
        if start < stop:
            # Only of a built-in sampler is a smaller draw known to be a prefix of a larger one.
            count = stop if task.sampler in SAMPLERS else len(block)
            parts.append(Cases.draw(task, count, generator(stream), rows=slice(start, stop)))
    return replace(Cases.join(parts), index=np.array(which))


def standard_identities(task: Task) -> np.ndarray:
    """Those of the standard cases, without drawing them."""
    return np.concatenate([identities(task, len(b), generator(s)) for s, b in _BLOCKS.items()])


def is_builtin(path: PathLike) -> bool:
    return path == FIXED_NAME and not Path(path).exists()


def task_of(path: PathLike | None) -> Task | None:
    """The task that the data at `path` records, if any."""
    return None if path is None or is_builtin(path) else casefile.recorded_task(path)


def task_for(path: PathLike | None, keys: Mapping[str, Any], usual: Task | None = None) -> Task:
    """The task that the user's `keys` mean beside the data at `path`.

    They apply to the data's own task, else to `usual` or the default one with the file's keys.
    """
    base = task_of(path)
    if path is not None and Path(path).is_dir():
        if keys.get("task") == "default" and not keys.get("scheme"):
            raise UserError(f"{path} holds phiflow's scenes, which need the task book, not default")
        return casefile.scene_task(
            (usual if usual and usual.scheme == "reference" else Task()).changed(keys)
        )
    if base is not None or path is None or is_builtin(path):
        return (base or usual or Task()).changed(keys)
    if not keys:
        return Cases.load(path, usual=usual).task
    base = (usual or Task()).changed(pick(keys, ["task"]))
    file_keys = casefile.select_task_keys(casefile.read_task_keys(path), base)
    return (usual or Task()).changed(file_keys | dict(keys))  # `Cases.load` rejects a conflict


def load(path: PathLike, task: Task, strict: bool = True) -> Cases:
    if is_builtin(path):
        return builtin(task, range(FIXED_COUNT))
    return Cases.load(path, task, strict=strict)
