"""A scheme that is defined in torch and has an equivalent CPU kernel for its step and gradient.

The kernel serves plain CPU tensors. Other devices, forward mode, `torch.func`, tracing and
higher derivatives all run the definition.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from burgers_rl.base.errors import UserError
from burgers_rl.base.tracing import is_tracing
from burgers_rl.physics.scheme import Scheme, Setting

Array = np.ndarray
# From d loss / d next state, which it may overwrite, to d loss / d (u, force, boundary_values).
Vjp = Callable[[Array], tuple[Array, ...]]


@cache
def import_kernels(module: str) -> Any:
    """numba takes half a second to import, so kernels load on first use."""
    return importlib.import_module(f"{__package__}.{module}")


def _to_arrays(*tensors: Tensor | None) -> list[Any] | None:
    """Contiguous numpy views, or None unless all are plain CPU tensors."""
    arrays: list[Array | None] = []
    for x in tensors:
        if x is not None and not (x.is_cpu and forward_ad.unpack_dual(x).tangent is None):
            return None
        try:
            arrays.append(None if x is None else x.detach().contiguous().numpy())
        except RuntimeError:  # batched gradients, as in a vectorised Jacobian, have no storage
            return None
    return arrays


class AcceleratedScheme(Scheme):
    def integrate_in_torch(
        self, u: Tensor, force: Tensor, physics: Setting, values: Any, viscosity: Any
    ) -> Tensor:
        """The definition. `values` and `viscosity` are the `extras`, or None."""
        raise NotImplementedError

    def run_kernel(
        self, u: Array, force: Array, physics: Setting, values: Any, viscosity: Any
    ) -> tuple[Array, Vjp]:
        """`integrate_in_torch` on contiguous arrays, and its vector-Jacobian product."""
        raise NotImplementedError

    def step(
        self,
        u: Tensor,
        force: Tensor,
        physics: Setting,
        boundary_values: Tensor | None = None,
        viscosity: Tensor | None = None,
    ) -> Tensor:
        shape = physics.domain.field_shape
        if u.shape[1:] != shape or u.dtype not in (torch.float32, torch.float64):
            raise UserError(  # the kernels check no index
                f"the state must be a batch of {shape} in float32 or float64, "
                f"not {tuple(u.shape)} in {u.dtype}"
            )
        if force.shape != u.shape or force.dtype != u.dtype:
            force = force.to(u.dtype).expand_as(u)
        values = physics.boundaries.get_values(u) if boundary_values is None else boundary_values
        if values is not None:
            values = values.to(u.dtype).expand(len(u), *physics.boundaries.nominal.array.shape)
        if viscosity is not None:
            viscosity = viscosity.to(u.device).expand(len(u))
        has_adjoint = viscosity is None or not viscosity.requires_grad
        use_kernel = has_adjoint and not is_tracing()
        if not (arrays := use_kernel and _to_arrays(u, force, values, viscosity)):
            return self.integrate_in_torch(u, force, physics, values, viscosity)
        end, vjp = self.run_kernel(arrays[0], arrays[1], physics, *arrays[2:])
        needs_grad = u.requires_grad or force.requires_grad
        if torch.is_grad_enabled() and (
            needs_grad or (values is not None and values.requires_grad)
        ):
            return _KernelResult.apply(u, force, values, (self, physics, viscosity, end, vjp))
        return torch.from_numpy(end)


class _KernelResult(torch.autograd.Function):
    """Attaches a kernel's result to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, force: Tensor, values: Tensor | None, call: Any) -> Tensor:
        ctx.scheme, ctx.physics, ctx.viscosity, end, ctx.vjp_kernel = call
        ctx.save_for_backward(u, force, values)
        return torch.from_numpy(end)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad  # raises if an input has changed
        create_graph = torch.is_grad_enabled()
        if not create_graph and (arrays := _to_arrays(grad_output)):
            grads = ctx.vjp_kernel(arrays[0].copy())
            return tuple(
                torch.from_numpy(grads[k]) if need else None for k, need in enumerate(needed)
            )
        with torch.enable_grad():
            # Aliases give partial derivatives even where the force was computed from u.
            u, force, values = inputs = [None if x is None else x.view_as(x) for x in saved]
            end = ctx.scheme.integrate_in_torch(u, force, ctx.physics, values, ctx.viscosity)
        tracked = [x for x, need in zip(inputs, needed, strict=False) if need and x is not None]
        found = iter(torch.autograd.grad(end, tracked, grad_output, create_graph=create_graph))
        return tuple(next(found) if need else None for need in needed)
