"""Process-wide state that training borrows: threads, generators, signals, fellow workers."""

import ctypes
import importlib
import os
import platform
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import numpy as np
import torch
from torch import distributed

from burgers_rl.base.compilation import get_time_without_compilation
from burgers_rl.base.errors import UserError
from burgers_rl.base.streams import GLOBAL_GENERATOR_LOCK


class _LockWait(threading.local):
    seconds = 0.0  # that this thread has waited for GLOBAL_GENERATOR_LOCK


_lock_wait = _LockWait()


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type not in ("cpu", "cuda"):  # Apple's mps, for one, has no float64
            raise RuntimeError("only cpu and cuda are supported")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from error
    return device


@contextmanager
def set_thread_count(threads: int) -> Iterator[None]:
    """Set torch's thread count for the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def acquire_generators() -> Iterator[None]:
    """Keep other trainers from the global generators, and restore their states afterwards."""
    start_time = time.monotonic()
    with GLOBAL_GENERATOR_LOCK:
        _lock_wait.seconds += time.monotonic() - start_time
        numpy_state = np.random.get_state()
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        try:
            with torch.random.fork_rng(gpus, device_type="cuda"), torch.enable_grad():
                yield
        finally:
            np.random.set_state(numpy_state)


@contextmanager
def borrowed(threads: int) -> Iterator[None]:
    """Set the thread count, and afterwards restore it and the caller's global generators."""
    with acquire_generators(), set_thread_count(threads):
        yield


def get_budget_time() -> float:
    """Like `time.monotonic()`, but paused while this thread compiles or waits for a trainer."""
    return get_time_without_compilation() - _lock_wait.seconds


def keep_freed_memory() -> None:
    """Ask glibc to reuse what is freed, for the rest of the process.

    It would hand each rollout's arrays back to the system, and faulting their pages in again takes
    a third of the time. The numbers are those of mallopt(3).
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """stable-baselines3 and torch's samplers draw from the global generators."""
    # Both keep only 32 bits of a plain seed, so two of a long run's rollouts may share their
    # exploration noise; their cases come from `rng` and still differ.
    seed = int(rng.integers(2**32))
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM until the block ends; the list shows what came meanwhile.

    A second Ctrl-C interrupts at once.
    """
    caught: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt if caught[0] == signal.SIGINT else SystemExit(128 + caught[0])


def workers() -> tuple[int, int]:
    """This process's rank, and the number of processes that train the run."""
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


@contextmanager
def joined_workers(device: str) -> Iterator[None]:
    """Under torchrun, join the other workers; otherwise do nothing."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or distributed.is_initialized():
        yield
        return
    env, store = os.environ, None
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # The first worker hosts the store. Left to itself, that listens on every interface.
        address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        listener = None if rank else socket.create_server(address).detach()
        store = distributed.TCPStore(*address, size, rank == 0, master_listen_fd=listener)
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    # Making an optimiser imports this module, whose default arguments keep whatever group exists
    # by then. A kept group's threads outlive its end, and can abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def agree(*values: float) -> list[float]:
    """The largest of each value over all workers, which also makes them wait for each other."""
    if not distributed.is_initialized():
        return list(values)
    shared = torch.tensor(values, dtype=torch.float64)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return shared.tolist()
