"""Learn to steer Burgers' equation from a start to a goal with the least force."""

import importlib
from typing import TYPE_CHECKING, Any

from burgers_rl import envs as envs  # registers the Gymnasium ids, and loads no torch

if TYPE_CHECKING:
    from burgers_rl.api.comparing import compare as compare
    from burgers_rl.api.datasets import generate as generate
    from burgers_rl.api.datasets import record as record
    from burgers_rl.api.describing import info as info
    from burgers_rl.api.evaluation import evaluate as evaluate
    from burgers_rl.api.exporting import export as export
    from burgers_rl.api.listing import keys as keys
    from burgers_rl.api.pictures import render as render
    from burgers_rl.api.training import train as train
    from burgers_rl.base.errors import UserError as UserError
    from burgers_rl.envs.vec import BurgersEnv as BurgersEnv
    from burgers_rl.envs.vec import BurgersFixedSetEnv as BurgersFixedSetEnv
    from burgers_rl.experiment.folder import ExperimentFolder as ExperimentFolder
    from burgers_rl.learners import Learner as Learner
    from burgers_rl.original import BurgersTraining as BurgersTraining
    from burgers_rl.physics import Domain as Domain
    from burgers_rl.physics import step as step
    from burgers_rl.rollouts import Controller as Controller
    from burgers_rl.rollouts import Trajectories as Trajectories
    from burgers_rl.rollouts import rollout as rollout
    from burgers_rl.sweeps.grid import sweep as sweep
    from burgers_rl.targets.lookup import load_policy as load_policy
    from burgers_rl.task import Cases as Cases
    from burgers_rl.task import Task as Task

__version__ = "0.3.0"

# Names load on first use, so that importing the package and `--help` do not wait for torch.
_HOMES = {
    "BurgersEnv": "envs.vec",
    "BurgersFixedSetEnv": "envs.vec",
    "BurgersTraining": "original",
    "Cases": "task",
    "Controller": "rollouts",
    "Domain": "physics",
    "ExperimentFolder": "experiment.folder",
    "Learner": "learners",
    "Task": "task",
    "Trajectories": "rollouts",
    "UserError": "base.errors",
    "compare": "api.comparing",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "generate": "api.datasets",
    "info": "api.describing",
    "keys": "api.listing",
    "load_policy": "targets.lookup",
    "record": "api.datasets",
    "render": "api.pictures",
    "rollout": "rollouts",
    "step": "physics",
    "sweep": "sweeps.grid",
    "train": "api.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
