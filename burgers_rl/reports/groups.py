"""Runs that differ only in seed, and the statistics of such a group."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from burgers_rl.reports import intervals
from burgers_rl.reports.score import Score
from burgers_rl.reports.tables import refined_column

_IGNORED = ("seed", "device", "threads", "data_path")  # data is compared by its hash


def _find_common_prefix(names: Sequence[str]) -> str:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
    return "".join(column[0] for column in columns)


def _middle(values: list[Any]) -> float | None:
    """The interquartile mean, if every value is known."""
    if not values or None in values:
        return None
    return float(np.array(values)[intervals.middle_half(np.array(values))].mean())


def _ends(interval: intervals.Interval | None, name: str) -> dict[str, float | None]:
    low, high = interval or (None, None)
    return {f"low {name}".strip(): low, f"high {name}".strip(): high}


@dataclass(frozen=True)
class Group:
    name: str
    scores: list[Score]

    @property
    def typical(self) -> Score:
        """The seed with the median cost, which stands for the group in pictures."""
        return sorted(self.scores, key=lambda score: score.cost)[len(self.scores) // 2]

    @property
    def costs(self) -> np.ndarray:
        """(seeds, cases)."""
        return np.stack([score.per_case["cost"] for score in self.scores])

    @property
    def best(self) -> np.ndarray:
        """What costs are divided by: the best-known ones, or else 1."""
        first = self.scores[0]
        return np.ones(len(first.cases)) if first.best_cost is None else first.best_cost

    @property
    def value(self) -> float:
        """The cost ratio, or the cost where no optimum is known."""
        means = self.costs.mean(1)
        return float(means[intervals.middle_half(means)].mean() / self.best.mean())

    def _restrict_interval(self, interval: intervals.Interval | None) -> intervals.Interval | None:
        """Keep the lower end within the range that `value` can take."""
        first, value = self.scores[0], self.value
        task = first.cases.task
        if interval is None or task.running_cost or value <= 0:  # a custom cost may be negative
            return interval
        low = value * np.exp(interval.low / value - 1)  # the delta method on log(value)
        # Without noise the optimum bounds a ratio, unless a seed shows that it can be undercut.
        if first.best_cost is not None and not task.process_noise:
            low = max(low, float(self.costs.mean(1).min() >= self.best.mean()))
        return interval._replace(low=float(low))

    def row(self) -> dict[str, Any]:
        each = [score.to_dict() for score in self.scores]
        ends = [s.training.rows[-1] for s in self.scores if s.training and s.training.rows]

        def of_seeds(key: str) -> float | None:
            return _middle([values.get(key) for values in each])

        first, means = self.scores[0], self.costs.mean(1)
        known, kept = first.best_cost is not None, self.costs[intervals.middle_half(means)]
        over_cases = self._restrict_interval(intervals.over_cases(kept.mean(0), self.best))
        over_seeds = self._restrict_interval(intervals.over_seeds(means / self.best.mean()))
        notes = dict.fromkeys(note for score in self.scores for note in score.notes)
        return {
            "target": self.name,
            "cost": of_seeds("cost"),
            **refined_column(first, of_seeds("refined_cost")),
            "cost ratio": self.value if known else None,
            **_ends(over_cases, "over cases"),
            "seeds": len(self.scores) if first.training else None,
            **_ends(over_seeds, "over seeds"),
            "median excess": of_seeds("excess_median"),
            "p95 excess": of_seeds("excess_p95"),
            "worst excess": max(values["excess_worst"] for values in each) if known else None,
            "forces": of_seeds("forces"),
            "final MSE": of_seeds("final_mse"),
            **{key.replace("_", " "): of_seeds(key) for key in each[0] if "unsafe" in key},
            "training (s)": _middle([row["seconds"] for row in ends]),
            "finished": first.status,
            "ms per case": _middle([1e3 * values["seconds_per_case"] for values in each]),
            "may use": first.uses + (f" ({'; '.join(notes)})" if notes else ""),
        }

    def against(self, other: "Group") -> dict[str, Any]:
        """This group's value minus the other's, case by case."""
        seeds = max(len(self.scores), len(other.scores)) > 1
        return {
            "target": self.name,
            "against": other.name,
            "difference": self.value - other.value,
            **_ends(intervals.of_difference(self.costs, other.costs, self.best), ""),
            "interval over": "cases and seeds" if seeds else "cases",
            "cheaper on": float((self.costs.mean(0) < other.costs.mean(0)).mean()),
        }


def grouped(scores: Sequence[Score]) -> list[Group]:
    """In order of first appearance. A seed counts once per group; an unfinished run is alone."""
    members: list[list[Score]] = []
    for score in scores:
        home = next((group for group in members if all(_twins(score, s) for s in group)), None)
        if home is None:
            members.append([score])
        else:
            home.append(score)
    groups: list[Group] = []
    for group in members:
        name = _name(group, [score for score in scores if score not in group])
        taken = name in (other.name for other in groups)
        groups.append(Group(f"{name} (row {len(groups) + 1})" if taken else name, group))
    return groups


def _twins(one: Score, other: Score) -> bool:
    if not (one.training and one.finished and other.training and other.finished):
        return False
    a, b = one.training.config, other.training.config
    same = all(a.get(key) == b.get(key) for key in {*a, *b} if key not in _IGNORED)
    same = same and one.label == other.label
    return same and one.training.inputs == other.training.inputs and a["seed"] != b["seed"]


def _settings(score: Score) -> str | None:
    """A sweep's trial by what it is: `algo=ppo,n_envs=8,seed=0` reads `ppo, n_envs 8`."""
    if not (score.training and "algo" in (config := score.training.config)):
        return None
    name = Path(score.target).name.removeprefix(f"{score.label}: ")
    pairs = [part.partition("=") for part in name.split(",")]
    if not all(equals and (key in config or key == "task") for key, equals, _ in pairs):
        return None
    words = [f"{key} {unquote(value)}" for key, _, value in pairs if key not in ("algo", "seed")]
    return (f"{score.label}: " if score.label else "") + ", ".join([config["algo"], *words])


def _name(scores: list[Score], rest: list[Score]) -> str:
    """Its label; else a sweep's settings; else what the members' names share.

    None of these may cover a score in `rest`.
    """
    label, names = scores[0].label, [score.target for score in scores]
    others = [score.target for score in rest]
    if label and label not in [score.label for score in rest]:
        return label
    settings = {_settings(score) for score in scores}
    if len(settings) == 1 and settings.isdisjoint([None, *map(_settings, rest)]):
        return str(*settings)
    if len(names) == 1:
        return names[0]
    start = _find_common_prefix(names)
    end = _find_common_prefix([name[len(start) :][::-1] for name in names])[::-1]
    ambiguous = any(name.startswith(start) and name.endswith(end) for name in others)
    shared = re.sub(r"[-_=,. ]*(seed|\bs)?[-_=,. ]*\d*$", "", start) + end  # "ppo-seed1" is "ppo"
    return shared if shared.strip("/\\") == shared != "" and not ambiguous else ", ".join(names)
