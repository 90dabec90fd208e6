"""One list of keys describes a run: its task, its budget and data, and its learner."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, Self

from burgers_rl import learners
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import TINY, Checked, differences, pick, plain, within
from burgers_rl.base.streams import MAX_SEED
from burgers_rl.experiment import tuning
from burgers_rl.physics.boundaries import SIDE_KEYS
from burgers_rl.task import Task, named, sets
from burgers_rl.task.task import flatten

DEFAULT_MINUTES = 10.0
# These may change when a run resumes. Data may move; its contents are checked apart.
FREE_KEYS = ("minutes", "steps", "device", "threads", "data_path", "backend")
PATH_KEYS = ("data_path", "teacher", "start_from")  # these may name files on the user's machine
DATA_KEYS = ("test_range", "val_range", "train_range", "fresh_cases")
SCALE_KEYS = ("field_scale", "force_scale")
ConfigLike = PathLike | Mapping[str, Any] | Task | None


@dataclass(frozen=True)
class RunSettings(Checked):
    algo: str = "ppo"
    seed: int = within(0, 0, MAX_SEED)
    minutes: float | None = within(None, TINY)
    steps: int | None = within(None, 0, 2**62)
    data_path: str | None = None
    test_range: range = sets.TEST_RANGE
    val_range: range = sets.VAL_RANGE
    train_range: range | None = None  # of the data; by default all outside the other two
    fresh_cases: bool = False  # the data only validates and tests
    teacher: str | None = None  # a target or a recording, for imitation
    start_from: str | None = None  # a run whose actor gives the first weights
    field_scale: float | None = within(None, 1e-30, 1e30)  # see `Scales`; None: from the cases
    force_scale: float | None = within(None, 1e-30, 1e30)
    device: str = "cpu"
    threads: int = within(1, 1, 1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minutes is not None and self.steps is not None:
            raise UserError("give a budget in minutes or in steps, not both")
        if self.train_range and self.fresh_cases:
            raise UserError("train_range has no effect with fresh_cases")
        if self.train_range and not self.data_path:
            raise UserError("train_range needs data_path; without it, cases are drawn afresh")
        names = [key for key in self.config_keys() if key.endswith("_range") and getattr(self, key)]
        is_builtin = not self.data_path or sets.is_builtin(self.data_path)
        for one, other in combinations(names, 2):
            a, b = getattr(self, one), getattr(self, other)
            # On the user's data, equal ranges ask for in-sample scores.
            if max(a.start, b.start) < min(a.stop, b.stop) and (is_builtin or a != b):
                raise UserError(f"{one} {plain(a)} and {other} {plain(b)} overlap")
        # Ranges of the built-in set keep their roles, so that default test scores stay unseen.
        test = sets.TEST_RANGE
        if is_builtin:
            for name in ("val_range", "train_range"):
                if (span := getattr(self, name)) and span.start < test.stop:
                    raise UserError(
                        f"{name} {plain(span)} overlaps the built-in test cases, {plain(test)}"
                    )


class Given(dict[str, Any]):
    """The keys that the user gave. `from_config` has those of the config, if there was one."""

    def __init__(self, values: Mapping[str, Any], from_config: frozenset[str] | None) -> None:
        super().__init__(values)
        self.from_config = from_config


def given_keys(config: ConfigLike, overrides: Mapping[str, Any]) -> Given:
    """All that the user has asked for, as plain config keys."""
    values = {"task": config} if isinstance(config, Task) else read_config(config)
    if "" in (values.get("task"), overrides.get("task")):
        raise unknown("task", "", named.NAMES)
    values, changes = flatten(values), flatten(overrides)
    merged = merge(values, changes)
    merged |= {key: plugins.name_of(value) for key, value in merged.items() if callable(value)}
    named_here = frozenset(values).union(*_get_learner_tables(values).values()) - changes.keys()
    return Given(merged, None if config is None else named_here)


def task_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return pick(values, ["task", *Task.config_keys()])


def find_local_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys that hold absolute paths. Checkpoints get shared, so they omit these."""
    return [key for key in PATH_KEYS if os.path.isabs(config.get(key, ""))]


def _get_learner_tables(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The tables of a config that are not the value of a task key, as a boundary condition is."""
    task = task_keys(values)
    return {k: table for k, table in values.items() if isinstance(table, dict) and k not in task}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` over `base` and its tables. A budget in one unit replaces one in the other."""
    budget = {"minutes", "steps"}
    dropped = budget if budget & changes.keys() else set()
    kept = {key: value for key, value in base.items() if key not in dropped}
    for name, table in _get_learner_tables(kept).items():
        kept[name] = {key: value for key, value in table.items() if key not in changes}
    return kept | dict(changes)


def for_learner(values: Mapping[str, Any]) -> dict[str, Any]:
    """A table that is named after an algorithm applies when that algorithm trains."""
    tables = _get_learner_tables(values)
    for name, table in tables.items():
        if name not in learners.BUILT_IN:
            if difflib.get_close_matches(name, SIDE_KEYS, cutoff=0.7):
                raise unknown("task key", name, SIDE_KEYS)
            raise UserError(
                f"unknown config table [{name}]; keys go at the top of the file, and a table "
                "holds the settings of one algorithm, such as [ppo]"
            )
        if misplaced := task_keys(table) | pick(table, RunSettings.config_keys()):
            raise UserError(f"{next(iter(misplaced))} belongs above the table [{name}]")
    flat = {key: value for key, value in values.items() if key not in tables}
    return flat | tables.get(str(values.get("algo", RunSettings.algo)), {})


@dataclass(frozen=True)
class Config:
    task: Task
    run: RunSettings
    settings: learners.Settings
    # Which keys a config file gave, and which of the task's came otherwise. A resume needs that.
    origins: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], fallback: Mapping[str, Any] = {}, tuned: bool = True
    ) -> Self:
        """Imports the learner that `values` names.

        What `values` leave out comes from `fallback`, then from the task's tuned settings.
        """
        task = Task.from_dict(task_keys(flatten(values)))
        values = {key: value for key, value in values.items() if key not in task_keys(values)}
        usual = tuning.usual_algo(task) if tuned else None
        algo = RunSettings(algo=values.get("algo", usual or RunSettings.algo)).algo
        values = for_learner(values | {"algo": algo})
        suited = (tuning.suited(task, algo) if tuned else {}) | dict(fallback)
        network = suited.get("network", learners.Settings.network)
        if values.get("network", network) != network or plugins.is_plugin(network):
            for key in ("widths", "symmetric", "probe_dropout"):  # they are for another network
                suited.pop(key, None)
        run = RunSettings(**pick(suited | values, RunSettings.config_keys()))
        settings = learners.find(run.algo).Settings
        known = run.config_keys() + settings.config_keys()
        for key in values:
            if key not in known:
                raise _unknown_key(key, f"{run.algo} config key", known)
        return cls(task, run, settings(**pick(suited | values, settings.config_keys())))

    def to_dict(self) -> dict[str, Any]:
        backend = {"backend": self.task.backend}
        return self.run.to_dict() | self.task.to_dict() | backend | self.settings.to_dict()


def _unknown_key(key: str, what: str, known: list[str]) -> UserError:
    """A slip in a task's key is not blamed on the learner."""
    if key == "anchor":
        return UserError("anchor is gone, since gail now learns from a discriminator; leave it out")
    task = ["task", *Task.config_keys()]
    close = difflib.get_close_matches(key.lower(), known + task, n=1)
    return unknown("task key" if close and close[0] in task else what, key, known + task)


def task_part(given: Given) -> dict[str, Any]:
    """The task's keys, for commands that train nothing.

    A config file may hold the keys of other commands, but no typos. A key that was set on its own
    must take effect, which one that names code does by vouching for it.
    """
    keys = task_keys(given)
    for key in given.keys() - keys.keys() - (given.from_config or set()):
        if key in ("algo", "network", "teacher") and plugins.is_plugin(given[key]):
            continue
        owners: list[Any] = [
            RunSettings,
            *(learners.find(name).Settings for name in learners.BUILT_IN),
        ]
        if not any(key in owner.config_keys() for owner in owners):
            raise unknown("task key", key, ["task", *Task.config_keys()])
        option = {"seed": "--seed", "device": "--device", "data_path": "--data"}.get(key)
        hint = f"; use {option} where the command has it" if option else ""
        raise UserError(f"{key} is a setting of training, and has no effect here{hint}")
    others = pick(given, (given.from_config or set()) - keys.keys())
    common = RunSettings.config_keys() + learners.Settings.config_keys()
    if any(key not in common for key in for_learner(others)):
        Config.from_dict(others | keys)
    return keys


def refuse_sampling(given: Given, task: Task, usual: Task) -> None:
    """Beside a file of cases, a key that was set on its own may only repeat the `usual` value."""
    for key in {"sampler", "bumps"} & given.keys() - (given.from_config or set()):
        if given[key] is not None and getattr(task, key) != getattr(usual, key):
            raise UserError(f"{key} has no effect on the stored cases of --data")


def refuse_contradiction(stored: Mapping[str, Any], new: Mapping[str, Any], where: object) -> None:
    """A key that the stored config lacks, being older than it, has its default there."""
    if stored.get("max_force") == new.get("max_force"):  # older runs list it, given or not
        stored = {**stored, **pick(new, ["clip_force"])}
    if stored["algo"] == new["algo"]:
        rest = {key: value for key, value in stored.items() if key not in Task.config_keys()}
        rest |= {"task": Task.stored(stored), "algo": new["algo"]}
        stored = Config.from_dict(rest, tuned=False).to_dict()
    else:  # the other learner's name must not lead to an import
        stored, new = pick(stored, ["algo"]), pick(new, ["algo"])
    old, wanted = ({k: v for k, v in x.items() if k not in FREE_KEYS} for x in (stored, new))
    if changed := differences(old, wanted):
        raise UserError(
            f"{where} was started with other settings (stored vs given): {changed}. "
            "Train in a new folder to change them."
        )


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, which TOML requires") from error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:80]) if place else ""
        raise UserError(f"{path} is not valid TOML: {error}{line}") from error
    if not text.strip():
        raise UserError(f"{path} is empty")
    return values


def read_config(config: PathLike | Mapping[str, Any] | None) -> dict[str, Any]:
    """The keys of a config file, or of a mapping that stands for one."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    path, values = Path(config), read_toml(config)
    # A run's own config is stored data, also when it is passed as --config.
    is_stored = path.name == "config.toml" and path.with_name("run.json").exists()
    return plugins.stored(values) if is_stored else values


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML, a list without brackets, or text without quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UserError(f"--set needs key=value, not '{text}'")
    number = value.replace(".", "0.", 1) if value.startswith(".") else value
    ranges = re.fullmatch(r"[][\d,\s]*:[][\d,\s:]*", value)  # to TOML 1.1, 10:20 is a time
    for form in () if ranges else (number, value.lower() if value.isalpha() else f"[{value}]"):
        try:
            return key, tomllib.loads(f"x = {form}")["x"]
        except tomllib.TOMLDecodeError:
            continue
    if key.endswith("_cells"):
        return key, [item.strip() for item in value.strip("[]").split(",")]
    return key, value
