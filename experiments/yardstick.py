"""How reliable `optimal` is: its cost over the ground truth's, on 200 cases of each task."""

from burgers_rl import evaluate
from burgers_rl.reports.tables import as_markdown

TASKS = [{"actuators": count} for count in range(1, 9)] + [
    {"unforced_cells": "8:24"},
    {"actuators": 8, "max_force": 0.5},
    {"actuators": 4, "final_reward_factor": 1e5},
]

rows = []
for keys in TASKS:
    optimal, truth = evaluate("optimal", "ground-truth", overrides=keys, range="0:200")
    each = optimal.per_case["cost"] / truth.per_case["cost"]
    rows.append(
        {
            "task": optimal.cases.task.describe(),
            "mean": optimal.cost / truth.cost,
            "worst case": each.max(),
            "cases above 1.02": int((each > 1.02).sum()),
        }
    )
print(as_markdown(rows))
