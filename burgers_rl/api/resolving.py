"""From what the user gave to a run's whole config, be the run new or stored."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import pick, plain
from burgers_rl.experiment import format1, tuning
from burgers_rl.experiment.config import (
    DATA_KEYS,
    PATH_KEYS,
    SCALE_KEYS,
    Config,
    Given,
    RunSettings,
    for_learner,
    merge,
    refuse_contradiction,
    refuse_sampling,
    task_keys,
)
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.networks import symmetry
from burgers_rl.targets.lookup import Target, find_target
from burgers_rl.task import Task, sets

log = logging.getLogger("burgers_rl")


def resolve(folder: ExperimentFolder, given: Mapping[str, Any]) -> Config:
    folder.refuse_foreign()
    given = Given(plugins.mark_given(dict(given)), getattr(given, "from_config", None))
    RunSettings(**pick(given, ["algo", *PATH_KEYS]))  # their types, before anything is looked up
    for key in PATH_KEYS:  # so that any working folder can resume
        name = given.get(key)
        if isinstance(name, Path) or (isinstance(name, str) and Path(name).exists()):
            given[key] = str(Path(name).resolve())
    return _resumed(folder, given) if folder.is_run else _new(given)


def source_of(name: str, task: Task) -> tuple[Target, dict[str, Any]]:
    """The target that `start_from` names, and its policy."""
    source = find_target(name).for_task(task)
    if source.policy is None or source.policy["kind"] != "actor":
        raise UserError(f"start_from needs a run with an actor, which {name} is not")
    return source, source.policy


def _new(given: Given) -> Config:
    keys, usual = task_keys(given), None
    inherited: dict[str, Any] = {}
    if name := given.get("start_from"):
        shipped = find_target(name).shipped  # then the task picks the policy, else the reverse
        task = sets.task_for(given.get("data_path"), keys) if shipped else Task()
        source, policy = source_of(name, task)
        theirs, usual = format1.upgraded(policy["config"]), source.task
        inherited = {"network": "unet", "symmetric": False}  # older runs lack these keys
        inherited |= pick(theirs, [*SCALE_KEYS, "widths", *inherited])
        if "task" not in given and "data_path" not in given and source.data_path():
            inherited |= pick(theirs, DATA_KEYS) | {"data_path": source.data_path()}
    task = sets.task_for((inherited | given).get("data_path"), keys, usual)
    if inherited.get("symmetric"):  # its mirror images may not be this task's
        mirrors = {len(symmetry.mirrors(x.domain)) for x in (task, usual or task)}
        inherited["symmetric"] = tuning.mirrors_itself(task) and len(mirrors) == 1
    rest = {key: value for key, value in given.items() if key not in keys}
    inherited |= _fit_ranges(inherited | given, task)
    config = Config.from_dict(rest | {"task": task}, inherited)
    _check_data_keys(config, given)
    applied = for_learner(given | {"algo": config.run.algo}).keys()  # not other learners' tables
    from_config = applied & (given.from_config or set())
    flags = {*keys}
    if "task" not in from_config:  # a name, the data or start_from may have brought these
        flags |= {*task.given}
    origins = {"config": sorted(from_config), "flags": sorted(flags - from_config - {"task"})}
    return replace(config, origins=origins | {"task": keys.get("task")})


def _fit_ranges(values: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """Replacements for a default val_range or test_range that the user's data is too short for.

    Such a range equals the first given one of val_range, test_range and train_range. If none is
    given, both are the whole file.
    """
    path, names = values.get("data_path"), ("val_range", "test_range")
    missing = [name for name in names if name not in values]
    if not missing or path is None or sets.is_builtin(path):
        return {}
    case_count = len(sets.load(path, sets.task_of(path) or task, strict=False))
    algo = values.get("algo") or tuning.usual_algo(task) or RunSettings.algo
    defaults = RunSettings(**pick(tuning.suited(task, algo), names))
    if all(getattr(defaults, name).stop <= case_count for name in missing):
        return {}
    given_ranges = [values[name] for name in (*names, "train_range") if values.get(name)]
    replacement = given_ranges[0] if given_ranges else range(case_count)
    log.warning(
        "%s has only %d case(s), so %s = %s and scores are in-sample; to hold cases out, set "
        "disjoint val_range and test_range",
        *(path, case_count, " = ".join(missing), plain(replacement)),
    )
    return dict.fromkeys(missing, replacement)


def _check_data_keys(config: Config, given: Given) -> None:
    run, standard = config.run, config.run.data_path in (None, sets.FIXED_NAME)
    if standard and run.test_range.stop > sets.FIXED_COUNT:
        raise UserError(f"test_range is outside the set of {sets.FIXED_COUNT} standard cases")
    if run.fresh_cases and not run.data_path:
        raise UserError("fresh_cases has no effect without data_path")
    if not (standard or run.fresh_cases or "task" in given):
        refuse_sampling(given, config.task, sets.task_of(run.data_path) or Task())


def _resumed(folder: ExperimentFolder, given: Given) -> Config:
    """A key that is left out keeps its stored value, unless a config file used to give it."""
    record = folder.record()
    started_with, stored = map(format1.upgraded, (record["config"], folder.config()))
    stored.pop("device", None)  # a run moves between machines; a GPU is asked for each time
    origins, has_config = record.get("origins"), given.from_config is not None
    if origins and "max_force" in stored and "max_force" in origins["config"] + origins["flags"]:
        stored["clip_force"] = True  # older runs do not mark a given max_force
    dropped = (
        {*origins["config"]} - {"minutes", "steps", "threads"} if origins and has_config else ()
    )
    task = Task.stored(stored).changed(pick(stored, ["backend"]))
    kept = {k: v for k, v in stored.items() if k not in (*Task.config_keys(), *dropped)}
    algo = (kept | given).get("algo") or tuning.usual_algo(task) or RunSettings.algo
    if algo != started_with["algo"]:  # before its keys look unknown
        refuse_contradiction(started_with, {"algo": algo}, folder.path)
    asked = for_learner(given | {"algo": algo})
    keys = task_keys(asked)
    rest = {key: value for key, value in asked.items() if key not in keys}
    data = merge(kept, rest).get("data_path")
    if not has_config and "task" not in keys:
        # Format 1 stored keys that have no effect, and its old command may repeat them.
        same = [k for k, v in keys.items() if isinstance(v, int | float) and v == stored.get(k)]
        task = task.changed({k: v for k, v in keys.items() if k not in same})
    elif origins:
        renamed = "task" in keys and keys["task"] != origins["task"]
        # A later release may have other defaults for the scheme and the viscosity.
        pinned = {"scheme", "viscosity"}.difference(origins["config"]).union(origins["flags"])
        carried = {} if renamed else pick(stored, pinned)
        task = sets.task_for(data, carried | keys)
        kept = pick(tuning.suited(task, algo), dropped) | kept
    else:
        task = format1.task_meant(keys, data, task, "task" in (given.from_config or ()))
        if has_config and not keys.get("task"):
            kept = format1.run_keys(kept)
    values = merge(kept, rest) if origins else format1.upgraded(merge(kept, rest))
    with plugins.trusting(given=given):
        config = Config.from_dict(values | {"task": task}, tuned=False)
        refuse_contradiction(started_with, config.to_dict(), folder.path)
    return config
