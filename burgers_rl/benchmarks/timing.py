"""Measuring, and the row that reports it."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

Row = dict[str, Any]


def clock(work: Callable[[], object], seconds: float, warm_up: bool = True) -> float:
    """The median duration of `work`, repeated for about `seconds`."""
    if warm_up:
        work()
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        started = time.perf_counter()
        work()
        durations.append(time.perf_counter() - started)
    return median(durations)


def row(what: str, size: str, unit: str, count: int, ours: float, peer: str, theirs: float) -> Row:
    """`ours` and `theirs` are the seconds that `count` units took."""
    return {
        "what": what,
        "size": size,
        "unit": f"{unit}/s",
        "ours": count / ours,
        "baseline": peer,
        "theirs": count / theirs,
        "ratio": theirs / ours,
    }


def describe(count: int, cells: tuple[int, ...]) -> str:
    return f"{count} x {cells[0]}" + "^2" * (len(cells) > 1)
