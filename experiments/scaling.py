"""Steps per second of one 2D run on one and on two workers under torchrun (Linux)."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from burgers_rl import ExperimentFolder
from burgers_rl.reports.tables import as_markdown


def on_loopback(workers, scratch):
    """The start of a torchrun command, and its environment, that open no port to the network."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={Path(scratch, 'rendezvous').absolute()}"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return command, os.environ | env | {"OMP_NUM_THREADS": "1"}


def pace(algo, workers):
    with tempfile.TemporaryDirectory() as scratch:
        (command, env), run = on_loopback(workers, scratch), Path(scratch, "run")
        command += ["-m", "burgers_rl", "train", run, "--algo", algo, "--steps", "6144", "--quiet"]
        command += ["--config", str(Path(__file__).with_name("2d.toml"))]
        for setting in ("n_envs=16", "val_range=100:101", "validate_every=1024"):
            command += ["--set", setting]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        _, warm, *_, last = ExperimentFolder(run).rows()
    return (last["steps"] - warm["steps"]) / (last["seconds"] - warm["seconds"])


if __name__ == "__main__":
    rows = []
    for algo in ("ppo", "diffphys"):
        one, two = pace(algo, 1), pace(algo, 2)
        rows.append({"learner": algo, "1 worker": one, "2 workers": two, "speed-up": two / one})
    print(as_markdown(rows))
