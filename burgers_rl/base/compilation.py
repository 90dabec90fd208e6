"""The decorator of every numba kernel, and the time that compilation has taken.

numba takes half a second to import, so only the first call of `make_kernel_decorator` imports it.
"""

import hashlib
import inspect
import numbers
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np


class _Timer(threading.local):
    """Seconds in the outermost of nested `start` and `stop` pairs, per thread."""

    seconds, start_time, depth = 0.0, 0.0, 0

    def start(self) -> None:
        if not self.depth:
            self.start_time = time.monotonic()
        self.depth += 1

    def stop(self) -> None:
        self.depth -= 1
        if not self.depth:
            self.seconds += time.monotonic() - self.start_time


_timer = _Timer()


def get_compile_seconds() -> float:
    """The time that this thread has spent compiling kernels or loading them from the cache."""
    return _timer.seconds


def get_time_without_compilation() -> float:
    """Like `time.monotonic()`, but paused while this thread waits for numba's compiler."""
    return time.monotonic() - _timer.seconds


def make_kernel_decorator(*, inline: bool = False, **options: Any) -> Callable[[Any], Any]:
    """`numba.njit(**options)` with a disk cache. An `inline` function is cached in its callers."""
    njit, cache_class = _import_numba()
    options = {"error_model": "numpy", "forceinline" if inline else "nogil": True} | options

    def decorate(function: Any) -> Any:
        if inline:
            return njit(**options)(function)
        # numba's key covers the target CPU and the function's own file only. It names the cache
        # files after __qualname__, so each version of the dependencies gets its own files.
        digest = _hash_dependencies(sys.modules[function.__module__], options)
        function.__qualname__ += f"_{digest}"
        kernel = njit(**options)(function)
        with suppress(RuntimeError):  # no cache directory is writable: compile in every process
            kernel._cache = cache_class(function)  # as `cache=True`, which takes no cache class
        return kernel

    return decorate


@cache
def _import_numba() -> tuple[Any, type]:
    start_time = time.monotonic()
    from numba import njit
    from numba.core import caching, event

    class CompilerListener(event.Listener):
        def on_start(self, event: object) -> None:
            _timer.start()

        def on_end(self, event: object) -> None:
            _timer.stop()

    class OptionalCache(caching.FunctionCache):
        """A corrupt file is a cache miss, and a failed write is ignored."""

        def load_overload(self, sig: Any, target_context: Any) -> Any:
            try:
                return super().load_overload(sig, target_context)
            except Exception:  # unpickling corrupt data can raise any exception
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, sig: Any, data: Any) -> None:
            with suppress(Exception):  # it unpickles the index too
                super().save_overload(sig, data)

    # Unlike "numba:compile", this event also spans cache loads and waits for other threads.
    event.register("numba:compiler_lock", CompilerListener())
    _timer.seconds += time.monotonic() - start_time
    return njit, OptionalCache


def _hash_dependencies(module: ModuleType, options: dict[str, Any]) -> str:
    """Hash the sources and global constants of `module` and of all that it uses in its package.

    numba freezes globals at compile time, and some, such as `tiles.ROWS`, depend on the host CPU.
    """
    package, modules = module.__name__.partition(".")[0], [module]
    digest = hashlib.sha256(_encode_constant(tuple(options.items())))
    for current in modules:  # breadth-first: the list grows
        digest.update(Path(inspect.getfile(current)).read_bytes())
        for name, value in vars(current).items():
            if name.startswith("__"):
                continue
            digest.update(_encode_constant(value))
            owner = inspect.getmodule(value)
            if owner and owner.__name__.partition(".")[0] == package and owner not in modules:
                modules.append(owner)
    return digest.hexdigest()[:16]


def _encode_constant(value: object) -> bytes:
    """The content of a value that numba treats as a constant; empty for any other value."""
    if isinstance(value, set):  # of fastmath flags; the iteration order differs between processes
        return b"".join(sorted(map(_encode_constant, value)))
    if isinstance(value, tuple):
        return b"(%b)" % b"".join(map(_encode_constant, value))
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    return f"{value!r},".encode() if isinstance(value, numbers.Number | np.generic | str) else b""
