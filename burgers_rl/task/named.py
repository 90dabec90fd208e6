"""The named tasks: config files that ship in the package, with their tuned learner settings."""

import copy
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from burgers_rl.base.errors import unknown

FOLDER = Path(__file__).parents[1] / "assets" / "tasks"
NAMES = (
    "default", "book", "fine", "2d", "sparse", "noisy",
    "diffphycon-po-fc", "diffphycon-fo-pc", "diffphycon-po-pc",
    "boundary", "sensors", "uncertain", "safe", "controlgym", "controlgym-64",
)  # fmt: skip


@cache
def _read(name: str) -> tuple[str, dict[str, Any]]:
    text = (FOLDER / f"{name}.toml").read_text(encoding="utf-8")
    return text.partition("\n")[0].removeprefix("# "), tomllib.loads(text)


def keys(name: str) -> dict[str, Any]:
    """All its config keys: the task's, the run's and the learners'."""
    if name not in NAMES:
        raise unknown("task", str(name), NAMES)
    return copy.deepcopy(_read(name)[1])


def get_v1_defaults(name: str | None, backend: str | None) -> dict[str, Any]:
    """The keys that give a named task, or the default one, its dynamics of the `-v1` ids."""
    default = "reference" if backend == "phiflow" else "conservative"
    scheme = keys(name or "default").get("scheme", default)
    return {"scheme": scheme} | ({"viscosity": 0.003} if name == "2d" else {})


def summary(name: str) -> str:
    """The first line of its file."""
    return _read(name)[0]
