"""Our step beside Exponax's at equal error, forward and with gradients.

Both carry the default task's starts through 8 steps on a periodic domain, each with the cheapest
settings that meet the error. `experiments/equal_error.py` searches for those settings.
"""

import logging
import os
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from burgers_rl.base.errors import UserError
from burgers_rl.base.streams import Stream, generator
from burgers_rl.benchmarks.timing import Row, clock, describe, row
from burgers_rl.physics import Domain, Physics, step
from burgers_rl.task import Task
from burgers_rl.task.samplers import sample

STEPS, DT, BLOCKS = 8, 0.03, 16
Work = Callable[[], np.ndarray]


class Flow(NamedTuple):
    rank: int
    viscosity: float
    cases: int
    finest: int  # cells per axis of the solution that counts as exact

    def domain(self, cells: int) -> Domain:
        return Domain((cells,) * self.rank, 1, "periodic")

    def starts(self, cells: int) -> np.ndarray:
        task = Task(self.domain(cells), viscosity=self.viscosity)
        return sample(task, self.cases, generator(Stream.GENERATE))["initial"]


class Ours(NamedTuple):
    scheme: str
    cells: int
    substeps: int = 1  # per DT, at least

    def work(self, flow: Flow, gradient: bool) -> Work:
        """It gives the last state, or the gradient of its sum of squares by the start."""
        domain, start = flow.domain(self.cells), torch.from_numpy(flow.starts(self.cells))
        physics = Physics(domain, DT, flow.viscosity, self.substeps, self.scheme)
        force = torch.zeros_like(start)

        def solve() -> np.ndarray:
            u = first = start.detach().requires_grad_(gradient)
            for _ in range(STEPS):
                u = step(u, force, physics)
            return (torch.autograd.grad(u.square().sum(), first)[0] if gradient else u).numpy()

        return solve

    def block_means(self, end: np.ndarray) -> np.ndarray:
        planes = end[:, None] if end.ndim == 2 else np.moveaxis(end, -1, 1)
        return _block_means(planes, points=self.scheme != "muscl")


class Exponax(NamedTuple):
    cells: int
    substeps: int  # per DT, between which it stays in Fourier space
    order: int
    dealiasing: float  # the share of the modes that it keeps

    def stepper(self, flow: Flow) -> Any:
        import exponax

        return exponax.stepper.Burgers(
            flow.rank,
            1.0,
            self.cells,
            DT / self.substeps,
            diffusivity=flow.viscosity,
            conservative=flow.rank == 1,  # one transform fewer; in 2D, another equation
            order=self.order,
            dealiasing_fraction=self.dealiasing,
        )

    def work(self, flow: Flow, gradient: bool) -> Work:
        """As `Ours.work`, but compiled whole, and with the components before the cells."""
        os.environ.setdefault("PJRT_NPROC", "1")  # the threads that JAX starts on first use
        import exponax
        import jax

        one = exponax.RepeatedStepper(self.stepper(flow), self.substeps)
        end = jax.vmap(exponax.repeat(one, STEPS))
        start = jax.device_put(self.starts(flow))
        lowered = jax.jit(jax.grad(lambda u: (end(u) ** 2).sum()) if gradient else end).lower(start)
        try:  # XLA's YNNPACK fusions halve its speed in 2D
            compiled = lowered.compile({"xla_cpu_experimental_ynn_fusion_type": ""})
        except jax.errors.JaxRuntimeError:  # a release without them
            compiled = lowered.compile()
        return lambda: np.asarray(compiled(start))

    def starts(self, flow: Flow) -> np.ndarray:
        start = flow.starts(self.cells)
        return start[:, None] if flow.rank == 1 else np.moveaxis(start, -1, 1)

    def block_means(self, end: np.ndarray) -> np.ndarray:
        return _block_means(end, points=True)


def _block_means(planes: np.ndarray, points: bool) -> np.ndarray:
    """Of (cases, rank, *cells), which holds the cells' means, or `points` of a Fourier series."""
    n = planes.shape[-1]
    if points:
        waves = np.fft.fftfreq(n, 1 / n)
        apart = np.subtract.outer((np.arange(BLOCKS) + 0.5) / BLOCKS, (np.arange(n) + 0.5) / n)
        mean = np.cos(2 * np.pi * apart[..., None] * waves) @ np.sinc(waves / BLOCKS) / n
    else:
        mean = np.eye(BLOCKS).repeat(n // BLOCKS, 1) * BLOCKS / n
    return planes @ mean.T if planes.ndim == 3 else mean @ planes @ mean.T


@cache
def _exact(flow: Flow) -> np.ndarray:
    solver = Exponax(flow.finest, flow.finest // 16, 4, 1)
    return solver.block_means(solver.work(flow, False)())


def error(solver: Ours | Exponax, flow: Flow, end: np.ndarray) -> float:
    """The relative L1 error of a solver's last state, in its means over 16 blocks per axis."""
    exact = _exact(flow)
    return float(np.abs(solver.block_means(end) - exact).mean() / np.abs(exact).mean())


LINE, PLANE = Flow(1, 0.003, 100, 512), Flow(2, 0.01, 10, 96)
CHEAPEST = {  # by flow and allowed error
    (LINE, 0.03): (Ours("muscl", 16), Exponax(54, 3, 3, 2 / 3)),
    (LINE, 0.01): (Ours("muscl", 32), Exponax(80, 5, 3, 0.8)),
    (LINE, 0.001): (Ours("muscl", 112), Exponax(108, 12, 2, 0.9)),
    (PLANE, 0.03): (Ours("high-order", 20), Exponax(20, 1, 4, 0.9)),
    (PLANE, 0.01): (Ours("high-order", 24), Exponax(30, 3, 2, 1)),
    (PLANE, 0.001): (Ours("high-order", 36), Exponax(36, 2, 4, 0.9)),
}


def _seconds(solver: Ours | Exponax, flow: Flow, allowed: float, seconds: float) -> list[float]:
    """Forward, and with gradients. A setting that misses its error is not timed."""
    forward = solver.work(flow, gradient=False)
    if not (found := error(solver, flow, forward())) < allowed:
        raise UserError(f"{solver} has an error of {found:.2%}, where {allowed:.1%} is allowed")
    return [clock(work, seconds) for work in (forward, solver.work(flow, gradient=True))]


def measure(seconds: float) -> Iterator[Row]:
    if find_spec("exponax") is None:
        logging.getLogger("burgers_rl").warning("the Exponax rows need the 'bench' extra")
        return
    for (flow, allowed), pair in CHEAPEST.items():
        size, their_size = (describe(flow.cases, flow.domain(x.cells).cells) for x in pair)
        times = (_seconds(solver, flow, allowed, seconds) for solver in pair)
        for kind, ours, theirs in zip(("step", "gradient"), *times, strict=True):
            what = f"{pair[0].scheme} {kind}, error {100 * allowed:g}%"
            yield row(
                what, size, "steps", flow.cases * STEPS, ours, f"Exponax, {their_size}", theirs
            )
