"""Remake a policy that ships in the package: python experiments/make_pretrained.py [TASK]."""

import sys

from burgers_rl import ExperimentFolder, train
from burgers_rl.experiment import checkpoint
from burgers_rl.targets.lookup import PRETRAINED

name = sys.argv[1] if len(sys.argv) > 1 else "default"
run = f"runs/pretrained-{name}"
train(run, task=name, algo="diffphys", steps=3_000_000)
if name == "default":  # so that it does not rely on the coarse grid's truncation error
    keys = {"start_from": run, "train_refine": [1, 8], "learning_rate": 0.006, "steps": 600_000}
    train(run := f"{run}-refined", algo="diffphys", **keys)
# Validation sees only the task's own plant, so the best checkpoint would undo the second stage.
policy = ExperimentFolder(run).policy("latest")
(PRETRAINED / f"{name}.safetensors").write_bytes(checkpoint.dumps(policy))
