"""The table of docs/results.md for walls, probes and limits: python experiments/parts.py [TASK...].

Runs are kept in runs/tasks, so a second call only scores them.
"""

import sys

from burgers_rl import Task, evaluate, train
from burgers_rl.reports.tables import as_markdown, summary

# task: test cases, and the minutes of ppo and of diffphys
PLAN = {
    "boundary": (100, 0.5, 0.5),
    "sensors": (100, 1, 1),
    "uncertain": (100, 1, 1),
    "safe": (50, 1, 1),
    "controlgym-64": (20, 2, 1),
    "controlgym": (4, 1, 1),
}

rows = []
for name in sys.argv[1:] or PLAN:
    count, *budgets = PLAN[name]
    runs = {algo: f"runs/tasks/{name}-{algo}" for algo in ("ppo", "diffphys")}
    for (algo, run), minutes in zip(runs.items(), budgets, strict=True):
        train(run, task=name, algo=algo, minutes=minutes, progress=False)
    labels = ["zero", "lqr", "mpc", *runs]
    *scores, optimal = evaluate("zero", "lqr", "mpc", *runs.values(), "optimal", range=range(count))
    ratios = {label: score.cost / optimal.cost for label, score in zip(labels, scores, strict=True)}
    rows.append({"task": name, "cases": count, **ratios, "optimal's cost": optimal.cost})
    if name == "safe":  # beside a policy that was not told of the limit
        free = Task(task=name, limit_weight=0)
        train("runs/tasks/safe-free", task=free, algo="diffphys", minutes=0.5, progress=False)
        others = evaluate("runs/tasks/safe-free", "ground-truth", range=range(count))
        print(summary([*scores, optimal, *others]), end="\n\n")
    if name == "sensors":
        places = Task.named(name).sensors
        changes = {f"without probe {k}": places[:k] + places[k + 1 :] for k in range(3)}
        changes |= {f"moved by {k} cells": [x + k / 32 for x in places] for k in (-2, 2)}
        for label, sensors in changes.items():
            [score] = evaluate(runs["diffphys"], overrides={"sensors": sensors}, transfer=True)
            print(f"{label}: {score.cost / optimal.cost:.3f}")
print(as_markdown(rows))
