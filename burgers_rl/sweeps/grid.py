"""A grid of settings and seeds, each an ordinary run folder, and a report on them."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tqdm import tqdm

from burgers_rl.api.comparing import compare
from burgers_rl.api.resolving import resolve
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.experiment import format1
from burgers_rl.experiment.config import Config, given_keys, merge, read_toml
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.reports.folder import check_destination
from burgers_rl.sweeps.cluster import run_on_ray
from burgers_rl.sweeps.local import run_locally
from burgers_rl.targets.lookup import find_target
from burgers_rl.task import sets

MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Outcome:
    reports: list[Path]  # one per task and set of test cases in the grid
    failed: dict[str, str]  # trial -> cause


def _label(value: Any) -> str:
    """Safe in a folder's name, and different for different values."""
    if isinstance(value, dict):
        value = [f"{key}-{_label(item)}" for key, item in value.items()]
    return "+".join(map(_label, value)) if isinstance(value, list) else quote(str(value), safe="")


def read_trials(path: PathLike) -> dict[str, dict[str, Any]]:
    """Each trial's config by name: the file's plain keys, and one choice per key of [grid]."""
    base = read_toml(path)
    grid = base.pop("grid", None)
    if not isinstance(grid, dict) or not grid:
        raise UserError(f"{path} needs a [grid] table, with a list of values for each key")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{path}: grid.{key} must be a list of values")
        if len(set(map(_label, values))) < len(values):
            raise UserError(f"{path}: grid.{key} lists a value twice")
    if (count := math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise UserError(f"the grid has {count:,} trials; the limit is {MAX_TRIALS:,}")
    keys = sorted(grid, key=lambda key: (key == "seed", key))
    trials = {}
    for values in itertools.product(*(grid[key] for key in keys)):
        choice = dict(zip(keys, values, strict=True))
        trials[",".join(f"{k}={_label(v)}" for k, v in choice.items())] = merge(base, choice)
    return trials


def _code_of(config: Config) -> dict[str, Any]:
    """The keys of a trial that name code, and only code that the user has given or trusted."""
    return {
        key: value
        for key, value in config.to_dict().items()
        if (names := plugins.find_names(value)) and all(map(plugins.is_trusted_plugin, names))
    }


def _is_format_1(path: Path) -> bool:
    try:
        return bool(ExperimentFolder(path).record()["burgers_rl_format"] == 1)
    except UserError:  # its own trial will report that
        return False


def _arenas(configs: dict[str, Config]) -> list[tuple[dict[str, Any], list[str]]]:
    """The options and the trials of each report: costs compare only on the same task and cases."""
    arenas: dict[Any, list[str]] = {}
    for name, config in configs.items():
        key = config.task, config.run.data_path, config.run.test_range
        arenas.setdefault(key, []).append(name)
    return [
        ({"config": task, "data": data, "range": cases}, names)
        for (task, data, cases), names in arenas.items()
    ]


def sweep(
    file: PathLike,
    out: PathLike,
    workers: int | None = None,
    ray: str | None = None,
    force: bool = False,
    trust: Any = (),
) -> Outcome:
    """Train every trial that is not finished yet, then compare them all.

    Trials run `workers` at a time in local processes, or on the Ray cluster at `ray`.
    `force` lets the reports replace files that no report wrote.
    """
    out, trials = Path(out).absolute(), read_trials(file)
    if workers is not None and (workers < 1 or ray):
        raise UserError("workers must be at least 1, and a Ray cluster decides for itself")
    if out.is_file() or ExperimentFolder(out).is_run:
        raise UserError(f"{out} is a file or a run; a sweep needs a folder of its own")
    configs, failed = {}, {}
    old = {path.parent.name for path in out.glob("*/run.json") if _is_format_1(path.parent)}
    for name, values in trials.items():
        try:
            with plugins.trusting(trust):
                if old and name not in old:  # a sweep finishes on the physics that it began with
                    trials[name] = format1.whole_config(values)
                config = resolve(ExperimentFolder(out / name), given_keys(trials[name], {}))
            # The trial's process trusts what its own config names.
            configs[name], trials[name] = config, _code_of(config) | trials[name]
        except (UserError, OSError) as error:
            failed[name] = str(error)
    reports = {}  # whatever would stop a report shows now, before any training
    for k, (options, names) in enumerate(arenas := _arenas(configs), 1):
        folder = out / ("report" if len(arenas) == 1 else f"report-{k}")
        check_destination(folder, force)
        try:
            if options["data"] is None:  # a trial checks the ranges of its data as it starts
                sets.builtin(options["config"], options["range"])
            reports[folder] = options, names
        except UserError as error:
            failed |= dict.fromkeys(names, f"its test cases: {error}")
    jobs = {
        name: (str(out / name), trials[name], os.getcwd()) for name in configs if name not in failed
    }
    if not jobs:
        raise UserError(f"no trial can start: {next(iter(failed.values()))}")
    results = run_on_ray(ray, jobs) if ray else run_locally(workers, jobs)
    for name, problem in tqdm(results, "trials", len(jobs), disable=None):
        if problem is not None:
            failed[name] = problem
    remarks = [f"Trial {name} failed and is left out: {why}" for name, why in failed.items()]
    pages = []
    for folder, (options, names) in reports.items():
        targets = [
            replace(find_target(out / name), name=name) for name in names if name not in failed
        ]
        if targets:
            code = plugins.find_names([_code_of(configs[name]) for name in names])
            options |= {"trust": [*filter(plugins.is_plugin, code)]}
            pages.append(compare(*targets, out=folder, remarks=remarks, force=force, **options))
    return Outcome(pages, failed)
