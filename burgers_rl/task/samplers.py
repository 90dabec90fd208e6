"""Random initial states and ground-truth forces. Positions are fractions of the length.

Each sampler takes one row of uniform numbers per case, so the first cases of a larger draw
are the cases of a smaller one.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.task.simulator import pushed
from burgers_rl.task.task import Task

Span = tuple[float, float]
SAFE_LIMIT = 0.8


def sample(task: Task, count: int, rng: np.random.Generator) -> Mapping[str, Any]:
    """Arrays by name: `initial`, and `force` or `goal` or both."""
    sampler = BUILT_IN.get(task.sampler) or plugins.load(task.sampler)
    with plugins.blaming(task.sampler):
        drawn = sampler(task, count, rng)
    if not isinstance(drawn, Mapping) or "initial" not in drawn:
        raise UserError(f"{task.sampler} must return a dict with 'initial', and 'goal' or 'force'")
    return drawn


def _scale(uniform: np.ndarray, span: Span) -> np.ndarray:
    return (span[0] + (span[1] - span[0]) * uniform).astype(np.float32)[..., None]


def _gaussian(
    x: np.ndarray, uniform: np.ndarray, centre: Span, sigma: Span, periodic: bool = False
) -> np.ndarray:
    """(..., len(x)) from uniform (..., 2)."""
    distance = x.astype(np.float32) - _scale(uniform[..., 0], centre)
    if periodic:
        distance -= distance.round()
    # The floor keeps the tails out of the subnormal range, where arithmetic is slow.
    return np.exp(np.maximum(-0.5 * (distance / _scale(uniform[..., 1], sigma)) ** 2, -30))


def _bump(task: Task, uniform: np.ndarray, height: Span, centre: Span, sigma: Span) -> np.ndarray:
    """A bump per case from uniform (count, 3 rank). In 2D all components share its outline."""
    rank = task.domain.rank
    outline = [
        _gaussian(x, uniform[:, rank + 2 * axis :], centre, sigma, task.domain.periodic)
        for axis, x in enumerate(task.axes())
    ]
    heights = task.amplitude * _scale(uniform[:, :rank], height)[..., 0]
    if rank == 1:
        return heights * outline[0]
    return (outline[0][:, :, None] * outline[1][:, None])[..., None] * heights[:, None, None]


def _initial(task: Task, uniform: np.ndarray, height: float) -> np.ndarray:
    """Bumps of alternating sign, evenly spread, from uniform (bumps, count, 3 rank)."""
    middles = np.linspace(0.3, 0.7, task.bumps)
    bumps = [
        _bump(task, row, (0, height * (-1) ** k), (middle - 0.1, middle + 0.1), (0.05, 0.15))
        for k, (row, middle) in enumerate(zip(uniform, middles, strict=True))
    ]
    return sum(bumps[1:], bumps[0])


def _bumps(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    uniform = rng.random((count, task.bumps + 1, 3 * task.domain.rank)).swapaxes(0, 1)
    force = _bump(task, uniform[-1], (-1.6, 1.6), (0.4, 0.6), (0.1, 0.4))
    return {"initial": _initial(task, uniform[:-1], 3), "force": force}


def _diffphycon(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The recipe of Wei et al. (2024): a force of up to eight space-time Gaussians."""
    task.check_size(count, "cases", task.step_count)
    uniform = rng.random((count, 3 * task.bumps + 8 * 6))
    start = uniform[:, : 3 * task.bumps].reshape(count, -1, 3).swapaxes(0, 1)
    terms = uniform[:, 3 * task.bumps :].reshape(count, 8, 6)
    kept = (terms[..., :1] < 0.5) | (np.arange(8) == 0)[:, None]
    strength = kept * _scale(terms[..., 1], (-1.5, 1.5)) * (4 if task.unforced_cells else 2)
    times = np.arange(1, task.step_count + 1) / (task.step_count + 1)
    in_space = _gaussian(task.axes()[0], terms[..., 2:], (0, 1), (0.05, 0.2))
    in_time = _gaussian(times, terms[..., 4:], (0, 1), (0.05, 0.2))
    force = (task.amplitude * strength * in_time).swapaxes(1, 2) @ in_space
    return {"initial": _initial(task, start, 2), "force": force}


def _safe_blocks(
    task: Task, count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The wanted starts and forces in each of `count` blocks of 512 draws.

    The blocks have one size, so small draws begin large ones. They are simulated together, which
    is quicker, but each is handed out with `rng` where that block left it.
    """
    limit, blocks, states = SAFE_LIMIT * task.amplitude, [], []
    for k in range(count):
        drawn = _diffphycon(task, 512, rng)
        calm = np.abs(drawn["initial"]).max(1) <= limit
        blocks.append((drawn["initial"][calm], drawn["force"][calm], np.full(calm.sum(), k)))
        states.append(rng.bit_generator.state)
    initial, force, block = map(np.concatenate, zip(*blocks, strict=True))
    wanted = np.zeros(len(block), bool)
    if len(block):
        peaks = np.stack([u.abs().amax(1) for u in pushed(task, initial, force)], 1)
        wanted = (peaks[:, -1] <= limit) & (peaks.max(1) > limit)
    for k, state in enumerate(states):
        rng.bit_generator.state = state
        yield initial[wanted & (block == k)], force[wanted & (block == k)]


def _safe(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """DiffPhyCon's cases that keep the limit at both ends, and whose ground truth breaks it."""
    kept, found = [], 0
    while found < count:
        for block in _safe_blocks(task, min(8, 1 + (count - found) // 8), rng):  # about 8 in each
            kept.append(block)
            found += len(block[0])
            if len(kept) > 20 + 20 * found:
                raise UserError("the safe sampler finds no cases that break its limit on this task")
            if found >= count:
                break
    initial, force = (np.concatenate(parts)[:count] for parts in zip(*kept, strict=True))
    return {"initial": initial, "force": force}


def _shock(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """From bumps at half height to a standing shock, -a tanh(a (x - c) / (2 viscosity))."""
    uniform = rng.random((count, task.bumps + 1, 3)).swapaxes(0, 1)
    height = task.amplitude * _scale(uniform[-1, :, 0], (0.5, 1))
    distance = task.length * (task.axes()[0] - _scale(uniform[-1, :, 1], (0.3, 0.7)))
    goal = -height * np.tanh(height * distance / (2 * task.usual_viscosity))
    return {"initial": _initial(task, uniform[:-1], 1.5), "goal": goal}


def _pulse(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """controlgym's start, A sech((x - 0.5) / s), and a goal of zero."""
    uniform = rng.random((count, 2)).T
    outline = 1 / np.cosh((task.axes()[0] - 0.5) / _scale(uniform[1], (0.04, 0.06)))
    initial = task.amplitude * _scale(uniform[0], (0.9, 1.1)) * outline
    return {"initial": initial, "goal": np.zeros_like(initial)}


def _pulse_to_wave(task: Task, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    drawn = _pulse(task, count, rng)
    drawn["goal"] += 0.1 * task.amplitude * np.cos(2 * np.pi * task.axes()[0])
    return drawn


BUILT_IN: dict[str, Callable[[Task, int, np.random.Generator], dict[str, np.ndarray]]] = {
    "bumps": _bumps,
    "diffphycon": _diffphycon,
    "safe": _safe,
    "shock": _shock,
    "pulse": _pulse,
    "pulse-to-wave": _pulse_to_wave,
}
