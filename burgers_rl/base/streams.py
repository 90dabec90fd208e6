"""Random streams. Each purpose has its own, so no seed can make two of them coincide."""

import threading
from enum import IntEnum

import numpy as np

from burgers_rl.base.errors import UserError

MAX_SEED = 2**63 - 1  # the largest integer that TOML holds
# Hold this while seeding, using or restoring the global generators of torch and numpy.
GLOBAL_GENERATOR_LOCK = threading.RLock()


class Stream(IntEnum):
    """The values are part of the stored formats: they decide which cases a seed draws."""

    TRAIN = 1
    VALIDATION = 2
    TEST = 3
    GENERATE = 4
    FIXED_SET = 5
    ENV = 6
    NOISE = 7
    WEIGHTS = 8
    PLANNER = 9
    RECORD = 10
    SCALES = 11


def generator(stream: Stream, seed: int = 0, *counters: int) -> np.random.Generator:
    """The generator for one purpose, seed and position, such as an iteration number."""
    if not 0 <= seed <= MAX_SEED:
        raise UserError(f"seed must be between 0 and 2**63 - 1, not {seed}")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *counters)))
