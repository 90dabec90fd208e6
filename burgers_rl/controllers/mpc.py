"""Model-predictive control: plan to the final time, take one step, and plan again."""

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.controllers import optimal
from burgers_rl.controllers.estimators import EnsembleFilter
from burgers_rl.controllers.planners import Planner, gradient
from burgers_rl.controllers.problem import Problem
from burgers_rl.rollouts import Controller
from burgers_rl.task import Task
from burgers_rl.task.simulator import Simulator, Step


def steps_left(left: Tensor) -> int:
    horizon = int(left[0])
    if horizon < 1 or (left != horizon).any():
        raise UserError("a planner needs a batch that is at one time, before the last step")
    return horizon


class Mpc(Controller):
    """Each plan starts from what is left of the last one.

    `model` replaces the solver, and `unit` is then the size of an action.
    """

    uses = "solver, its gradients"

    def __init__(
        self,
        task: Task,
        model: Step | None = None,
        planner: Planner = gradient,
        first_iterations: int = 60,
        iterations: int = 6,
        unit: float = 0,
    ) -> None:
        super().__init__(task)
        self.model, self.planner, self.unit = Simulator(task, model, forecast=True), planner, unit
        self.first_iterations, self.iterations = first_iterations, iterations
        self._exact = model is None and planner is gradient
        if self._exact:
            task.require_gradients("mpc", forecast=True)
        self._filtered = not task.sensing.whole_field or (self._exact and bool(task.hidden_cells))
        # It cannot aim at the part of the goal that it does not see.
        self._believed_task = task.changed({"score_hidden": not task.hidden_cells})
        self.reset()

    def reset(self) -> None:
        self._plan: Tensor | None = None

    def _first_plan(self, problem: Problem) -> Tensor:
        iterations = self.first_iterations
        if self._exact:
            start = optimal.best_constant(problem, iterations)
            return optimal.descend(problem, start, iterations)[0]
        constant, _ = self.planner(problem, problem.blank(1), iterations // 3)
        return self.planner(problem, problem.spelled_out(constant), iterations)[0]

    @torch.inference_mode(False)
    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        task, model, plan = self.task, self.model, self._plan
        u, goal, left = task.read(obs.clone())
        horizon = steps_left(left)
        if plan is not None and plan.shape[:2] != (len(u), horizon):
            plan = None
        if self._filtered:
            if plan is None:
                self._filter = EnsembleFilter(task, model, u, goal)
            u = self._filter.estimate(u)
        elif task.hidden_cells and plan is not None:  # a learned model fills in its own forecast
            u = self._expected.lerp(u, task.sensing.seen.like(u))
        if plan is None:
            problem = Problem.of(self._believed_task, model, u, goal, horizon, self.unit)
            plan = self._first_plan(problem)
        else:
            problem = Problem(self._believed_task, model, model.start(u), goal, horizon, self._unit)
            plan, _ = self.planner(problem, problem.replace_overflowing(plan), self.iterations)
        action = plan[:, 0] * problem.unit[:, 0] if horizon > 1 else problem.run(plan)[0][:, 0]
        self._plan = plan[:, 1:]
        self._unit: Tensor = problem.unit
        if self._filtered:
            self._filter.acted(action)
        elif task.hidden_cells:
            self._expected: Tensor = model.step(u, task.actuation.drive(action))
        return action
