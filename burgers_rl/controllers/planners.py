"""Searching for a sequence of actions through a model, be it the solver or a learned one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.streams import Stream, generator
from burgers_rl.controllers.lbfgs import minimise
from burgers_rl.controllers.problem import Problem
from burgers_rl.task import Task

Planner = Callable[[Problem, Tensor, int], tuple[Tensor, Tensor]]  # improves a plan; gives its cost


def gradient(problem: Problem, plan: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    return minimise(lambda rows: problem.take(rows).cost, plan, iterations)


@dataclass(frozen=True)
class Sampling:
    """The cross-entropy method; with one elite and no refit of the spread, random shooting.

    Candidates differ by a smooth field that is constant in time: white noise over a thousand
    numbers would almost never find a better plan.
    """

    candidates: int = 24
    elites: int = 4
    modes: int = 8  # cosines per axis
    spread: float = 0.15

    def __call__(self, problem: Problem, plan: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        task, count = problem.task, len(plan)
        rng = generator(Stream.PLANNER, problem.horizon)  # the same for every case in any batch
        shapes = self._shapes(task).to(plan)
        crowd = problem.take(torch.arange(count).repeat_interleave(self.candidates))
        mean = plan.new_zeros(count, 1, len(shapes))
        spread = torch.full_like(mean, self.spread)
        best, lowest = plan, problem.cost(plan)
        moved = plan.new_ones(plan.shape[1], 1)
        if task.cost.reaching:  # the closed form looks after the last action
            moved[problem.horizon - 1 :] = 0
        for _ in range(iterations):
            noise = torch.tensor(rng.standard_normal((self.candidates, len(shapes)))).to(plan)
            noise[0] = 0
            weights = mean + spread * noise
            tried = plan[:, None] + (weights @ shapes)[:, :, None] * moved
            costs = crowd.cost(tried.flatten(0, 1)).reshape(count, -1).nan_to_num(math.inf)
            low, order = costs.topk(self.elites, largest=False)
            elite = weights.take_along_dim(order[..., None], 1)
            mean = elite.mean(1, keepdim=True)
            if self.elites > 1:
                spread = spread.lerp(elite.std(1, keepdim=True), 0.5)
            winner = tried[torch.arange(count), order[:, 0]]
            best = torch.where((low[:, 0] < lowest)[:, None, None], winner, best)
            lowest = lowest.minimum(low[:, 0])
        return best, lowest

    def _shapes(self, task: Task) -> Tensor:
        """(shapes, action_size), weaker as they get finer."""
        if not task.actuation.pushes:
            return torch.eye(task.action_size)
        basis, k = np.ones((1, 1)), np.arange(self.modes)[:, None]
        for x in task.axes():
            basis = np.kron(basis, np.cos(np.pi * k * x) / (1 + k / 2))
        fields = np.kron(basis, np.eye(task.domain.rank))
        return task.actions(torch.tensor(fields).reshape(-1, *task.field_shape))


PLANNERS: dict[str, Planner] = {
    "gradient": gradient,
    "cem": Sampling(),
    "shooting": Sampling(elites=1),
}
