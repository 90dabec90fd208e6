"""Score a run beside the references: python experiments/evaluate.py [RUN]."""

import sys

from burgers_rl import evaluate
from burgers_rl.reports.tables import summary

run = sys.argv[1] if len(sys.argv) > 1 else "runs/ppo"
print(summary(evaluate(run, "zero", "ground-truth", "nudging")))
