"""numba's disk cache, on a small kernel in a copy of the package."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import run_python

import burgers_rl

KERNEL = """
from burgers_rl.physics.offsets import add_offset
from burgers_rl.physics.planes import HALF, compiled

@compiled
def compute_value(x):
    return add_offset(x) * HALF
"""
OFFSETS = """
import os
from burgers_rl.physics.planes import inlined

HOST_CONSTANT = int(os.environ["HOST_CONSTANT"])  # as tiles.ROWS, it is in no source file

@inlined
def add_offset(x):
    return x + HOST_CONSTANT
"""


@pytest.fixture
def physics_directory():
    source = Path(burgers_rl.__file__).parent
    shutil.copytree(source, "burgers_rl", ignore=shutil.ignore_patterns("__pycache__", "assets"))
    directory = Path("burgers_rl/physics")
    (directory / "__init__.py").write_text("")  # avoids the import of torch
    (directory / "kernel.py").write_text(KERNEL)
    (directory / "offsets.py").write_text(OFFSETS)
    return directory


def run_kernel(**variables):
    """The kernel's result for x = 6, and its number of cache hits, in a new process."""
    code = "from burgers_rl.physics.kernel import compute_value as f\n"
    code += "print(f(6.0), f.stats.cache_hits.total())"
    defaults = {"HOST_CONSTANT": "2", "NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"}
    value, hit_count = run_python(code, env=os.environ | defaults | variables).split()
    return float(value), int(hit_count)


def test_kernel_cache_changed_dependency_recompiles(physics_directory):
    assert run_kernel() == (4, 0)
    assert run_kernel(HOST_CONSTANT="4") == (5, 0)
    (physics_directory / "offsets.py").write_text(OFFSETS.replace("x + ", "x - "))
    assert run_kernel() == (2, 0)


def test_kernel_cache_truncated_file_is_rewritten(physics_directory):
    run_kernel()
    for pattern in ("*.nbi", "*.nbc"):
        (path,) = physics_directory.rglob(pattern)
        os.truncate(path, path.stat().st_size // 2)
        assert run_kernel() == (4, 0)
    assert run_kernel() == (4, 1)


def test_kernel_cache_no_writable_directory_compiles(physics_directory):
    blocker = (physics_directory / "__pycache__").absolute()
    blocker.touch()  # unlike permission bits, a regular file also stops root
    assert run_kernel(HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == (4, 0)


def test_compile_seconds_first_call_only_increases(physics_directory):
    code = """
import sys
from burgers_rl.base.compilation import get_compile_seconds
assert get_compile_seconds() == 0 and "numba" not in sys.modules
from burgers_rl.physics.kernel import compute_value
for _ in range(2):
    before = get_compile_seconds()
    compute_value(6.0)
    print(get_compile_seconds() > before)
"""
    assert run_python(code, env=os.environ | {"HOST_CONSTANT": "2"}).split() == ["True", "False"]
