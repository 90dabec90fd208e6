"""Feedback on a forecast."""

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.controllers.problem import CORRECTIONS
from burgers_rl.rollouts import Controller
from burgers_rl.task import Task
from burgers_rl.task.simulator import Simulator


class Nudging(Controller):
    """force = (goal - the unforced forecast to the final time) / the time left.

    Where the scheme holds the force through a step, the last force is corrected by the same rule.
    Each step forecasts all remaining steps, so an episode's work is quadratic in `step_count`.
    """

    uses = "solver"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not task.by_field:
            raise UserError(
                "nudging pushes the cells that it sees: no sensors, no boundary control"
            )
        self.simulator = Simulator(task, forecast=True)

    def act(self, obs: Tensor) -> Tensor:
        task, simulator = self.task, self.simulator
        u, goal, left = task.read(obs)
        left = left.reshape(-1, *[1] * len(task.field_shape))
        idle = task.actuation.drive(obs.new_zeros(len(obs), task.action_size))
        forecast = simulator.start(u)
        horizon = int(left.max())
        with task.cost.seed_user_code(horizon):
            for k in range(horizon):
                forecast = torch.where(left > k, simulator.advance(forecast, idle), forecast)
        gap = task.sensing.measure(goal - simulator.view(forecast))
        force = gap / (left * task.dt)
        for _ in range(CORRECTIONS - 1 if task.solver.force_lead and left.min() == 1 else 0):
            end = simulator.step(u, task.actuation.drive(task.actions(force)))
            force = force + (left == 1) * task.sensing.measure(goal - end) / task.dt
        return task.actions(force)
