"""The settings that `burgers-rl bench solver` uses: python experiments/equal_error.py [RANK...].

For each error, it times the settings of ours and of Exponax that meet it with the least work.
"""

import bisect
import itertools
import sys
from functools import cache, partial

import jax
import numpy as np

from burgers_rl.benchmarks.accuracy import CHEAPEST, LINE, PLANE, STEPS, Exponax, Ours, error
from burgers_rl.benchmarks.timing import clock
from burgers_rl.reports.tables import as_markdown

GRIDS = {  # sizes with small factors, which suit the FFT
    LINE: (48, 54, 60, 64, 72, 80, 90, 96, 108, 120, 128, 144, 160, 180, 192, 216, 256),
    PLANE: (18, 20, 24, 28, 30, 32, 36, 40, 48),
}
DEALIASING = (2 / 3, 0.8, 0.9, 1)
TRIED = 4  # of the coarsest grids that can meet an error


@partial(jax.jit, static_argnums=(0, 1, 2))
def exponax_end(flow, cells, order, substeps, dealiasing):
    """One compilation serves any substeps and dealiasing."""
    solver = Exponax(cells, substeps, order, dealiasing)
    step = jax.vmap(solver.stepper(flow))
    return jax.lax.fori_loop(0, STEPS * substeps, lambda _, u: step(u), solver.starts(flow))


@cache
@np.errstate(all="ignore")  # many settings blow up
def miss(solver, flow):
    if isinstance(solver, Ours):
        return error(solver, flow, solver.work(flow, gradient=False)())
    end = exponax_end(flow, solver.cells, solver.order, solver.substeps, solver.dealiasing)
    return error(solver, flow, np.asarray(end))


def theirs(flow, tolerance):
    """On each grid, the order and dealiasing that need the fewest stages."""

    def meets(cells, order, dealiasing, substeps):
        return miss(Exponax(cells, substeps, order, dealiasing), flow) < tolerance

    for cells in GRIDS[flow]:
        best, stages = None, cells // 2
        able = [share for share in DEALIASING if meets(cells, 4, share, stages // 4)]
        for order, share in itertools.product((4, 3, 2, 1), able):
            test, tried = partial(meets, cells, order, share), range(1, stages // order + 1)
            if test(tried[-1]):
                best = Exponax(
                    cells, tried[bisect.bisect_left(tried, True, key=test)], order, share
                )
                stages = best.substeps * order
        if best:
            yield best


def ours(flow, tolerance):
    for options in (
        [Ours("muscl", cells) for cells in range(16, 129, 16)],
        [Ours("high-order", cells) for cells in GRIDS[flow]],
    ):
        yield from itertools.islice((x for x in options if miss(x, flow) < tolerance), 1)


rows = []
for flow, tolerance in CHEAPEST:
    if str(flow.rank) in (sys.argv[1:] or "12"):
        for solver in [*ours(flow, tolerance), *itertools.islice(theirs(flow, tolerance), TRIED)]:
            forward, gradient = (1e3 * clock(solver.work(flow, g), 0.2) for g in (False, True))
            rows.append(
                {"rank": flow.rank, "allowed": tolerance, "settings": repr(solver)}
                | {"error": miss(solver, flow), "forward, ms": forward, "gradient, ms": gradient}
            )
print(as_markdown(rows))
