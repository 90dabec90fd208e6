"""Every learner on the default task: python experiments/arena.py [MINUTES] [CASES.npz].

The configs are in experiments/arena, and the runs are kept in runs/arena.
"""

import sys
import tempfile
from pathlib import Path

from burgers_rl import ExperimentFolder, evaluate, load_policy, record, train
from burgers_rl.controllers.planners import PLANNERS
from burgers_rl.learners.dynamics import Planning
from burgers_rl.reports.tables import as_markdown

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 10
data = sys.argv[2] if len(sys.argv) > 2 else None
if not Path("runs/arena/optimal-v0").exists():
    record("optimal", "runs/arena/optimal-v0", count=1024)

rows = []
for config in sorted(Path(__file__).with_name("arena").glob("*.toml")):
    run = f"runs/arena/{config.stem}-{minutes:g}min"
    train(run, config, minutes=minutes)
    with tempfile.TemporaryDirectory() as untrained:
        train(untrained, config, steps=0)
        before, after = evaluate(untrained, run, data=data)
    last = ExperimentFolder(run).rows()[-1]
    rows.append(
        {
            "learner": config.stem,
            "untrained": before.cost_ratio,
            "trained": after.cost_ratio,
            "env steps": int(last.get("env_steps", last["steps"])),
            "demonstrations (s)": last.get("demonstration_seconds"),
            "may use": after.uses,
        }
    )
    if "model_error_step" in last:
        print(f"model RMSE: {last['model_error_step']:.2g} after 1 step,", end=" ")
        print(f"{last['model_error_episode']:.2g} after 32")
        for planner in PLANNERS:  # the sampling ones are slow, hence few cases
            planning = Planning(load_policy(run).model, planner, iterations=2)
            (score,) = evaluate(planning, data=data, range="0:100")
            print(f"with {planner}, on 100 cases: {score.cost_ratio:.3f} in {score.seconds:.0f} s")
print(as_markdown(sorted(rows, key=lambda row: row["trained"])))
