"""The user's own equation, `f(u, force, task)`, behind the same door as the built-in schemes."""

import torch
from torch import Tensor

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.physics.overflow import is_overflow_allowed
from burgers_rl.physics.scheme import Scheme, Setting


class OwnScheme(Scheme):
    force_is_impulse = False  # not known

    def __init__(self, name: str) -> None:
        self.name = name

    def stable_substeps(self, diffusion: float) -> int:
        return 1  # its stability is its author's to know

    @torch.inference_mode(False)
    @torch.enable_grad()
    def require_gradients(self, physics: Setting) -> None:
        """By each input alone, as a step through numpy may still add the force in torch."""
        shape = (1, *physics.domain.field_shape)
        for tracked in range(2):
            inputs = [torch.full(shape, 1e-3, dtype=torch.float32) for _ in range(2)]
            inputs[tracked].requires_grad_()
            self.step(inputs[0], inputs[1], physics)

    def step(self, u: Tensor, force: Tensor, physics: Setting) -> Tensor:
        return call_own(f"the scheme {self.name}", self.name, u.shape, u, force, physics)


def call_own(what: str, name: str, shape: tuple[int, ...], *args: object) -> Tensor:
    """Call the user's torch function on copies of `args`, and check what comes back."""
    function = plugins.load(name)
    tensors = [x for x in args if isinstance(x, Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if is_overflow_allowed() and not all(x.detach().sum().isfinite() for x in tensors):
        # The function may raise on a NaN, or spread it over the batch, so it never gets one.
        overflowed = ~torch.stack([x.flatten(1).isfinite().all(1) for x in tensors]).all(0)
        rows = overflowed.nonzero()[:, 0]
        if len(rows):
            cleared = (x.index_fill(0, rows, 0) if isinstance(x, Tensor) else x for x in args)
            return call_own(what, name, shape, *cleared).index_fill(0, rows, torch.nan)
    with plugins.blaming(what):
        result = function(*(x.clone() if isinstance(x, Tensor) else x for x in args))
    if not isinstance(result, Tensor) or result.shape != shape or result.is_complex():
        got = f"a {type(result).__name__}"
        if isinstance(result, Tensor):
            got = f"{tuple(result.shape)} in {result.dtype}"
        raise UserError(f"{what} must return a real tensor of shape {tuple(shape)}, not {got}")
    is_rejected = not (is_overflow_allowed() or result.isfinite().all())
    if is_rejected and all(x.isfinite().all() for x in tensors):
        raise UserError(f"{what} returned a NaN or an infinity")
    if needs_gradient and not result.requires_grad and result.any():  # zeros need none
        raise UserError(f"{what} gives no gradients, and this method needs them")
    return result.to(tensors[0])
