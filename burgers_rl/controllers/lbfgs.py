"""L-BFGS on a batch of independent problems, each with its own curvature and step length."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

FIRST_STEP = 0.05  # root mean square of the step that is taken before any curvature is known
MAX_STEP = 16.0  # per coordinate: a solver's substeps grow with the speed at a trial point
WINDOW = 8  # iterations over which progress is judged

Cost = Callable[[Tensor], Tensor]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


@torch.inference_mode(False)
def minimise(
    cost_of: Callable[[Tensor], Cost],
    start: Tensor,
    iterations: int,
    memory: int = 6,
    tolerance: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The best point found for each row of `start`, and its cost.

    `cost_of(rows)` is the cost function of those rows, and each iteration evaluates it once. A row
    whose trial point is no better stays where it is and shortens its next step, so no row waits
    for another's line search. A row leaves once a window has gained less than `tolerance` of its
    cost.
    """

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            value = cost(point.reshape(-1, *start.shape[1:]))
            return value.detach()[:, None], torch.autograd.grad(value.sum(), point)[0]

    x, rows = start.flatten(1).clone(), torch.arange(len(start), device=start.device)
    cost = cost_of(rows)
    value, gradient = evaluate(x)
    points, values = x.clone(), value.clone()
    scale = FIRST_STEP / gradient.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
    length = torch.ones_like(value)
    history: deque[tuple[Tensor, ...]] = deque(maxlen=memory)
    for done in range(1, iterations + 1):
        direction, alphas = gradient.clone(), []
        for s, y, rho in reversed(history):
            alphas.append(rho * _dot(s, direction))
            direction.addcmul_(y, alphas[-1], value=-1)
        direction *= scale
        for s, y, rho in history:
            direction.addcmul_(s, alphas.pop() - rho * _dot(y, direction))
        s = (direction * -length).nan_to_num_(0, 0, 0)
        s *= (MAX_STEP / s.abs().amax(1, keepdim=True)).clamp_(max=1)
        new_value, new_gradient = evaluate(x + s)
        y = (new_gradient - gradient).nan_to_num_(0, 0, 0)
        curvature = _dot(s, y)
        better = (new_value < value) & (new_value + new_gradient.sum(1, keepdim=True)).isfinite()
        convex = (curvature > 1e-12) & (new_value < value + value.abs())
        history.append((s, y, torch.where(convex, 1 / curvature, 0)))
        scale = torch.where(convex, curvature / _dot(y, y), scale)
        x = torch.where(better, x + s, x)
        gradient = torch.where(better, new_gradient, gradient)
        value = torch.where(better, new_value, value)
        # At a kink of the scheme no step helps; a long one now and then gets past it.
        length = torch.where(better, (2 * length).clamp(max=1), 0.4 * length)
        length = torch.where(length < 1e-6, 1, length)
        if tolerance and done % WINDOW == 0:
            # A stiff row may spend its first windows on finding a step that is short enough.
            searching = (value == values[rows]) & (done <= 2 * WINDOW)
            stay = ((values[rows] - value > tolerance * value.abs()) | searching)[:, 0]
            points[rows], values[rows] = x, value
            if not stay.all():
                state = rows, x, value, gradient, scale, length
                rows, x, value, gradient, scale, length = (part[stay] for part in state)
                if not len(rows):
                    break
                history = deque([tuple(part[stay] for part in old) for old in history], memory)
                cost = cost_of(rows)
    points[rows], values[rows] = x, value
    return points.reshape(start.shape), values[:, 0]
