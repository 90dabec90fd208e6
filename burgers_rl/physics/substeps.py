"""Substep counts that differ between the cases of a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError

MAX_SUBSTEPS = 100_000  # per control interval


def check_substep_count(count: float) -> None:
    if count > MAX_SUBSTEPS:
        raise UserError(
            f"a step needs {count:,.0f} substeps; the limit is {MAX_SUBSTEPS:,}. "
            "Lower dt, or set max_force."
        )


def round_up_counts(needed: Tensor, minimum: int) -> Tensor:
    """Whole counts, as floats. A non-finite case takes `minimum` substeps and stays non-finite."""
    return needed.nan_to_num(0, 0).ceil().clamp(min=minimum)


class _DistinctValues(torch.autograd.Function):
    """`unique` over the whole batch, also under `torch.func.vmap`, where a loop bound is shared."""

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.unique()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, values: Tensor) -> tuple[Tensor, None]:
        return _DistinctValues.apply(values), None


def get_distinct_counts(counts: Tensor) -> list[int]:
    """In ascending order. This waits for the device."""
    distinct = [int(count) for count in _DistinctValues.apply(counts.detach())] or [0]
    check_substep_count(distinct[-1])
    return distinct


def repeat_substep(
    substep: Callable[[Tensor, Tensor], Tensor], u: Tensor, counts: Tensor, dt: float
) -> Tensor:
    """Apply `substep(u, h)` to each case `counts` times, with h = dt / counts.

    `counts` broadcasts against `u`. A case that has finished takes substeps with h = 0.
    """
    length = (dt / counts).to(u.dtype)
    for index in range(get_distinct_counts(counts)[-1]):
        u = substep(u, length * (index < counts))
    return u
