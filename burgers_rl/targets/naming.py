"""What one word on the command line stands for: `LABEL=TARGET`, a glob, or a folder of runs."""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.targets.lookup import BUILT_IN, Target, find_target


def runs_in(name: str) -> list[str]:
    """The run folders that a glob matches, or that lie in a folder which is no run itself."""
    if ExperimentFolder(name).is_run:
        return []
    paths = [str(path) for path in Path(name).iterdir()] if Path(name).is_dir() else glob.glob(name)
    return sorted(path for path in paths if ExperimentFolder(path).is_run)


def expand(word: Any, checkpoint: str = "best") -> list[Target]:
    """The targets of the user's `word`. Code that it names is trusted, unless a file stored it."""
    with plugins.trusting(given={"target": word if isinstance(word, str) else None}):
        return _expand_word(word, checkpoint)


def _expand_word(word: Any, checkpoint: str) -> list[Target]:
    """A sweep's trials have `=` in their names, so a word is a path first, and a label second."""
    if not isinstance(word, str | os.PathLike) or word in BUILT_IN:
        return [find_target(word, checkpoint)]
    name = os.fspath(word)
    if runs := runs_in(name):
        return [find_target(Path(run), checkpoint) for run in runs]
    label, equals, rest = name.partition("=")
    if not (label and equals and rest) or os.path.exists(name):
        return [find_target(word, checkpoint)]
    try:
        targets = _expand_word(rest, checkpoint)
    except UserError as error:
        raise UserError(f"{name} is no run folder; as LABEL=TARGET, {error}") from error
    if len(targets) == 1:
        return [replace(targets[0], name=label, label=label)]
    return [replace(t, name=f"{label}: {Path(t.name).name}", label=label) for t in targets]
