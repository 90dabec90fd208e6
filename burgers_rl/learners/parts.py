"""Saving and restoring what a learner lists in `parts`."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor


def saved(part: Any) -> Any:
    """Tensors, arrays and JSON values in nested dicts, lists and tuples."""
    if hasattr(part, "state_dict"):
        return part.state_dict()
    if isinstance(part, Mapping):
        return {key: saved(value) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return (list if isinstance(part, list) else tuple)(map(saved, part))
    return part.detach() if isinstance(part, Tensor) else part


def restored(part: Any, stored: Any, optimised: Container[int]) -> Any:
    """`part` with the values of `stored`. `optimised` has the ids of the optimisers' tensors.

    Whatever an optimiser may hold is changed in place, or it would go on training the old one.
    """
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(stored)
        return part
    if isinstance(part, Tensor) and isinstance(stored, Tensor):
        if id(part) in optimised or (part.requires_grad and part.is_leaf):
            part.detach().copy_(stored)
            return part
        return stored.to(part.device)
    if isinstance(part, dict) and isinstance(stored, dict):
        values = {key: restored(part.get(key), value, optimised) for key, value in stored.items()}
        part.clear()  # the same object, since it may be a defaultdict or a Counter
        part |= values
        return part
    if isinstance(part, list | tuple) and isinstance(stored, list | tuple):
        old = [*part, *[None] * len(stored)]  # a list may have grown since it was built
        return type(stored)(restored(a, b, optimised) for a, b in zip(old, stored, strict=False))
    return stored
