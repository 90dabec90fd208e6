import contextlib
import csv
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tomli_w
import torch
from conftest import COMMAND, TINY

from burgers_rl import ExperimentFolder, UserError, sweep
from burgers_rl.sweeps import cluster as on_ray
from burgers_rl.sweeps import grid, local
from burgers_rl.sweeps.grid import read_trials

# `ray start` refuses to join a second node while Ray is confined to loopback; this class does not.
CLUSTER = """
from ray.cluster_utils import Cluster
size = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(True, head_node_args=size | {"include_dashboard": False})
[raylet] = cluster.add_node(**size).all_processes["raylet"]
print("up", cluster.address, raylet.process.pid, flush=True)
input()
"""


def write_sweep(grid, **keys):
    values = TINY | {"algo": "diffphys", "test_range": "0:8"} | keys | {"grid": grid}
    Path("sweep.toml").write_text(tomli_w.dumps(values))


def wait_for(find, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def running_trials(parent):
    """The trial processes below `parent` that have saved a checkpoint."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            words = child.cmdline()
            if "burgers_rl.sweeps.trial" in words and Path(words[-1], "progress.csv").exists():
                found.append(child)
    return found


def listening(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sockets = process.net_connections("inet")
            addresses |= {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in addresses}


def test_trials_are_named_by_their_settings():
    write_sweep({"seed": [0], "widths": [[4, 8]], "data_path": ["../a b.npz"]})
    assert list(read_trials("sweep.toml")) == ["data_path=..%2Fa%20b.npz,widths=4+8,seed=0"]


@pytest.mark.parametrize(
    ("grid", "message"),
    [({}, "grid"), ({"seed": 3}, "list"), ({"seed": [1, 1]}, "twice"), ({"sead": [1]}, "'seed'")],
)
def test_bad_sweeps_are_refused(grid, message):
    write_sweep(grid)
    with pytest.raises(UserError, match=message):
        sweep("sweep.toml", "out")
    assert not Path("out").exists()


def test_a_sweep_outlives_a_dead_worker_a_failed_trial_and_its_own_death(cli):
    write_sweep({"seed": [0, 1], "val_range": ["100:108", "100:2000"]}, steps=16 * 200)
    command = [*COMMAND, "sweep", "sweep.toml", "--out", "out", "--workers", "1"]
    with subprocess.Popen(command) as parent:
        [first] = wait_for(lambda: running_trials(parent.pid))
        first.kill()
        [second] = wait_for(lambda: [p for p in running_trials(parent.pid) if p != first])
        assert second.cmdline()[-1].endswith("108,seed=0")
        assert not listening([psutil.Process(parent.pid), second])
        parent.kill()
    errors = cli("sweep", "sweep.toml", "--out", "out", "--workers", 2, status=1)
    assert errors.count("outside the set") == 2
    for seed in (0, 1):
        assert ExperimentFolder(f"out/val_range=100%3A108,seed={seed}").state()["steps"] == 3200
    with open("out/report/table.csv") as file:
        assert [(row["target"][:8], row["seeds"]) for row in csv.DictReader(file)] == [
            ("diffphys", "2")
        ]
    assert "failed and is left out" in Path("out/report/index.html").read_text()


def test_what_would_stop_the_report_is_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(grid, "run_locally", None)
    write_sweep({"seed": [0]}, test_range="900:1100")
    with pytest.raises(UserError, match="test_range is outside the set"):
        sweep("sweep.toml", "out")
    write_sweep({"seed": [0]})
    Path("out/report").mkdir(parents=True)
    Path("out/report/table.csv").write_text("mine")
    with pytest.raises(UserError, match="table.csv exists"):
        sweep("sweep.toml", "out")


def test_a_trial_reads_no_stdin_while_it_trains_and_stops_with_its_parent():
    code = (
        "import sys, time, types\n"
        "fake = sys.modules['burgers_rl.api.training'] = types.ModuleType('training')\n"
        "def train(*a, **k): time.sleep(0.3); print('training', flush=True); time.sleep(99)\n"
        "fake.train = train\n"
        "from burgers_rl.sweeps import trial; trial._main('run')"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=pipe, stdout=pipe, stderr=pipe
    ) as child:
        child.stdin.write(b"{}\n")
        child.stdin.close()  # a thread that waited on it would now stop the trial
        assert child.stdout.readline() == b"training\n"
        child.stderr.close()
        assert child.wait(60) == -15


def test_a_local_cuda_sweep_runs_one_trial_per_gpu(monkeypatch):
    busy, pair = set(), threading.Barrier(2, timeout=60)

    def trial(folder, config, cwd):
        assert config["device"] not in busy
        busy.add(config["device"])
        pair.wait()
        time.sleep(0.02)
        busy.remove(config["device"])
        return config["device"]

    monkeypatch.setattr(local, "run_trial", trial)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    jobs = {str(k): ("run", {"device": "cuda"}, ".") for k in range(6)}
    assert (
        sorted(gpu for _, gpu in local.run_locally(None, jobs)) == ["cuda:0"] * 3 + ["cuda:1"] * 3
    )
    with pytest.raises(UserError, match="sees 2 GPU"):
        next(local.run_locally(None, {"0": ("run", {"device": "cuda:2"}, ".")}))


def test_ray_does_not_wait_for_a_gpu_that_no_node_has():
    node = {"Alive": True, "Resources": {"CPU": 4.0, "GPU": 1.0}}
    task = SimpleNamespace(options=lambda **size: task, remote=lambda *job: "waiting")
    ray = SimpleNamespace(
        nodes=lambda: [node, {"Alive": True, "Resources": {"CPU": 4.0}}],
        remote=lambda **options: lambda function: task,
        wait=lambda tasks, timeout: node.update(Alive=False) or ([], tasks),
        cancel=lambda task: None,
    )
    jobs = {"a": ("run", {"device": "cuda"}, ".")}
    assert list(on_ray._run(ray, jobs)) == [
        ("a", "no node of the Ray cluster has 1 CPU(s) and a GPU")
    ]
    for config in ({"device": "cuda"}, {"threads": 8}):
        with pytest.raises(UserError, match="no node"):
            next(on_ray._run(ray, {"a": ("run", config, ".")}))


@pytest.mark.parametrize("address", ["local", "auto", "ray://127.0.0.1:1", "127.0.0.1:1"])
def test_ray_never_starts_a_cluster_of_its_own(cli, address):
    write_sweep({"seed": [0]})
    assert "cluster" in cli("sweep", "sweep.toml", "--out", "out", "--ray", address, status=2)
    assert "ray" not in sys.modules


@pytest.fixture
def cluster():
    """Two Ray nodes on loopback. The file in their private home keeps Ray from asking cloud
    metadata services where it is running."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sockets' paths
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_health_check_period_ms": "1000",
        }
        pipe = subprocess.PIPE
        command = [sys.executable, "-c", CLUSTER]
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as owner:
            try:
                address, worker = next(x for x in owner.stdout if x.startswith("up ")).split()[1:]
                yield address, env, owner, psutil.Process(int(worker))
            finally:
                kill_tree(owner)


def family(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.mark.needs("ray")
def test_a_sweep_on_two_ray_nodes_outlives_one_of_them(cluster):
    address, env, owner, worker = cluster
    write_sweep({"seed": [0, 1]}, steps=16 * 300)
    driver = subprocess.Popen(
        [*COMMAND, "sweep", "sweep.toml", "--out", "out", "--ray", address], env=env
    )
    try:
        wait_for(lambda: running_trials(worker.pid))
        assert listening([*family(owner), *family(driver)]) <= {"127.0.0.1", "::1"}
        kill_tree(worker)
        assert driver.wait(180) == 0
    finally:
        kill_tree(driver)
    assert [ExperimentFolder(f"out/seed={k}").state()["steps"] for k in (0, 1)] == [4800] * 2
    assert Path("out/report/index.html").exists()
