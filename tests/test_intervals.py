"""Each interval covers the truth about 95% of the time, on costs as skewed as real ones."""

import numpy as np
import pytest

from burgers_rl.reports import intervals


@pytest.fixture(autouse=True)
def _fewer_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 400)


def coverage(draw, truth):
    rng = np.random.default_rng(0)
    return np.mean([low < truth < high for low, high in (draw(rng) for _ in range(600))])


def excess(rng, *shape):
    """Log-normal with a mean of 1."""
    return rng.lognormal(-0.5, 1, shape)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_over_seeds(seeds):
    assert 0.92 < coverage(lambda rng: intervals.over_seeds(rng.normal(size=seeds)), 0) < 0.98


@pytest.mark.parametrize("cases", [30, 100])
def test_over_cases(cases):
    def draw(rng):
        best = rng.exponential(size=cases)
        return intervals.over_cases(best + 0.1 * excess(rng, cases), best)

    assert 0.92 < coverage(draw, 1.1) < 0.98


@pytest.mark.parametrize("seeds", [(1, 1), (3, 1), (3, 3)])
def test_of_a_difference(seeds):
    def draw(rng):
        best = rng.exponential(size=100)
        one, other = (
            best + size * excess(rng, 100) + (count > 1) * 0.02 * rng.normal(size=(count, 1))
            for size, count in zip((0.1, 0.05), seeds, strict=True)
        )
        return intervals.of_difference(one, other, best)

    assert 0.92 < coverage(draw, 0.05) < 0.99


def test_a_difference_is_paired():
    best = np.random.default_rng(0).exponential(size=50)
    low, high = intervals.of_difference(1.2 * best[None], 1.1 * best[None], best)
    assert (low, high) == pytest.approx((0.1, 0.1))
