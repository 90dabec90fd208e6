"""The tables of docs/results.md for the other tasks: python experiments/tasks.py [NAME...].

Runs are kept in runs/tasks. `optimal` is run again with four times the iterations, to show that
it has converged.
"""

import sys

from burgers_rl import evaluate, train
from burgers_rl.controllers import Optimal
from burgers_rl.controllers.optimal import ITERATIONS
from burgers_rl.reports.tables import as_markdown

# name: (test cases, minutes per learner, further targets)
PLAN = {
    "sparse": (100, {"diffphys": 0.5}, []),
    "noisy": (100, {"diffphys": 0.5}, ["mpc"]),
    "diffphycon-po-fc": (50, {"diffphys": 0.5}, []),
    "diffphycon-fo-pc": (50, {"diffphys": 3}, []),
    "diffphycon-po-pc": (50, {"diffphys": 0.5}, []),
}

for name in sys.argv[1:] or PLAN:
    count, budgets, more = PLAN[name]
    runs = {f"{algo}, {m} min": f"runs/tasks/{name}-{algo}" for algo, m in budgets.items()}
    for (algo, minutes), run in zip(budgets.items(), runs.values(), strict=True):
        train(run, task=name, algo=algo, minutes=minutes)
    targets = runs | {x: x for x in (*more, "nudging", "zero", "ground-truth", "optimal")}
    scores = evaluate(*targets.values(), task=name, range=range(count))
    cases = scores[0].cases
    scores += evaluate(Optimal(cases.task, 4 * ITERATIONS), data=cases)
    rows = [
        {
            "task": name,
            "target": label,
            "cost": score.cost,
            "/ optimal": score.cost / scores[-2].cost,
        }
        | {key: score.to_dict()[key] for key in ("final_mse", "energy")}
        for label, score in zip([*targets, "optimal x 4"], scores, strict=True)
    ]
    print(as_markdown(rows), end="\n\n", flush=True)
