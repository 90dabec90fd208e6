"""`burgers-rl bench`: each part beside a baseline, timed in one run."""

import importlib
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from burgers_rl.base.errors import UserError, unknown
from burgers_rl.experiment.process import borrowed

PARTS = ("solver", "env", "learners", "commands")


def run(parts: Sequence[str] = (), seconds: float = 0.5) -> list[dict[str, Any]]:
    """A row per measurement, on one thread. `ratio` is how many times as fast we are."""
    for part in parts:
        if part not in PARTS:
            raise unknown("part", part, PARTS)
    if not 0 <= seconds <= 60:
        raise UserError("seconds must be between 0 and 60")
    if find_spec("phi") is None:
        raise UserError("the baselines need the 'bench' extra")
    rows = []
    with borrowed(threads=1):
        for part in parts or PARTS:
            measure = importlib.import_module(f"{__name__}.{part}").measure
            rows += list(tqdm(measure(seconds), part, leave=False, disable=None))
    return rows
