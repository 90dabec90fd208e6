"""Running a sweep's trials on a Ray cluster that is already up."""

import os
import socket
from collections.abc import Iterator
from typing import Any

from burgers_rl.base.errors import UserError
from burgers_rl.sweeps.trial import ATTEMPTS, Jobs, run_trial

RECHECK_SECONDS = 60


def _shortage(ray: Any, config: dict[str, Any]) -> str | None:
    """Ray would keep a trial that fits no node waiting for ever."""
    cpus, gpus = _needs(config)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
        return None
    return f"no node of the Ray cluster has {cpus} CPU(s){' and a GPU' * gpus}"


def _needs(config: dict[str, Any]) -> tuple[int, int]:
    return config.get("threads", 1), int(config.get("device", "cpu").startswith("cuda"))


def _run(ray: Any, jobs: Jobs) -> Iterator[tuple[str, str | None]]:
    for _, config, _ in jobs.values():
        if problem := _shortage(ray, config):
            raise UserError(problem)
    task, running = ray.remote(max_retries=ATTEMPTS)(run_trial), {}
    for name, (folder, config, cwd) in jobs.items():
        cpus, gpus = _needs(config)
        config = config | {"device": "cuda"} if gpus else config  # it sees only the one GPU
        running[task.options(num_cpus=cpus, num_gpus=gpus).remote(folder, config, cwd)] = name
    while running:
        ready, _ = ray.wait(list(running), timeout=RECHECK_SECONDS)
        for done in ready:
            try:
                problem = ray.get(done)
            except ray.exceptions.RayError as error:
                problem = str(error).strip().rpartition("\n")[2]
            yield running.pop(done), problem
        for waiting in () if ready else list(running):  # the only node that fits may have died
            if problem := _shortage(ray, jobs[running[waiting]][1]):
                ray.cancel(waiting)
                yield running.pop(waiting), problem


def run_on_ray(address: str, jobs: Jobs) -> Iterator[tuple[str, str | None]]:
    """Yield each trial's name and problem as it ends. Ray reruns the tasks of a dead node."""
    host, _, port = address.rpartition(":")
    # Any other form of address would let Ray start a cluster of its own, on every interface.
    if not host or not port.isdigit() or "/" in host:
        raise UserError(f"--ray needs the HOST:PORT of a running cluster, not '{address}'")
    try:  # Ray itself would go on trying for many minutes
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"no Ray cluster answers at {address}: {error}") from error
    # Ray reads both when it is imported. The second, despite its name, keeps it on loopback.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if host in ("localhost", "[::1]") or host.startswith("127."):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ImportError as error:
        raise UserError("--ray needs the 'ray' extra") from error
    try:
        ray.init(address=address, logging_level="error", log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield from _run(ray, jobs)
    finally:
        ray.shutdown()
