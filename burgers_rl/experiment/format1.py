"""Runs and sweeps of format 1, whose default was the book's task and which had no scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from burgers_rl.base import plugins
from burgers_rl.base.settings import parse_range, pick
from burgers_rl.experiment.config import SCALE_KEYS, Config, RunSettings, task_keys
from burgers_rl.learners import format1 as learners_format1
from burgers_rl.task import Task, named, sets
from burgers_rl.task.task import DERIVED, FORMAT_1_DEFAULTS


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config of any format, in today's."""
    return dict.fromkeys(SCALE_KEYS, 1.0) | learners_format1.config(dict(config))


def run_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 does not say which keys a config file gave, so only these are taken on trust."""
    return pick(config, RunSettings.config_keys())


def task_meant(
    keys: Mapping[str, Any], data: str | None, stored: Task | None = None, in_file: bool = True
) -> Task:
    """The task that `keys` describe to a run or a sweep of format 1.

    The configs in experiments/ now name a task whose keys they used to list, so a name in a file
    leaves the scheme as it was.
    """
    left_out, name = dict(FORMAT_1_DEFAULTS), keys.get("task")
    if name:
        left_out = (
            pick(stored.to_dict(), DERIVED) if stored else pick(FORMAT_1_DEFAULTS, ["max_force"])
        )
        left_out["scheme"] = "reference" if in_file and name != "default" else Task().scheme
        left_out |= task_keys(named.keys(name))
    elif recorded := sets.task_of(data):
        left_out = recorded.to_dict()
    meant = left_out | {key: value for key, value in keys.items() if value is not None}
    with plugins.trusting(given=keys):
        return Task.stored(meant).changed(pick(keys, ["backend"]))


def whole_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a trial that a sweep of format 1 has yet to start."""
    keys = task_keys(values)
    rest = {key: value for key, value in upgraded(values).items() if key not in keys}
    task = task_meant(keys, values.get("data_path"))
    for name in plugins.find_names(task.to_dict()):
        plugins.require_trust(name)  # it may be the data's, and a trial trusts its whole config
    return Config.from_dict(rest | {"task": task}, tuned=False).to_dict()


def standard_marks(config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The standard cases that a run saw. Its own hashes of them hang on their last bits."""
    if config.get("data_path") not in (None, sets.FIXED_NAME):
        return {}
    identities = sets.standard_identities(Task.stored(config))
    spans = (config.get(f"{k}_range", range(sets.FIXED_COUNT)) for k in ("val", "test", "train"))
    validated, tested, pool = (identities[x.start : x.stop] for x in map(parse_range, spans))
    trained = np.setdiff1d(pool, [*validated, *tested, *identities[sets.TEST_RANGE]])
    return {"validated": validated, "trained": trained if "data_path" in config else trained[:0]}
