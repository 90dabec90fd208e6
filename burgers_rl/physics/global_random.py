"""Seeding the global generators, from which a user's `scheme` or `running_cost` may draw."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.streams import GLOBAL_GENERATOR_LOCK

SEED_LIMIT = 2**32  # of numpy's global generator


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed torch's, numpy's and Python's generators in the block, and restore them afterwards."""
    with GLOBAL_GENERATOR_LOCK:
        generators = torch.default_generator, *torch.cuda.default_generators
        torch_states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed % SEED_LIMIT)
        random.seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _get_global_state() -> tuple[Any, ...]:
    generators = torch.default_generator, *torch.cuda.default_generators
    torch_states = [generator.get_state().numpy().tobytes() for generator in generators]
    _, key, *position = np.random.get_state()
    return torch_states, np.asarray(key).tobytes(), position, random.getstate()


def call_with_case_seeds(
    function: Callable[[slice], tuple[Tensor, ...]], seeds: Sequence[int], per_case: bool = True
) -> tuple[Tensor, ...]:
    """`function(rows)` for a whole batch, with the global generators seeded from `seeds`.

    With `per_case`, a function that draws from them is called again for each row with that row's
    seed, so that no case's result depends on its batch.
    """
    per_case = per_case and len(seeds) > 1
    with seed_global_generators(sum(seeds)):
        state_before = per_case and _get_global_state()
        results = function(slice(None))
        if not per_case or state_before == _get_global_state():
            return results
    parts = []
    for row, seed in enumerate(seeds):
        with seed_global_generators(seed):
            parts.append(function(slice(row, row + 1)))
    return tuple(map(torch.cat, zip(*parts, strict=True)))
