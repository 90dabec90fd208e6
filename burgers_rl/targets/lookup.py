"""From a name on the command line to a controller."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import parse_range
from burgers_rl.controllers import Lqr, Mpc, Nudging, Optimal
from burgers_rl.experiment import checkpoint as checkpoints
from burgers_rl.experiment import policies
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.experiment.process import find_device
from burgers_rl.rollouts import Controller, as_controller
from burgers_rl.rollouts.controller import own_task
from burgers_rl.rollouts.references import GroundTruth, Zero
from burgers_rl.task import Task, as_task, sets

CLASSICAL = {
    "zero": Zero,
    "ground-truth": GroundTruth,
    "nudging": Nudging,
    "lqr": Lqr,
    "mpc": Mpc,
    "optimal": Optimal,
}
BUILT_IN = (*CLASSICAL, "pretrained")
PRETRAINED = Path(__file__).parents[1] / "assets" / "policies"


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    thing: Any = None  # anything that `as_controller` accepts, unless there is a policy
    policy: dict[str, Any] | None = None
    folder: ExperimentFolder | None = None
    label: str | None = None  # the user's name for its row
    shipped: bool = False  # `pretrained`, which has no policy until `for_task` picks one

    def for_task(self, task: Task) -> "Target":
        if not self.shipped or self.policy:
            return self
        name = sets.ASSET_NAMES.get(task.scheme, "default")
        return replace(self, policy=checkpoints.load(PRETRAINED / f"{name}.safetensors"))

    @property
    def task(self) -> Task | None:
        """The task that it was trained on or built for."""
        return policies.task_of(self.policy) if self.policy else own_task(self.thing)

    @property
    def test_range(self) -> range | None:
        return parse_range(self.policy["config"]["test_range"]) if self.policy else None

    @property
    def data_hash(self) -> str | None:
        """Of the user's data, if it trained on any."""
        if not self.policy:
            return None
        record = self.folder.record() if self.folder else self.policy
        if (path := record["config"].get("data_path")) == sets.FIXED_NAME:
            return None
        # A policy file of format 1 has a path in the place of the hash.
        return record["inputs"].get("data") if self.folder else record.get("data", path)

    def data_path(self) -> str | None:
        """Where that data is."""
        path = self.folder.config().get("data_path") if self.folder else None
        if self.data_hash and not (path and Path(path).exists()):
            where = f", {path}, which is gone" if path else ""
            raise UserError(f"{self.name} trained on its own data{where}; give it with --data")
        return path if self.data_hash else None

    def require_task(self, task: Task, remedy: str) -> None:
        task.require_same(self.task or task, self.name, remedy)

    def build(self, task: Task, device: torch.device) -> Controller:
        if policy := self.for_task(task).policy:
            controller = policies.unpack(policy, task, device)
            controller.transferred = policies.task_of(policy) != task
            return controller
        return as_controller(self.thing, task)


def find_target(target: Any, checkpoint: str = "best") -> Target:
    """A run folder, a policy file, a built-in name, `module:callable`, or a Python object."""
    if checkpoint not in ("best", "latest"):
        raise unknown("checkpoint", str(checkpoint), ["best", "latest"])
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        return Target(getattr(target, "__name__", type(target).__name__), target)
    name, path = os.fspath(target), Path(target)
    if isinstance(target, str) and name in BUILT_IN:
        if path.is_dir():
            raise UserError(
                f"'{name}' is both a folder and a built-in target; write ./{name} for the folder, "
                "or rename the folder to reach the built-in"
            )
        return Target(name, CLASSICAL.get(name), shipped=name not in CLASSICAL)
    if path.is_dir():
        folder = ExperimentFolder(path)
        return Target(name, policy=folder.policy(checkpoint), folder=folder)
    if path.is_file():
        state = checkpoints.load(path)
        policy = state.get("latest", state)  # a whole checkpoint stands for its own policy
        if "weights" not in policy:
            raise UserError(f"{name} holds no policy")
        return Target(name, policy=policy)
    if plugins.is_plugin(name):
        return Target(name, plugins.load(name))
    raise UserError(
        f"no run folder '{name}'; a target is a run folder, module:callable or one of "
        + ", ".join(BUILT_IN)
    )


def load_policy(
    run: PathLike,
    checkpoint: str = "best",
    *,
    task: Task | str | None = None,
    device: str = "cpu",
    trust: Any = (),
    algo: Any = None,
) -> Controller:
    """A run's policy, or any other target, with `predict(obs) -> (actions, None)`.

    `task` rebuilds it for another task of the same rank. `trust` lists the modules from which the
    run may load its code; `algo` vouches for the user's learner alone.
    """
    with plugins.trusting(trust, {"algo": algo, "target": run if isinstance(run, str) else None}):
        target = find_target(run, checkpoint)
        return target.build(as_task(target.task if task is None else task), find_device(device))
