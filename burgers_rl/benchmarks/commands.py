"""`generate`, `evaluate` and `render`, in Python and on the command line with its start-up.

The baselines do the same work through phiflow, or through matplotlib's own animation writer. On
the command line they are charged the time that Python takes to import their libraries.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.animation import FuncAnimation, PillowWriter

from burgers_rl import drawing
from burgers_rl.api.datasets import generate
from burgers_rl.api.evaluation import evaluate
from burgers_rl.api.pictures import render
from burgers_rl.benchmarks.timing import Row, clock, describe, row
from burgers_rl.controllers import Nudging
from burgers_rl.physics import Domain
from burgers_rl.rollouts import Episode, play, rollout
from burgers_rl.rollouts.references import GroundTruth
from burgers_rl.task import Cases, Task


def _python(*args: object) -> None:
    subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)


def _generate(task: Task, count: int, path: Path) -> None:
    Cases.draw(task.changed({"backend": "phiflow"}), count).save(path, force=True)


@torch.no_grad()
def _evaluate(task: Task, path: Path) -> None:
    episode = Episode(task.changed({"backend": "phiflow"}), Cases.load(path))
    play(episode, GroundTruth(task)).metrics()


def _animate(data: Path, out: Path) -> None:
    case = Cases.load(data)[0]
    track = drawing.Track.of("nudging", rollout(case.task, case, Nudging))
    stage = drawing.Stage(drawing.Scene(case, [track]))
    FuncAnimation(stage.figure, stage.pose, stage.frame_count).save(out, PillowWriter(fps=10))


def measure(seconds: float) -> Iterator[Row]:
    once = partial(clock, seconds=0, warm_up=False)
    start_up = {
        peer: once(partial(_python, "-c", f"import torch, {module}"))
        for peer, module in (("phiflow", "phi.physics.advect"), ("matplotlib", "matplotlib.pyplot"))
    }
    with tempfile.TemporaryDirectory() as scratch:
        data, gif = Path(scratch, "cases.npz"), Path(scratch, "case.gif")
        for count, cells in ((100, (32,)), (10_000, (32,)), (100, (32, 32))):
            task = Task(Domain(cells), task="book")
            keys = "--task", "book", "--set", f"cells={[*cells]}"
            jobs: list[tuple[list[Any], Any, Any]] = [
                (
                    ["generate", data, "--force", "--count", count, *keys],
                    partial(generate, data, count, force=True, config=task),
                    partial(_generate, task, count, data),
                ),
                (
                    ["evaluate", "ground-truth", "--data", data],
                    partial(evaluate, "ground-truth", data=data),
                    partial(_evaluate, task, data),
                ),
                (
                    ["render", "nudging", "--data", data, "--out", gif, "--force"],
                    partial(render, "nudging", data=data, out=gif, force=True),
                    partial(_animate, data, gif),
                ),
            ]
            for command, ours, baseline in jobs[: 3 if count == 100 else 2]:
                name = command[0]
                done, unit, peer = (
                    (33, "frames", "matplotlib")
                    if name == "render"
                    else (count, "cases", "phiflow")
                )
                size = describe(1 if name == "render" else count, cells)
                fast, slow = clock(ours, seconds, warm_up=False), once(baseline)
                yield row(f"{name}, Python", size, unit, done, fast, peer, slow)
                shell = once(partial(_python, "-m", "burgers_rl", *command))
                yield row(f"{name}, command", size, unit, done, shell, peer, slow + start_up[peer])
