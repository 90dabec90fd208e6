"""Each feature's time on a small and a large input: python experiments/features.py [FEATURE...].

Times are in seconds. Python's are those of a second call, with everything loaded. A command's
include its start. `growth` is the factor by which Python's time grows, over that by which the input
does; at most 1 is good.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import burgers_rl
from burgers_rl.benchmarks.timing import clock
from burgers_rl.reports.tables import as_markdown

OWN_CODE = """
def scheme(u, force, task):
    return u + task.dt * (force + u.roll(-1, 1) - u)

def running_cost(u, force, goal, step):
    return (u - goal).abs()

def sampler(task, count, rng):
    ramps = rng.normal(size=(count, 1)) * task.axes()[0]
    return {"initial": ramps, "goal": -ramps}
"""


def flags(**options):
    return [word for key, value in options.items() for word in (f"--{key}", value)]


def scoring(target, task="default", refine=None, **keys):
    """`evaluate` on a file of this task's cases."""

    def jobs(count):
        burgers_rl.generate("cases.npz", count, force=True, task=task, overrides=keys)
        options = {"data": "cases.npz", "trust": "own"} | ({"refine": refine} if refine else {})
        call = partial(burgers_rl.evaluate, target, **options)
        return call, ["evaluate", target, *flags(**options)]

    return jobs


def generating(task="default", solve=False, **keys):
    def jobs(count):
        options = {"solve": solve, "force": True, "task": task, "overrides": keys}
        words = flags(count=count, task=task) + ["--solve"] * solve
        words += [f"--set={key}={value}" for key, value in keys.items()]
        call = partial(burgers_rl.generate, "cases.npz", count, **options)
        return call, ["generate", "cases.npz", "--force", *words]

    return jobs


def own_data(count):
    """A file that names no task, so that its force has to be replayed."""
    cases = burgers_rl.Cases.draw("default", count)
    np.savez("plain.npz", initial=cases.initial, goal=cases.goal, force=cases.force)
    call = partial(burgers_rl.evaluate, "zero", data="plain.npz")
    return call, ["evaluate", "zero", "--data", "plain.npz"]


def stepping(count):
    """An episode of the `controlgym` envs, which have no command."""
    env = burgers_rl.BurgersEnv(count, task="controlgym")
    actions = np.zeros((count, env.task.action_size), np.float32)
    env.reset()
    return lambda: [env.step(actions) for _ in range(env.task.step_count)], None


def trained(path, task="default"):
    burgers_rl.train(path, algo="diffphys", task=task, steps=1, val_range="100:102", progress=False)
    return path


def describing(count):
    run = trained("run")
    for k in range(count):
        shutil.copytree(run, f"runs{count}/{k}")
    return partial(burgers_rl.info, f"runs{count}"), ["info", f"runs{count}"]


def comparing(count):
    targets, options = ("pretrained", "ground-truth"), {"out": "report", "range": f"0:{count}"}
    call = partial(burgers_rl.compare, *targets, force=True, **options)
    return call, ["compare", *targets, "--force", *flags(**options)]


def recording(count):
    call = partial(burgers_rl.record, "ground-truth", "demos", count, force=True)
    return call, ["record", "ground-truth", "--force", *flags(out="demos", count=count)]


def exporting(cells):
    run = trained(f"run{cells}", {32: "default", 1024: "2d"}[cells])
    return partial(burgers_rl.export, run, force=True), ["export", run, "--force"]


def listing_keys(_):
    return burgers_rl.keys, ["keys"]


def listing_tasks(_):
    return None, ["tasks"]


# name: the Python call and the command for a size, then the sizes and their unit
FEATURES = {
    "evaluate": (scoring("zero"), (100, 10_000), "cases"),
    "own data": (own_data, (100, 10_000), "cases"),
    "own sampler": (generating(sampler="own:sampler"), (100, 10_000), "cases"),
    "own cost": (scoring("zero", running_cost="own:running_cost"), (100, 10_000), "cases"),
    "own scheme": (scoring("zero", scheme="own:scheme"), (100, 10_000), "cases"),
    "refine": (scoring("zero", refine=8), (10, 1000), "cases"),
    "boundary control": (scoring("zero", "boundary"), (100, 10_000), "cases"),
    "sensors": (scoring("zero", "sensors"), (100, 10_000), "cases"),
    "noise": (scoring("zero", "noisy"), (100, 10_000), "cases"),
    "viscosity range": (scoring("zero", "uncertain"), (100, 10_000), "cases"),
    "state_limit": (scoring("zero", "safe"), (10, 1000), "cases"),
    "generate safe": (generating("safe"), (10, 1000), "cases"),
    "spectral": (scoring("zero", "controlgym"), (2, 100), "cases"),
    "controlgym env": (stepping, (1, 100), "envs"),
    "lqr": (scoring("lqr"), (10, 1000), "cases"),
    "lqr with estimator": (scoring("lqr", "sensors"), (10, 1000), "cases"),
    "mpc with estimator": (scoring("mpc", "sensors"), (2, 50), "cases"),
    "optimal": (scoring("optimal"), (2, 50), "cases"),
    "compare": (comparing, (10, 1000), "cases"),
    "record": (recording, (10, 1000), "episodes"),
    "export": (exporting, (32, 1024), "cells"),
    "info": (describing, (1, 100), "runs"),
    "keys": (listing_keys, (1,), "list"),
    "tasks": (listing_tasks, (1,), "list"),
}


def measure(name):
    jobs, sizes, unit = FEATURES[name]
    python, shell = [None, None], [None, None]
    for k, size in enumerate(sizes):
        call, words = jobs(size)
        command = [sys.executable, "-m", "burgers_rl", *map(str, words or ())]
        run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        python[k] = call and clock(call, 0.1, warm_up=not k)
        shell[k] = words and clock(run, 0, warm_up=False)
    return {
        "feature": name,
        "sizes": " and ".join(f"{size:,}" for size in sizes) + f" {unit}",
        "Python, small": python[0],
        "Python, large": python[1],
        "command, small": shell[0],
        "command, large": shell[1],
        "growth": python[1] and python[1] / python[0] * sizes[0] / sizes[1],
    }


os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    Path("own.py").write_text(OWN_CODE)
    print(as_markdown([measure(name) for name in sys.argv[1:] or FEATURES]))
