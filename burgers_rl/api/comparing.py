"""A report on several targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from burgers_rl.api.evaluation import score_all
from burgers_rl.base.files import PathLike
from burgers_rl.drawing import Track
from burgers_rl.drawing.boundaries import has_conditions
from burgers_rl.reports import folder
from burgers_rl.reports.page import build_report, check_columns
from burgers_rl.reports.score import Score
from burgers_rl.reports.tables import describe_wrappers
from burgers_rl.rollouts import rollout
from burgers_rl.rollouts.references import Zero
from burgers_rl.targets.selection import Selection

KEPT_VALUES = 2**24  # states of all targets; beyond that, the few pictured cases are played again


def compare(
    *targets: Any,
    out: PathLike,
    remarks: Sequence[str] = (),
    force: bool = False,
    solve: bool = False,
    refine: int | None = None,
    columns: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Write a report into the folder `out` and return its page. `options` are `evaluate`'s.

    Only the files of an earlier report are replaced without `force`. `columns` chooses those of
    the LaTeX table.
    """
    folder.check_destination(Path(out), force)
    check_columns(columns)
    selection = Selection(**options)
    built, cases = selection.prepare(targets)
    keep = len(built) * cases.goal.size * (cases.task.step_count + 1) <= KEPT_VALUES
    keep &= not has_conditions(cases.task)  # a score does not hold the boundary values
    # The solver loads or compiles on first use, which must not count as the first target's time.
    rollout(cases.task, cases[:1], Zero, selection.device)
    scores = score_all(selection, built, cases, keep, solve, refine, by_step=True)

    def episodes(score: Score, picks: np.ndarray) -> list[Track]:
        if score.states is not None and score.force_fields is not None:
            return [Track("", score.states[k], score.force_fields[k]) for k in picks]
        controller = built[scores.index(score)][1]
        run = rollout(cases.task, cases[picks], controller, selection.device, transfer=True)
        return [Track.of("", run, k) for k in range(len(picks))]

    remarks = [*describe_wrappers(scores), *remarks]
    return folder.save(Path(out), build_report(scores, episodes, remarks, columns), force)
