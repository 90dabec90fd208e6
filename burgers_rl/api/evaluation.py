"""Scoring targets on cases."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from burgers_rl import controllers
from burgers_rl.base import files
from burgers_rl.base.compilation import get_time_without_compilation
from burgers_rl.base.errors import NonFiniteError, UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import pick
from burgers_rl.experiment.config import task_part
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.experiment.loop import Progress
from burgers_rl.reports.score import Score, Training
from burgers_rl.rollouts import Controller, batches, rollout
from burgers_rl.rollouts.yardstick import objection
from burgers_rl.targets.lookup import Target
from burgers_rl.targets.selection import Selection
from burgers_rl.task import Cases, sets


def case_bar(name: str, cases: Cases) -> "tqdm[Any]":
    """A progress bar on stderr, which shows only in a terminal and only for slow work."""
    return tqdm(desc=name, total=len(cases), unit="case", delay=2, leave=False, disable=None)


def with_best_costs(cases: Cases, device: str = "cpu") -> Cases:
    """Solve each case, and keep its earlier best-known cost where that is lower."""
    solved = []
    with case_bar("solving", cases) as bar:
        for batch in batches(cases):
            solved.append(controllers.solve(batch, device=device))
            bar.update(len(batch))
    best = np.concatenate([part.best_cost for part in solved])
    return replace(
        cases, best_cost=best if cases.best_cost is None else np.fmin(best, cases.best_cost)
    )


def _training(target: Target) -> Training | None:
    if target.folder is None:  # a policy file does not say how its run ended
        return Training({}, [], None) if target.policy and not target.shipped else None
    return training_of(target.folder)


def training_of(folder: ExperimentFolder) -> Training:
    config, inputs = folder.config(), folder.record()["inputs"]
    try:
        state = folder.state() or {}
    except UserError:  # only the best policy is left
        state = {}
    if not state:
        return Training(config, [], None, inputs)
    progress = Progress(**pick(state, vars(Progress())))
    unit = "steps" if "steps" in config else "minutes"
    done = progress.used(unit) / config[unit] if config.get(unit) else progress.fraction
    return Training(config, json.loads(state["rows"]), min(1, done), inputs)


def _score(
    target: Target,
    controller: Controller,
    cases: Cases,
    device: str,
    keep: bool,
    by_step: bool = False,
) -> Score:
    parts: list[dict[str, np.ndarray]] = []
    started, squares = get_time_without_compilation(), np.zeros(cases.task.step_count + 1)
    with case_bar(target.name, cases) as bar:
        for batch in batches(cases):
            try:
                run = rollout(cases.task, batch, controller, device, transfer=True)
            except NonFiniteError as error:
                raise NonFiniteError(f"{target.name}: {error}") from error
            tensors = {name: values.double() for name, values in run.metrics().items()}
            if by_step:
                squares += run.squared_errors().double().sum(0).cpu().numpy()
            tensors |= {"states": run.states, "force_fields": run.forces} if keep else {}
            parts.append({name: tensor.cpu().numpy() for name, tensor in tensors.items()})
            bar.update(len(batch))
    seconds = get_time_without_compilation() - started
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    folder, seen = target.folder, {}
    if folder:
        seen = {role: int(cases.among(marks).sum()) for role, marks in folder.seen_cases().items()}
    return Score(
        target.name,
        cases,
        states=arrays.pop("states", None),
        force_fields=arrays.pop("force_fields", None),
        per_case=arrays,
        seconds=seconds,
        uses=controller.uses,
        privileged=controller.privileged,
        transfer=controller.transferred or target.task not in (None, cases.task),
        wrappers=controller.wrappers,
        seen=seen,
        mse_by_step=squares / len(cases) if by_step else None,
        label=target.label,
    )


def require_known_task(selection: Selection, built: Sequence[tuple[Target, Controller]]) -> None:
    """Reject a saved model whose task neither it nor the caller states."""
    data = selection.data
    for target, controller in built:
        if controller.task_is_assumed and not (
            selection.config is not None
            or task_part(selection.given)
            or isinstance(data, Cases)
            or sets.task_of(data)
        ):
            raise UserError(
                f"{target.name} has no env and does not record the task that it was trained on; "
                "pass task=..., such as task='default', or load it with env=..."
            )


def score_all(
    selection: Selection,
    built: Sequence[tuple[Target, Controller]],
    cases: Cases,
    keep: bool,
    solve: bool,
    refine: int | None,
    by_step: bool = False,
) -> list[Score]:
    """What `evaluate` does once its targets and cases are found. `by_step` adds `mse_by_step`."""
    require_known_task(selection, built)
    device, finer = selection.device, []
    if keep:
        cases.task.check_size(len(cases) * len(built), "kept episodes", cases.task.step_count + 1)
    if refine is not None:
        if not isinstance(refine, int | np.integer) or refine < 1:
            raise UserError(f"refine must be an integer of at least 1, not {refine!r}")
        refined_task = cases.task.changed({"refine": cases.task.refine * refine})
        # The ground truth's force stays, so that it is replayed on the finer plant too.
        refined = replace(cases, task=refined_task, best_cost=None)
        finer = selection.build([target for target, _ in built], refined)
    trainings = [_training(target) for target, _ in built]
    if solve:
        cases = with_best_costs(cases, device)
    scores = [_score(*pair, cases, device, keep, by_step) for pair in built]
    for score, pair in zip(scores, finer, strict=False):
        score.per_case["refined_cost"] = _score(*pair, refined, device, False).per_case["cost"]
    no_ratio = objection(cases, [(score.target, score.per_case["cost"]) for score in scores])
    return [
        replace(score, training=training, no_ratio=no_ratio, refine=refine)
        for score, training in zip(scores, trainings, strict=True)
    ]


def evaluate(
    *targets: Any,
    keep: bool = False,
    solve: bool = False,
    refine: int | None = None,
    **options: Any,
) -> list[Score]:
    """Score each target on the same cases, deterministically. `options` are `Selection`'s.

    `keep` holds on to states and forces. `solve` first searches for best-known costs. `refine`
    adds each target's cost on a plant with that many times the cells of the task's plant.
    """
    selection = Selection(**options)
    return score_all(selection, *selection.prepare(targets), keep, solve, refine)


def save_scores(scores: Sequence[Score], path: PathLike) -> None:
    """Arrays whose first axis is the target and whose second is the case."""
    cases = scores[0].cases
    arrays: dict[str, Any] = {"targets": [score.target for score in scores], "case": cases.numbers}
    arrays |= {name: [score.per_case[name] for score in scores] for name in scores[0].per_case}
    arrays |= scores[0].scope | {"finished": [score.status or "" for score in scores]}
    arrays["wrappers"] = [", ".join(score.wrappers) for score in scores]
    arrays |= {"refine": scores[0].refine} if scores[0].refine else {}
    arrays["forces_metric"] = arrays["forces"]
    arrays["forces"] = [score.force_fields for score in scores]
    arrays["states"] = [score.states for score in scores]
    with files.replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays, goal=cases.goal)
