"""95% intervals, and what each is over. tests/test_intervals.py shows that they cover 95%."""

from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000
MAX_RESAMPLED = 5000  # cases; beyond that Student's interval is as good


class Interval(NamedTuple):
    low: float
    high: float


def middle_half(values: np.ndarray) -> np.ndarray:
    """The indices of the values that an interquartile mean keeps: all, if there are under four."""
    cut = len(values) // 4
    return np.argsort(values, kind="stable")[cut : len(values) - cut]


def _seed_error(values: np.ndarray) -> tuple[float, int]:
    """The squared standard error of the interquartile mean, and its degrees of freedom."""
    kept = values[middle_half(values)]
    squares = len(values) * values.clip(kept[0], kept[-1]).var()
    error = squares / (len(kept) * (len(kept) - 1))
    # Three middle values can lie close by chance, so it is never less than the plain mean's.
    return max(error, values.var(ddof=1) / len(values)), len(values) - 1


def _seed_reach(*groups: np.ndarray) -> float:
    """Half the width of Student's interval; for a difference of groups, with Welch's correction."""
    errors = [_seed_error(values) for values in groups if len(values) > 1]
    if not (variance := sum(error for error, _ in errors)):
        return 0.0
    freedom = 1 / sum((error / variance) ** 2 / degrees for error, degrees in errors)
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variance))


def over_seeds(values: np.ndarray) -> Interval | None:
    """For the interquartile mean that further seeds would give on these same cases."""
    if len(values) < 2:
        return None
    middle, reach = float(values[middle_half(values)].mean()), _seed_reach(values)
    return Interval(middle - reach, middle + reach)


def _ratio_and_error(cost: np.ndarray, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ratio = cost.mean(-1) / best.mean(-1)
    residuals = cost - ratio[..., None] * best
    return ratio, residuals.std(-1, ddof=1) / (np.sqrt(cost.shape[-1]) * best.mean(-1))


def over_cases(cost: np.ndarray, best: np.ndarray) -> Interval | None:
    """For mean(cost) / mean(best) on further cases, with these same policies.

    Each end is the further of Student's and the bootstrap-t's. A few cases are far dearer than the
    rest; alone, the first is then too short for skewed costs, and the second for differences.
    """
    count = len(cost)
    if count < 5:  # too few to resample
        return None
    ratio, error = _ratio_and_error(cost, best)
    quantiles = stats.t.ppf([0.975, 0.025], count - 1)
    if count <= MAX_RESAMPLED and error > 0:
        picks = np.random.default_rng(0).integers(count, size=(RESAMPLES, count), dtype=np.int32)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios, errors = _ratio_and_error(cost[picks], best[picks])
            studentised = (ratios - ratio) / errors
        high, low = np.percentile(studentised[np.isfinite(studentised)], [97.5, 2.5])
        quantiles = np.array([max(high, quantiles[0]), min(low, quantiles[1])])
    return Interval(*(ratio - quantiles * error).tolist())


def of_difference(one: np.ndarray, other: np.ndarray, best: np.ndarray) -> Interval | None:
    """For the first score minus the second, on further cases and with further seeds.

    Costs are (seeds, cases), on the same cases. The two reaches add in squares.
    """
    means = [costs.mean(1) / best.mean() for costs in (one, other)]
    gaps = one[middle_half(means[0])].mean(0) - other[middle_half(means[1])].mean(0)
    if (by_cases := over_cases(gaps, best)) is None:
        return None
    gap, reach = float(gaps.mean() / best.mean()), _seed_reach(*means)
    below, above = (float(np.hypot(end - gap, reach)) for end in by_cases)
    return Interval(gap - below, gap + above)
