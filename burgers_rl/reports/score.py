"""One target's results on a set of cases."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from burgers_rl.experiment.logs import Row
from burgers_rl.task import Cases


@dataclass(frozen=True, eq=False)
class Training:
    """How a policy came about."""

    config: dict[str, Any]
    rows: list[Row]
    done: float | None  # the share of its budget that the run has used; None if that is unknown
    inputs: dict[str, str] = field(default_factory=dict)  # hashes of its data

    @property
    def status(self) -> str:
        """Whether it has finished, for a table's cell."""
        if self.done is None:
            return "unknown"
        return "yes" if self.done >= 1 else f"no ({int(100 * self.done)}%)"


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    target: str
    cases: Cases
    per_case: dict[str, np.ndarray]  # cost, forces, final_mse, energy and perhaps refined_cost
    seconds: float  # spent on controlling all the cases, without one-time compilation
    uses: str
    privileged: bool = False
    transfer: bool = False  # trained on another task
    wrappers: tuple[str, ...] = ()  # the env wrappers that it ran behind, innermost first
    seen: dict[str, int] = field(default_factory=dict)  # cases `trained` or `validated` on
    training: Training | None = None
    label: str | None = None  # the user's name for its row, which several seeds may share
    no_ratio: str | None = None  # why the cases' best-known costs are no yardstick
    refine: int | None = None  # the plant of `refined_cost` is this many times the task's
    mse_by_step: np.ndarray | None = None  # (step_count + 1,), the mean over the cases
    states: np.ndarray | None = None  # (cases, step_count + 1, *field_shape), if kept
    force_fields: np.ndarray | None = None  # (cases, step_count, *field_shape), if kept

    @property
    def cost(self) -> float:
        return float(self.per_case["cost"].mean())

    @property
    def best_cost(self) -> np.ndarray | None:
        best = self.cases.best_cost
        return best.astype(float) if best is not None and not self.no_ratio else None

    @property
    def cost_ratio(self) -> float | None:
        """Mean cost over mean best-known cost."""
        return None if self.best_cost is None else self.cost / float(self.best_cost.mean())

    @property
    def excess(self) -> np.ndarray | None:
        """Each case's cost minus its own best cost, over the set's mean best cost."""
        best = self.best_cost
        return None if best is None else (self.per_case["cost"] - best) / best.mean()

    @property
    def finished(self) -> bool | None:
        """Whether its run has used its whole budget; None if it is no run, or nothing says."""
        return None if not self.training or self.training.done is None else self.training.done >= 1

    @property
    def status(self) -> str | None:
        """`finished`, for a table's cell."""
        return self.training.status if self.training else None

    @property
    def scope(self) -> dict[str, str]:
        """What was measured. Every table gives this."""
        numbers = self.cases.numbers
        unbroken = (np.diff(numbers) == 1).all()
        which = f"cases {numbers[0]}:{numbers[-1] + 1}" if unbroken else f"{len(numbers):,} cases"
        return {"task": self.cases.task.describe(), "data": f"{self.cases.source}, {which}"}

    @property
    def notes(self) -> list[str]:
        notes = ["privileged"] * self.privileged + ["trained on another task"] * self.transfer
        notes += [f"behind {', '.join(self.wrappers)}"] * bool(self.wrappers)
        return notes + [
            f"{role} on {count} of these cases" + " (in-sample)" * (role == "trained")
            for role, count in self.seen.items()
            if count
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        excess, count = self.excess, len(self.cases)
        tails = [None] * 3 if excess is None else np.percentile(excess, (50, 95, 100)).tolist()
        return {
            "target": self.target,
            **self.scope,
            "cases": count,
            "finished": self.finished,
            **{name: float(values.mean()) for name, values in self.per_case.items()},
            "cost_ratio": self.cost_ratio,
            "no_ratio": self.no_ratio,
            "refine": self.refine,
            **dict(zip(("excess_median", "excess_p95", "excess_worst"), tails, strict=True)),
            "seconds_per_case": self.seconds / count,
            "uses": self.uses,
            "privileged": self.privileged,
            "transfer": self.transfer,
            "wrappers": list(self.wrappers),
            "trained_on": self.seen.get("trained", 0),
            "validated_on": self.seen.get("validated", 0),
        }

    def __repr__(self) -> str:
        return f"Score({self.target!r}, cost={self.cost:.5g}, cost_ratio={self.cost_ratio})"
