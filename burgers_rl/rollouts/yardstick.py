"""When best-known costs can be divided by. Every cost ratio asks here first."""

from collections.abc import Iterable

import numpy as np
import torch

from burgers_rl.task import Cases

ROUND_OFF = 1e-5  # of the goal: about what an episode in float32 can resolve
CLEARLY = 0.02  # of the best-known costs' total, saved on the cases where a target is cheaper


def objection(cases: Cases, costs: Iterable[tuple[str, np.ndarray]]) -> str | None:
    """Why the best-known costs of `cases` are no yardstick for these named `costs`, if so."""
    if cases.best_cost is None:
        return "the cases have no best-known costs; --solve finds them"
    task, best, goal = cases.task, cases.best_cost.astype(float), torch.tensor(cases.goal)
    if best.min() < 0:
        return "some best-known costs are negative"
    idle = task.actuation.drive(goal.new_zeros(len(goal), task.action_size))
    final_costs = []
    for u in (goal * (1 + ROUND_OFF), goal):
        with task.cost.seed_user_code(0):
            final_costs.append(task.cost(u, idle, goal, task.step_count - 1, u))
    if best.mean() <= task.total(final_costs[0] - final_costs[1]).mean():
        return "the best-known costs are only round-off"
    if task.plant.is_disturbed:  # a lucky kick can beat the noise-free optimum
        return None
    for name, cost in costs:
        if (saved := (best - cost).clip(0).sum() / best.sum()) > CLEARLY:
            return (
                f"{name} undercuts the best-known costs by {saved:.0%}, so they are no yardstick; "
                "--solve solves again and keeps each case's lower cost"
            )
    return None
