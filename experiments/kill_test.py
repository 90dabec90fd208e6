"""Kill a run 50 times at random moments, and check that it ends as if it had never stopped.

The run saves after every rollout, so that many of the kills land in the middle of a save.
"""

import csv
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from burgers_rl import ExperimentFolder, train

TRAINER = """
import json, sys
from burgers_rl.api.training import build_trainer
trainer = build_trainer(sys.argv[1], json.loads(sys.argv[2]))
print(flush=True)
trainer.train(save_every=1)
"""


def outcome(path):
    """All that must not depend on interruptions: weights, bit for bit, and the log less times."""
    folder = ExperimentFolder(path)
    weights = {
        (which, name): tensor.numpy().tobytes()
        for which in ("best", "latest")
        for name, tensor in folder.policy(which)["weights"].items()
    }
    with open(folder.path / "progress.csv") as file:
        rows = [
            {k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)
        ]
    return {"weights": weights, "rows": rows}


def survive(folder, config, kills, longest=0.3):
    """The outcomes of an undisturbed and of a killed run, and the kills that hit it running."""
    train(folder / "whole", config, progress=False)
    rng, hits = random.Random(0), 0
    command = [sys.executable, "-c", TRAINER, str(folder / "killed"), json.dumps(config)]
    for _ in range(kills):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(rng.uniform(0, longest))
            child.kill()
        hits += child.returncode == -signal.SIGKILL
    train(folder / "killed", config, progress=False)
    return outcome(folder / "whole"), outcome(folder / "killed"), hits


if __name__ == "__main__":
    config = {"algo": "ppo", "n_envs": 8, "steps": 80_000, "validate_every": 2048}
    with tempfile.TemporaryDirectory() as scratch:
        whole, killed, hits = survive(Path(scratch), config, kills=50, longest=0.6)
    same = whole == killed
    print(f"{hits} kills; weights and {len(whole['rows'])} log rows identical: {same}")
    sys.exit(not same)
