"""Every config key, with its default and its meaning. The meanings are the rows of `keys.md`."""

import re
from importlib.resources import files
from typing import Any

from burgers_rl import learners
from burgers_rl.experiment.config import DEFAULT_MINUTES, Config, given_keys
from burgers_rl.task import Task


def meanings() -> dict[str, tuple[str, str]]:
    """Each key's section and meaning, in the page's order."""
    page = files("burgers_rl").joinpath("keys.md").read_text(encoding="utf-8")
    return {
        key: (section.partition("\n")[0], meaning)
        for section in page.split("\n## ")
        for key, meaning in re.findall(r"^\| `(\w+)` \| (.+) \|$", section, re.MULTILINE)
    }


def keys(task: Task | str | None = None, algo: Any = None) -> list[dict[str, Any]]:
    """One mapping per key, with the default that a new run of `algo` on `task` gets.

    Without `algo` that is the task's usual learner, and the other learners' keys follow.
    """
    asked = {key: value for key, value in {"task": task, "algo": algo}.items() if value is not None}
    config = Config.from_dict(given_keys(None, asked))
    teacher = learners.find(config.run.algo).default_teacher
    defaults = {"task": config.task.name, "minutes": DEFAULT_MINUTES, "teacher": teacher}
    defaults |= config.to_dict()
    own = ["task", *Task.config_keys(), *config.run.config_keys(), *config.settings.config_keys()]
    known = meanings()
    known |= {key: ("Learner", "") for key in own if key not in known}  # of the user's own learner
    rows: list[dict[str, Any]] = [
        {"key": key, "section": section, "default": defaults.get(key), "meaning": meaning}
        for key, (section, meaning) in known.items()
    ]
    others = [
        row | {"section": "Other learners", "meaning": f"{_takers(row['key'])}: {row['meaning']}"}
        for row in rows
        if algo is None and row["key"] not in own
    ]
    return [row for row in rows if row["key"] in own] + others


def _takers(key: str) -> str:
    names = learners.BUILT_IN
    return ", ".join(name for name in names if key in learners.find(name).Settings.config_keys())
