"""Remake a task's built-in 1000 cases and their best-known costs: make_fixed_set.py [TASK]."""

import sys

from burgers_rl import Task
from burgers_rl.api.evaluation import with_best_costs
from burgers_rl.task import sets

name = sys.argv[1] if len(sys.argv) > 1 else "default"
cases = with_best_costs(sets.draw_standard(Task.named(name)))
cases.save(sets.FOLDER / f"{name}.npz", force=True)
print(f"{len(cases)} cases, mean best-known cost {cases.best_cost.mean():.2f}")
