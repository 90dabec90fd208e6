"""The linear-quadratic regulator of the plant linearised about the goal.

With x = u - goal, a step is x' = A x + B a + c. The drift c is not zero, since the goal need not
be at rest, so the state gets a last entry of 1 and the model becomes linear in (x, 1).
"""

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.controllers.estimators import DRIFT, Estimator
from burgers_rl.controllers.mpc import steps_left
from burgers_rl.rollouts import Controller
from burgers_rl.task import Task
from burgers_rl.task.simulator import Simulator
from burgers_rl.task.task import MAX_VALUES

MAX_STATE = 512  # values in a field; the work grows as the cube
JACOBIAN_VALUES = 2**17  # differentiated at once
# The linear model errs most at the start, far from the goal. The filter must not trust it.
LINEAR_DRIFT = 5 * DRIFT


@torch.enable_grad()
def _linearise(task: Task, goal: Tensor) -> tuple[Tensor, Tensor]:
    """[A c] and B of each goal, in float64."""
    count, size, model = len(goal), goal[0].numel(), Simulator(task, forecast=True)
    held = task.actuation.holding(goal)
    # One copy of a case per row of its Jacobians.
    u, actions = (x.repeat_interleave(size, 0).requires_grad_() for x in (goal, held))
    with task.cost.seed_user_code(0):
        after = model.step(u, task.actuation.drive(actions)).reshape(count, size, size)
    grads = torch.autograd.grad(after.diagonal(dim1=1, dim2=2).sum(), (u, actions))
    a, b = (x.reshape(count, size, -1).double() for x in grads)
    drift = (after.detach()[:, 0] - goal.flatten(1)).double()[..., None]
    return torch.cat([a, drift - b @ held.double()[..., None]], 2), b


def _gains(task: Task, a: Tensor, b: Tensor, horizon: int) -> list[Tensor]:
    """The Riccati recursion. The action is -gain (x, 1); the last step's gain comes first."""
    running, effort, final = (x.to(a) for x in task.cost.matrices())
    if task.hidden_cells:  # it cannot aim at the part of the goal that it does not see
        running, final = (x * task.sensing.seen.like(x).flatten() for x in (running, final))
    running, final = (torch.cat([x, x.new_zeros(1)]).diag() for x in (running, final))
    a, b = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (a, b))
    a[:, -1, -1] = 1
    to_go, gains = final + running * (task.state_cost_at == "end"), []
    for _ in range(horizon):
        weighted = b.mT @ to_go
        curvature = effort + weighted @ b
        # An action that does nothing and costs nothing would make this singular.
        ridge = 1e-12 * curvature.diagonal(dim1=1, dim2=2).amax(1).clamp(min=1e-200)
        curvature.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
        gain = torch.linalg.solve(curvature, weighted @ a)
        closed = a - b @ gain
        to_go = running + gain.mT @ effort @ gain + closed.mT @ to_go @ closed
        gains.append(gain.float())
    return gains


class KalmanFilter(Estimator):
    def __init__(self, task: Task, a: Tensor, b: Tensor, readings: Tensor, goal: Tensor) -> None:
        super().__init__(task, readings.double(), goal.double(), count=512)
        self.a, self.drift, self.b = a[..., :-1], a[..., -1:].mT, b
        self.goal = goal.double().flatten(1)[:, None]
        self.mean = self.starts.mean(1, keepdim=True)
        spread, smooth = self.starts - self.mean, self.smooth
        self.covariance = spread.mT @ spread / len(smooth)
        self.disturbance = (LINEAR_DRIFT * self.size) ** 2 * (smooth.T @ smooth / len(smooth))
        self.disturbance.diagonal(dim1=1, dim2=2).add_(task.process_noise**2 * task.dt)

    def move(self, fields: Tensor, actions: Tensor) -> Tensor:
        push = actions.double()[:, None] @ self.b.mT
        return self.goal + (fields - self.goal) @ self.a.mT + push + self.drift

    def predict(self, actions: Tensor) -> None:
        self.mean = self.move(self.mean, actions)
        self.covariance = self.a @ self.covariance @ self.a.mT + self.disturbance

    def correct(self, readings: Tensor) -> Tensor:
        cross = self.measure(self.covariance).mT  # C P, for readings C x
        innovation = self.measure(cross) + self.variance * torch.eye(cross.shape[1]).to(cross)
        gain = torch.linalg.solve(innovation, cross)
        self.mean = self.mean + (readings[:, None] - self.measure(self.mean)) @ gain
        covariance = self.covariance - cross.mT @ gain
        self.covariance = (covariance + covariance.mT) / 2
        return self.mean[:, 0]


class Lqr(Controller):
    """Over the steps left, with a Kalman filter where it does not see the whole field."""

    uses = "the solver's linearisation about the goal"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if (size := task.domain.size * task.domain.rank) > MAX_STATE:
            raise UserError(
                f"lqr takes fields of up to {MAX_STATE} values, and cells gives {size:,}"
            )
        task.cost.matrices()
        task.require_gradients("lqr", forecast=True)
        self._filtered = bool(task.hidden_cells) or not task.sensing.whole_field
        self.reset()

    def reset(self) -> None:
        self._gains: list[Tensor] = []

    def _design(self, readings: Tensor, goal: Tensor, horizon: int) -> None:
        task, size = self.task, goal[0].numel()
        distinct, self._which = goal.unique(dim=0, return_inverse=True)
        if len(distinct) * horizon * task.action_size * size > MAX_VALUES:
            raise UserError(f"lqr's gains for {len(goal):,} cases are too large; give fewer cases")
        parts = [_linearise(task, x) for x in distinct.split(max(1, JACOBIAN_VALUES // size**2))]
        a, b = (torch.cat(x) for x in zip(*parts, strict=True))
        self._gains = _gains(task, a, b, horizon)
        if self._filtered:
            self._filter = KalmanFilter(task, a[self._which], b[self._which], readings, goal)

    @torch.inference_mode(False)
    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        u, goal, left = self.task.read(obs.clone())
        horizon = steps_left(left)
        if len(self._gains) != horizon or len(self._which) != len(u):
            self._design(u, goal, horizon)
        if self._filtered:
            u = self._filter.estimate(u).to(goal)
        state = torch.cat([(u - goal).flatten(1), goal.new_ones(len(u), 1)], 1)
        action = -(self._gains.pop()[self._which].to(state) @ state[..., None])[..., 0]
        if self._filtered:
            self._filter.acted(action)
        return action
