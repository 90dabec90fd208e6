"""Running a sweep's trials on this machine's cores and GPUs."""

import os
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

import torch

from burgers_rl.base.errors import UserError
from burgers_rl.sweeps.trial import Jobs, run_trial


def _places(device: str, workers: int | None) -> SimpleQueue[str]:
    """One place per GPU that `device` may mean, or as many as `workers` asks for."""
    present = [f"cuda:{k}" for k in range(torch.cuda.device_count())]
    gpus = [gpu for gpu in present if device in ("cuda", gpu)]
    if not gpus:
        raise UserError(f"cannot use device '{device}': torch sees {len(present)} GPU(s)")
    places: SimpleQueue[str] = SimpleQueue()
    for k in range(max(len(gpus), workers or 0)):
        places.put(gpus[k % len(gpus)])
    return places


def run_locally(workers: int | None, jobs: Jobs) -> Iterator[tuple[str, str | None]]:
    """Yield each trial's name and problem as it ends."""
    configs = [config for _, config, _ in jobs.values()]
    devices = {config.get("device", "cpu") for config in configs}
    places = {name: _places(name, workers) for name in devices if name.startswith("cuda")}

    def run(name: str) -> tuple[str, str | None]:
        folder, config, cwd = jobs[name]
        if (free := places.get(config.get("device"))) is None:
            return name, run_trial(folder, config, cwd)
        gpu = free.get()
        try:
            return name, run_trial(folder, config | {"device": gpu}, cwd)
        finally:
            free.put(gpu)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = max(config.get("threads", 1) for config in configs)
    # These threads do not hold up an exit, so an interrupted sweep ends and its trials stop.
    with ThreadPool(workers or max(1, (cores or 1) // int(threads))) as pool:
        yield from pool.imap_unordered(run, jobs)
