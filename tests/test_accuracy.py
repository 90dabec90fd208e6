"""The benchmark beside Exponax compares equal work. Nothing is timed here."""

import numpy as np
import pytest

from burgers_rl import UserError
from burgers_rl.benchmarks import accuracy
from burgers_rl.benchmarks.accuracy import Exponax, Flow, Ours

pytest.importorskip("exponax")
SMOOTH = Flow(rank=1, viscosity=0.05, cases=2, finest=64)


def test_point_values_and_cell_means_give_the_same_block_means():
    def means(n):
        return np.diff(-np.cos(6 * np.pi * np.arange(n + 1) / n))[None] * n / (6 * np.pi)

    points = np.sin(6 * np.pi * (np.arange(20) + 0.5) / 20)[None]
    for solver, end in ((Ours("high-order", 20), points), (Ours("muscl", 48), means(48))):
        np.testing.assert_allclose(solver.block_means(end)[0], means(16), atol=1e-12)


def test_both_sides_compute_the_same_gradient_in_two_dimensions():
    flow = SMOOTH._replace(rank=2, viscosity=0.03)
    ours, theirs = (x.work(flow, True)() for x in (Ours("high-order", 32), Exponax(32, 4, 2, 1)))
    assert np.abs(np.moveaxis(ours, -1, 1) - theirs).mean() < 0.01 * np.abs(theirs).mean()


def test_rows_set_each_side_against_the_other_unless_one_misses_the_error(monkeypatch):
    pair, times = (Ours("muscl", 32), Exponax(24, 2, 2, 1)), iter([1, 2, 4, 16])
    monkeypatch.setattr(accuracy, "clock", lambda work, seconds: next(times))
    monkeypatch.setattr(accuracy, "CHEAPEST", {(SMOOTH, 0.05): pair, (SMOOTH, 0.001): pair})
    rows = accuracy.measure(0)
    for kind, ours, ratio in (("step", 16, 4), ("gradient", 8, 8)):
        row = next(rows)
        assert row["what"] == f"muscl {kind}, error 5%"
        assert (row["ours"], row["baseline"], row["ratio"]) == (ours, "Exponax, 2 x 24", ratio)
    with pytest.raises(UserError, match=r"Ours.* where 0\.1% is allowed"):
        next(rows)
