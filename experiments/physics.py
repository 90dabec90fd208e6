"""How well each plant follows Burgers' equation: python experiments/physics.py.

Errors are relative L2 errors per case, against means over the plant's own cells.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from burgers_rl import Cases, Task, evaluate
from burgers_rl.reports.tables import as_markdown
from burgers_rl.task import sets

rows = []


def add_row(quantity, task, actual, expected):
    actual, expected = (x.astype(float).reshape(len(x), -1) for x in (actual, expected))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    statistics = {"median": f"{np.median(errors):.2%}", "worst": f"{errors.max():.2%}"}
    rows.append({"quantity": quantity, "plant": task.describe(), **statistics})


def compute_force_response(task, states, force):
    cases = Cases(states, states, task=task.changed({"step_count": 1}))
    return cases.end(force) - cases.end(0 * force)


flow = np.load(Path(__file__).parents[1] / "tests" / "data" / "resolved_flow.npz")
for task in (Task(), Task(refine=8), Task(scheme="conservative"), Task.named("book")):
    end = Cases(flow["initial"], flow["final"], task=task).end(flow["force"])
    add_row("final state", task, end, flow["final"])

noise = np.random.default_rng(0).standard_normal(flow["final"].shape, np.float32)
for name in ("initial", "final"):
    resolved = compute_force_response(Task(refine=16), flow[name], noise)
    for task in (Task(), Task(scheme="conservative")):
        response = compute_force_response(task, flow[name], noise)
        add_row(f"response to white noise, from the {name} state", task, response, resolved)

for task in (Task.named("2d"), Task(cells=(32, 32))):
    cases = sets.builtin(task, sets.TEST_RANGE)
    resolved = replace(cases, task=task.changed({"refine": 4})).end(cases.force)
    add_row("final state", task, cases.goal, resolved)
print(as_markdown(rows), end="\n\n")

[score] = evaluate("pretrained", refine=16)
refined_ratio = score.per_case["refined_cost"].mean() / score.best_cost.mean()
print(f"pretrained: {score.cost_ratio:.4f}; in closed loop on 512 cells: {refined_ratio:.4f}")
