import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in parallel, here and in their children
os.environ.pop("DISPLAY", None)

import pytest
from hypothesis import settings

from burgers_rl import train
from burgers_rl.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-m", "burgers_rl"]
TINY_TASK = {"cells": 8, "step_count": 4, "dt": 0.1}
TINY = TINY_TASK | {"widths": [4, 6], "n_envs": 4, "validate_every": 32, "val_range": "100:108"}


def as_flags(values):
    return [x for key, value in values.items() for x in ("--set", f"{key}={value}")]


def run_python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def skip_without(*modules):
    """Skip only on Python 3.15 and later. On 3.14 a missing extra is a failure."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing and sys.version_info >= (3, 15):
        pytest.skip(f"{missing[0]} has no wheel for this Python", allow_module_level=True)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        skip_without(*marker.args)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def cli(capsys):
    """Run a command, check its exit status, and return its stdout, or on failure its stderr."""

    def run(*args, status=0):
        capsys.readouterr()
        code = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run"
    train(path, algo="diffphys", steps=1024, n_envs=4, validate_every=256, progress=False)
    return path


@pytest.fixture
def run(_trained):
    """A short run on the default task, in ./run."""
    return Path(shutil.copytree(_trained, "run"))
