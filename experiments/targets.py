"""Quality per minute, on fresh cases: python experiments/targets.py [ROW...] (Linux).

Runs and cases are kept in runs/targets, so a second call only scores them. A row is
TASK-ALGO-MINUTES. All rows take nearly two hours of one core.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from burgers_rl import Task, evaluate, generate
from burgers_rl.reports.tables import as_markdown

RUNS, FRESH_SEED = Path("runs/targets").absolute(), 7919
# name: the task's keys, and the number of cases. Only the named tasks are solved.
TASKS = {
    "default": ({"task": "default"}, 500),
    "fine": ({"task": "fine"}, 100),
    "2d": ({"task": "2d"}, 50),
    "64x64": ({"cells": [64, 64]}, 50),
    "512cells": ({"cells": 512}, 100),
    "128steps": ({"step_count": 128}, 100),
}
ROWS = [
    "default-ppo-1", "default-ppo-10", "default-diffphys-1", "default-diffphys-5",
    "fine-ppo-10", "2d-ppo-10", "2d-diffphys-2", "2d-diffphys-10",
    "64x64-diffphys-10", "512cells-diffphys-10", "128steps-diffphys-10",
]  # fmt: skip


def peak_gigabytes(run, keys):
    """Train in a process of its own, unless that is done."""
    if not (note := run.with_suffix(".peak")).exists():
        command = [sys.executable, "-m", "burgers_rl", "train", run, "--quiet"]
        command += [x for key, value in keys.items() for x in ("--set", f"{key}={value}")]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit(f"{run} failed")
        note.write_text(str(usage.ru_maxrss * 1024 / 1e9))
    return float(note.read_text())


def measure(row, seed_count):
    name, algo, minutes = row.split("-")
    seed_count = seed_count or (3 if int(minutes) <= 5 else 1)
    keys, count = TASKS[name]
    runs = [RUNS / f"{row}-seed{seed}" for seed in range(seed_count)]
    asked = keys | {"algo": algo, "minutes": minutes}
    peak = max(peak_gigabytes(run, asked | {"seed": k}) for k, run in enumerate(runs))
    if not (cases := RUNS / f"{name}.npz").exists():
        generate(cases, count, FRESH_SEED, solve="task" in keys, task=Task(**keys))
    *scores, truth = evaluate(*runs, "ground-truth", data=cases)
    ratios = [score.cost_ratio for score in scores if score.cost_ratio]
    return {
        "row": row,
        "over optimal": f"{statistics.median(ratios):.4f}" if ratios else None,
        "seeds": ", ".join(f"{ratio:.4f}" for ratio in ratios),
        "over the ground truth": statistics.median(score.cost for score in scores) / truth.cost,
        "peak GB": peak,
    }


if __name__ == "__main__":
    RUNS.mkdir(parents=True, exist_ok=True)
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--seeds", type=int, help="default: 3 up to five minutes, else 1")
    args = parser.parse_args()
    print(as_markdown([measure(row, args.seeds) for row in args.rows]))
