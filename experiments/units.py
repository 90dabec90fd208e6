"""The default task in other units: speeds s times as large, and times s times as short."""

import tempfile
from pathlib import Path

from burgers_rl import Cases, Task, evaluate, train
from burgers_rl.reports.tables import as_markdown
from burgers_rl.task import sets

usual, rows = sets.builtin(Task(), range(1000)), []
for s in (0.02, 1, 50):
    task = Task(dt=usual.task.dt / s, viscosity=usual.task.viscosity * s)
    cases = Cases(usual.initial * s, usual.goal * s, best_cost=usual.best_cost * s**4, task=task)
    with tempfile.TemporaryDirectory() as scratch:
        cases.save(data := Path(scratch, "cases.npz"))
        train(run := Path(scratch, "run"), data_path=data, steps=200_000, progress=False)
        rows.append({"scale": f"{s:g}", "ppo's cost ratio": evaluate(run)[0].cost_ratio})
print(as_markdown(rows))
