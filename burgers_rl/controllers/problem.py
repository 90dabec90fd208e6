"""What a planner minimises: the cost of a sequence of actions, through a model."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from burgers_rl.physics.overflow import allow_overflow
from burgers_rl.task import Task
from burgers_rl.task.actuation import Drive
from burgers_rl.task.cost import Quadratic
from burgers_rl.task.scales import action_size, peaks
from burgers_rl.task.simulator import Simulator

# A force that acts throughout a step moves the state by dt * force only to first order, as the
# flow carries a part of it on. So the last action's closed form is iterated this many times.
CORRECTIONS = 3


def _give(reaching: Quadratic) -> float:
    """The factor on a plan's last row, which makes it about as stiff as the others."""
    return math.sqrt(max(1 - reaching.share, 0.03))


@dataclass(frozen=True)
class Problem:
    """Reach `goal` from `state` in `horizon` steps of `model`.

    A plan is (cases, horizon, action_size), or (cases, 1, action_size) for a constant action.
    Under a terminal cost, the last action is the closed-form correction plus a small multiple
    of the plan's last row. That takes the stiff terminal cost out of the search, and
    restricts nothing.
    """

    task: Task
    model: Simulator
    state: Tensor
    goal: Tensor
    horizon: int
    unit: Tensor  # (cases, 1, 1): the size of an action. Plans count in it, so any units will do.
    corrected: bool = True  # whether the last action has that closed form, if the cost has one

    @classmethod
    def of(
        cls, task: Task, model: Simulator, u: Tensor, goal: Tensor, horizon: int, unit: float = 0
    ) -> Self:
        """From the field `u`. Without a `unit`, each case gets its own."""
        start = cls(task, model, model.start(u), goal, horizon, u.new_full((len(u), 1, 1), unit))
        if unit:
            return start
        state, idle = start.state, task.actuation.drive(start.blank(1)[:, 0])
        with task.cost.seed_user_code(horizon):
            for _ in range(horizon):
                state = model.advance(state, idle)
        speed, gap = peaks(u).maximum(peaks(goal)), peaks(goal - model.view(state))
        size = action_size(task, speed, gap)
        return replace(start, unit=size.where(size > 0, 1)[:, None, None])

    def take(self, rows: Tensor) -> Self:
        """The problem of these cases, in this order."""
        parts = {name: getattr(self, name)[rows] for name in ("state", "goal", "unit")}
        return replace(self, model=self.model.take(rows), **parts)

    def plan_for(self, actions: Tensor) -> Tensor:
        """The plan that stands for these actions."""
        if not self.reaching:
            return actions / self.unit
        early = actions[:, :-1] / self.unit
        closed = self.run(torch.cat([early, self.blank(1)], 1))[0][:, -1:]
        return torch.cat(
            [early, (actions[:, -1:] - closed) / (self.unit * _give(self.reaching))], 1
        )

    @property
    def reaching(self) -> Quadratic | None:
        return self.task.cost.reaching if self.corrected else None

    def blank(self, rows: int) -> Tensor:
        return self.goal.new_zeros(len(self.goal), rows, self.task.action_size)

    def spelled_out(self, plan: Tensor) -> Tensor:
        if plan.shape[1] == self.horizon:
            return plan
        last = self.blank(1) if self.reaching else plan
        return torch.cat([plan.expand(-1, self.horizon - 1, -1), last], 1)

    def run(self, plan: Tensor) -> tuple[Tensor, Tensor]:
        """The actions that the plan stands for, and their cost: NaN where user code overflows."""
        with self.task.cost.seed_user_code(self.horizon), allow_overflow():
            return self._simulate_plan(plan)

    def replace_overflowing(self, plan: Tensor) -> Tensor:
        """`plan`, with zero actions for the cases whose cost a search could not start from."""
        if not self.task.cost.has_user_code:
            return plan
        is_finite = self.run(plan)[1].isfinite()
        if is_finite.all():
            return plan
        zero = self.blank(plan.shape[1])
        fallback = self.plan_for(zero) if plan.shape[1] == self.horizon else zero
        return torch.where(is_finite[:, None, None], plan, fallback)

    def _simulate_plan(self, plan: Tensor) -> tuple[Tensor, Tensor]:
        task, model, state = self.task, self.model, self.state
        actuation, reaching = task.actuation, self.reaching
        actions, fields = self.spelled_out(plan) * self.unit, [model.view(state)]
        early = actuation.drive(actions[:, :-1])
        values = early.boundary_values
        each_step = [None] * self.horizon if values is None else values.unbind(1)
        for force, sides in zip(early.force.unbind(1), each_step, strict=False):
            state = model.advance(state, Drive(force, force, boundary_values=sides))
            fields.append(model.view(state))
        last = actions[:, -1]
        if reaching:
            closing = torch.zeros_like(last)
            for _ in range(CORRECTIONS if task.solver.force_lead else 1):
                end = model.view(model.advance(state, actuation.drive(closing)))
                missing = task.actions(task.cost.miss(end, self.goal))
                closing = closing.add(missing, alpha=1 / task.dt) * reaching.share
            last = closing.add(last, alpha=_give(reaching))
            actions = torch.cat([actions[:, :-1], last[:, None]], 1)
        fields.append(model.view(model.advance(state, actuation.drive(last))))
        return actions, task.cost.total(fields, actuation.drive(actions), self.goal)

    def cost(self, plan: Tensor) -> Tensor:
        """In units of the squared action."""
        cost = self.run(plan)[1] / self.unit.flatten() ** 2
        bound = self.task.max_force / self.unit
        clips_actions = self.task.clip_force and not self.task.actuators
        if not clips_actions or not (plan.detach().abs() > bound).any():
            return cost
        # Beyond the bound the force has no gradient, so pull such actions back to it.
        return cost + (plan.abs() - bound).relu().square().sum((1, 2))
