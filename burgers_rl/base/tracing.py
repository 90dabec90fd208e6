"""Whether tensors may be handed to a numba kernel."""

import torch


def is_tracing() -> bool:
    """True under torch.compile, torch.export and torch.func, whose tensors have no storage."""
    # torch has no public query for torch.func. This is the one that `Function.apply` makes.
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
