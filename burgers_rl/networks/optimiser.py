"""Adam, or SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient statistics.

This is not a `torch.optim.Optimizer`, whose constructor spends a second importing the compiler.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from burgers_rl.base.errors import NonFiniteError

Method = Literal["soap", "adam"]
SPIKE = 2.0  # a gradient is clipped to this multiple of the recent norm
WARM_UP = 10  # steps
MAX_SIDE = 1024  # a longer side of a matrix keeps its own axes: its eigenbasis would cost too much


def _real(x: Tensor) -> Tensor:
    """A complex tensor as its real and imaginary parts, in the same memory."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _rotate(left: Tensor, x: Tensor, right: Tensor) -> None:
    """x = left @ x @ right, where an empty matrix stands for the identity."""
    turned = left @ x if left.numel() else x.clone()
    if right.numel():
        torch.mm(turned, right, out=x)
    else:
        x.copy_(turned)


def _turn(frame: list[Tensor], mean: Tensor, square: Tensor) -> None:
    """Move to new eigenbases, taking both moments along."""
    turns = []
    for covariance, basis in zip(frame[:2], frame[2:], strict=True):
        scaled = covariance.double() / covariance.trace().clamp(min=1e-30)
        new = torch.linalg.eigh(scaled + 1e-9 * torch.eye(len(basis)).to(scaled))[1].to(basis)
        turns.append(new.T @ basis)
        basis.copy_(new)
    _rotate(turns[0], mean, turns[1].T)
    _rotate(turns[0].square(), square, turns[1].square().T)


class Optimiser:
    """SOAP treats a weight as a matrix, its first axis by the others; vectors get plain Adam.

    Frozen parameters are left alone. `refresh` is the number of steps between
    eigendecompositions. Under torchrun, gradients are averaged over the workers.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        method: Method = "soap",
        betas: tuple[float, float] = (0.9, 0.99),
        refresh: int = 20,
    ) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.symmetrise: Callable[[Tensor], None] = lambda flat: None
        self.betas, self.refresh, self.steps, self.norm = betas, refresh, 0, 0.0
        self._alone = False
        weights = [_real(p) for p in self.parameters]
        sizes = [w.numel() for w in weights]
        # Flat over all weights: the gradient and then the step, and Adam's two moments.
        self._work, self.mean, self.square = flat = weights[0].new_zeros(3, sum(sizes))
        parts = flat.split(sizes, 1)
        self._views = [part[0].view_as(w) for part, w in zip(parts, weights, strict=True)]
        self._matrices = [
            part.view(3, len(p), -1).unbind()
            for part, p in zip(parts, self.parameters, strict=True)
            if method == "soap" and p.ndim >= 2 and p.numel()
        ]
        # Per matrix: the gradient's covariances over rows and columns, then their eigenvectors.
        self.frames = []
        for matrix, _, _ in self._matrices:
            bases = [torch.eye(n if n <= MAX_SIDE else 0).to(matrix) for n in matrix.shape]
            self.frames.append([*map(torch.zeros_like, bases), *bases])

    def descend(self, loss: Tensor, learning_rate: float) -> None:
        """One step down `loss`. Other networks that it passes through get no gradient."""
        for p in self.parameters:
            p.grad = None
        loss.backward(inputs=self.parameters)
        self.step(learning_rate)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        work = self._work
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        torch._foreach_copy_(self._views, [_real(grad) for grad in grads])
        if distributed.is_initialized() and not self._alone:
            distributed.all_reduce(work)
            work /= distributed.get_world_size()
        self.symmetrise(work)
        self._clip()
        self.steps += 1
        for (gradient, mean, square), frame in zip(self._matrices, self.frames, strict=True):
            for covariance, x in zip(frame, (gradient, gradient.T), strict=False):
                if covariance.numel():
                    covariance.addmm_(x, x.T, beta=self.betas[1])
            # The decomposition's cost is cubic, so a wide matrix waits longer for it.
            wait = self.refresh * max(1, max(*frame[0].shape, *frame[1].shape) // 160)
            if self.steps % wait == 0 or self.steps in (1, 2, 4, 8):
                _turn(frame, mean, square)
            _rotate(frame[2].T, gradient, frame[3])
        self.mean.lerp_(work, 1 - self.betas[0])
        self.square.lerp_(work.square_(), 1 - self.betas[1])
        first, second = (1 - beta**self.steps for beta in self.betas)
        torch.div(self.mean, (self.square / second).sqrt_().add_(1e-8 + 1e-6 * self.norm), out=work)
        for (step, _, _), (_, _, left, right) in zip(self._matrices, self.frames, strict=True):
            _rotate(left, step, right.T)
        self.symmetrise(work)
        rate = learning_rate * min(1, self.steps / WARM_UP)
        torch._foreach_add_([_real(p) for p in self.parameters], self._views, alpha=-rate / first)

    def _clip(self) -> None:
        norm = self._work.norm()
        if not norm.isfinite():
            raise NonFiniteError("the loss or its gradient turned non-finite")
        size = float(norm)
        if self.norm and size > SPIKE * self.norm:
            self._work *= SPIKE * self.norm / size
            size = SPIKE * self.norm
        self.norm = 0.9 * self.norm + 0.1 * size if self.norm else size

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Take steps without the other workers, which must then `follow`."""
        self._alone = True
        try:
            yield
        finally:
            self._alone = False

    @torch.no_grad()
    def follow(self, rank: int) -> None:
        """Give every worker the weights and the state that worker `rank` has."""
        counts = torch.tensor([self.steps, self.norm], dtype=torch.float64)
        distributed.broadcast(counts, rank)
        self.steps, self.norm = int(counts[0]), float(counts[1])
        tensors = [*map(_real, self.parameters), self.mean, self.square, *chain(*self.frames)]
        distributed.broadcast(flat := torch.cat([x.flatten() for x in tensors]), rank)
        for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    def state_dict(self) -> dict[str, Any]:
        moments = {"mean": self.mean, "square": self.square, "frames": self.frames}
        return {"steps": self.steps, "norm": self.norm, **moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.norm = state["steps"], state["norm"]
        self.mean.copy_(state["mean"])
        self.square.copy_(state["square"])
        self.frames = [[x.to(self.mean, copy=True) for x in frame] for frame in state["frames"]]
