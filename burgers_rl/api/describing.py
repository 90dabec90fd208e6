"""What a run, a folder of runs, a case file or a recording holds. None of their code is run."""

from pathlib import Path
from typing import Any

from burgers_rl.api.evaluation import training_of
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import pick
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.learners import format1
from burgers_rl.rollouts import recording
from burgers_rl.targets.lookup import Target, find_target
from burgers_rl.targets.naming import runs_in
from burgers_rl.task import Cases, Task, sets

Facts = dict[str, Any]


def _code(config: Facts) -> str | None:
    return ", ".join(sorted(set(plugins.find_names(config)))) or None


def _run(path: PathLike) -> Facts:
    """From its config and its log, so a run without an intact policy is described too."""
    folder = ExperimentFolder(path)
    training = training_of(folder)
    config, rows = training.config, training.rows
    best, last = min(rows, key=lambda row: row["val_cost"], default={}), rows[-1] if rows else {}
    unit = "step" if "steps" in config else "minute"
    budget = config.get(f"{unit}s")
    return {
        "run": str(path),
        "task": Task.stored(config).describe(),
        **pick(config, ["algo", "seed"]),
        "data": config.get("data_path", "fresh cases"),
        "budget": None if budget is None else f"{budget:,.10g} {unit}{'s' * (budget != 1)}",
        "finished": training.status,
        "steps": last.get("steps"),
        "seconds": last.get("seconds"),
        "best validation cost": best.get("val_cost"),
        "its cost ratio": best.get("val_cost_ratio"),
        "needs trust for": _code(config),
        "format": folder.record()["burgers_rl_format"],
    }


def _policy(target: Target) -> Facts:
    policy = target.for_task(Task()).policy or {}
    config = policy["config"]
    return {
        "policy": target.name,
        "task": Task.stored(config).describe(),
        **pick(config, ["algo", "seed"]),
        "steps": policy.get("steps"),
        "may use": format1.uses(policy["uses"], config),
        "needs trust for": _code(config),
    }


def _cases(path: PathLike) -> Facts:
    cases = Cases.load(path)
    return {
        "case file": str(path),
        "cases": len(cases),
        "task": cases.task.describe() + ("" if sets.task_of(path) else " (not recorded)"),
        "arrays": ", ".join(f"{name} {array.shape}" for name, array in cases.arrays().items()),
        "mean best-known cost": None if cases.best_cost is None else float(cases.best_cost.mean()),
        "needs trust for": _code(cases.task.to_dict()),
    }


def _recording(path: PathLike) -> Facts:
    metadata, task = recording.about(path)
    return {
        "recording": str(path),
        "episodes": metadata.get("total_episodes"),
        "steps": metadata.get("total_steps"),
        "task": task.describe() if task else "not recorded",
        "made by": metadata.get("algorithm_name"),
        "needs trust for": _code(task.to_dict()) if task else None,
    }


def info(path: PathLike) -> list[Facts]:
    """One mapping of facts, or for a folder of runs one per run."""
    if ExperimentFolder(path).is_run:
        return [_run(path)]
    if runs := runs_in(str(path)):
        return [_run(run) for run in runs]
    if recording.is_recording(path):
        return [_recording(path)]
    if path == "pretrained" or Path(path).suffix == ".safetensors":
        return [_policy(find_target(path))]
    if Path(path).is_dir() and not any(Path(path).glob("**/burgers_velocity_*.npz")):
        raise UserError(f"{path} holds no runs, no recording and no scenes")
    return [_cases(path)]
