"""The yardstick: the cheapest open-loop plan that a search through the solver finds.

Two things make that hard. A stiff terminal weight leaves only a narrow, curved valley to walk
along, so the search starts with a soft weight and raises it in stages. And there are local
minima, so it starts from several places.
"""

import math
from dataclasses import replace
from multiprocessing.pool import ThreadPool

import numpy as np
import torch
from torch import Tensor

from burgers_rl.controllers.lbfgs import minimise
from burgers_rl.controllers.problem import Problem
from burgers_rl.rollouts import Episode, batches
from burgers_rl.rollouts.controller import Privileged
from burgers_rl.task import Cases, Task
from burgers_rl.task.simulator import Simulator

ITERATIONS = 400  # at most, in the last stage
TOLERANCE = 1e-6
LOOSE_BOUND = 16  # in `Problem.unit`: a max_force from which on clipping does not shape the search
SHARE_VALUES = 2**13  # in a thread's fields; with fewer, the threads only wait for Python


def _is_stiff(problem: Problem) -> bool:
    """False if the last step alone can close any gap, which the plan's closed form then does."""
    task = problem.task
    loose = not task.clip_force or task.max_force >= LOOSE_BOUND * problem.unit.max().item()
    free = task.actuation.per_cell and not task.unforced_cells and loose
    return not (free and task.cost.quadratic and task.solver.is_force_local)


def _stages(problem: Problem, softest: float) -> list[Task]:
    """Tasks whose stiff weights rise tenfold from `softest` times the effort's, up to its own."""
    task = problem.task
    stiff = ["final_reward_factor", *["limit_weight"] * bool(task.state_limit)]
    ratio = max(getattr(task, key) for key in stiff) / (softest * task.effort_weight or math.inf)
    if not task.actuation.pushes:  # the effort is then a squared speed, so the ratio is a time^2
        ratio /= (task.dt * task.step_count) ** 2
    shares = 10.0 ** -np.arange(round(math.log10(max(1, ratio))) * _is_stiff(problem), 0, -1)
    return [*(task.changed({k: s * getattr(task, k) for k in stiff}) for s in shares), task]


def descend(
    problem: Problem, plan: Tensor, iterations: int, softest: float = math.inf
) -> tuple[Tensor, Tensor]:
    """Improve a plan through the stages; return it with its cost."""
    memory = 20 if _is_stiff(problem) and plan[0].numel() <= 4096 else 6
    for task in _stages(problem, softest):
        stage, last = replace(problem, task=task), task is problem.task
        budget, tolerance = (iterations, TOLERANCE) if last else (iterations // 4, 1000 * TOLERANCE)
        plan, cost = minimise(
            lambda rows, stage=stage: stage.take(rows).cost,  # type: ignore[misc]
            stage.replace_overflowing(plan), budget, memory, tolerance,
        )  # fmt: skip
    return plan, cost


def _cheapest(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    plans, costs = (torch.stack(x) for x in zip(*results, strict=True))
    cost, winner = costs.nan_to_num(torch.inf).min(0)
    return plans[winner, torch.arange(len(cost))], cost


def best_constant(problem: Problem, iterations: int) -> Tensor:
    """A start that leads to better minima than zero does: the best constant action, spelled out."""
    task, zero = problem.task, problem.blank(1)
    if not _is_stiff(problem):
        return problem.spelled_out(descend(problem, zero, iterations // 4)[0])
    literal = replace(problem, corrected=False)  # under a bound, the closed form misleads
    tries = [descend(literal, zero, iterations, 0.003)]
    if task.cost.reaching and task.action_size <= 64:  # few unknowns make the minima many
        # The flow wears a push down, so the right one is some multiple of the closed form's.
        lacking = problem.run(zero)[0][:, -1:] / (problem.unit * problem.horizon)
        tries += [descend(literal, k * lacking, iterations, 0.3) for k in (1, 3)]
        # A change in the number of substeps is a small jump in the last state, behind which a
        # very stiff weight gets stuck. Starts on either side of the best so far get past it.
        if task.final_reward_factor > 100 * task.effort_weight:
            best = _cheapest(tries)[0]
            tries += [descend(literal, k * best, iterations, 100) for k in (0.9, 0.97, 1.03, 1.1)]
            tries.append(descend(literal, zero, iterations, 1))
    if (holding := task.actuation.holding(problem.goal)[:, None]).any():
        tries.append(descend(literal, holding / problem.unit, iterations))
    return problem.plan_for(literal.run(_cheapest(tries)[0])[0])


def optimise(problem: Problem, iterations: int, *more_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each case's cheapest actions, and their cost, over several starts."""
    constant = best_constant(problem, iterations // 3)
    starts = [constant, *[constant / 2] * (not _is_stiff(problem)), *more_starts]
    results = [descend(problem, start, iterations) for start in starts]
    results.append(descend(problem, problem.blank(problem.horizon), iterations, 0.03))
    return problem.run(_cheapest(results)[0])


def _optimise_all(
    cases: Cases, device: torch.device | str, iterations: int, truth: bool
) -> list[Tensor]:
    """`optimise`, with torch's threads spent on shares of the cases, and not on tiny operations."""

    @torch.no_grad()
    def work(share: Cases) -> tuple[Tensor, Tensor]:
        task, problem, starts = share.task, _whole_problem(share, device), []
        if truth and share.force is not None:
            forces = (torch.tensor(share.force_at(k)) for k in range(task.step_count))
            actions = torch.stack([task.actuation.replay(force) for force in forces], 1)
            starts.append(problem.plan_for(actions.to(device)))
        return optimise(problem, iterations, *starts)

    if cases.task.cost.has_user_code:  # it runs under a lock, which this thread may already hold
        return [*work(cases)]
    threads = torch.get_num_threads()
    count = max(1, min(threads, len(cases), cases.goal.size // SHARE_VALUES))
    shares = [cases[rows] for rows in np.array_split(np.arange(len(cases)), count)]
    torch.set_num_threads(1)
    try:
        with ThreadPool(count) as pool:  # its threads do not hold up an exit after Ctrl-C
            return [torch.cat(parts) for parts in zip(*pool.map(work, shares), strict=True)]
    finally:
        torch.set_num_threads(threads)


def _whole_problem(cases: Cases, device: torch.device | str) -> Problem:
    task, start = cases.task, Episode(cases.task, cases, device)
    viscosity = None if cases.viscosity is None else torch.tensor(cases.viscosity)
    model = Simulator(task, viscosity=viscosity, forecast=True)
    return Problem.of(task, model, start.u, start.goal, task.step_count)


class Optimal(Privileged):
    """Optimises all actions from the true initial state and goal, then plays them open loop."""

    uses = "solver, its gradients, the true start and goal"

    def __init__(self, task: Task, iterations: int = ITERATIONS) -> None:
        super().__init__(task)
        task.require_gradients("optimal", forecast=True)
        self.iterations = iterations
        if isinstance(task.viscosity, tuple):
            self.uses += ", the case's viscosity"

    def reveal(self, cases: Cases, device: torch.device) -> None:
        actions, _ = _optimise_all(cases, device, self.iterations, truth=False)
        self._actions = iter(actions.unbind(1))

    def act(self, obs: Tensor) -> Tensor:
        return next(self._actions)


def solve(cases: Cases, iterations: int = 2 * ITERATIONS, device: str = "cpu") -> Cases:
    """The cases with a `best_cost`: `Optimal`'s search, longer and from more starts.

    One of them is the ground truth. The cost is that of the noise-free task, and an upper bound
    on its optimum.
    """
    cases.task.require_gradients("solving", forecast=True)
    costs = [_optimise_all(batch, device, iterations, truth=True)[1] for batch in batches(cases)]
    return replace(cases, best_cost=torch.cat(costs).cpu().numpy())
