"""Weights are float32, like observations, whatever `torch.get_default_dtype()` is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_float32() -> Iterator[None]:
    """For constructors that take no dtype: the user's network, and stable-baselines3's policy.

    Converting afterwards would give other weights, since random values depend on the dtype.
    """
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
