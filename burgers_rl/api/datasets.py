"""Making case files and recordings."""

from collections.abc import Mapping
from typing import Any

from burgers_rl.api.evaluation import case_bar, require_known_task, with_best_costs
from burgers_rl.base import files
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.streams import Stream, generator
from burgers_rl.experiment.config import ConfigLike
from burgers_rl.rollouts import recording
from burgers_rl.targets.selection import Selection
from burgers_rl.task import Cases, Task

COUNT = 1000


def generate(
    out: PathLike,
    count: int = COUNT,
    seed: int = 0,
    solve: bool = False,
    force: bool = False,
    config: ConfigLike = None,
    overrides: Mapping[str, Any] | None = None,
    task: Task | str | None = None,
) -> Cases:
    """Draw cases and save them; `solve` adds their best-known costs."""
    files.refuse_existing(out, force)
    cases = Cases.draw(Selection(config, overrides or {}, task=task).chosen_task(), count, seed)
    if solve:
        cases = with_best_costs(cases)
    cases.save(out, force)
    return cases


def record(
    target: Any,
    out: PathLike,
    count: int | None = None,
    seed: int | None = None,
    force: bool = False,
    **options: Any,
) -> recording.Recording:
    """Store a target's episodes as a Minari dataset. `options` are `Selection`'s.

    Without `data` or `range`, the episodes are `count` fresh cases, never the test cases.
    """
    recording.check_destination(out, force)
    selection = Selection(**options)
    found, *others = selection.targets([target])
    if others:
        raise UserError(f"{target} stands for {1 + len(others)} runs; a recording is of one")
    if selection.data is None and selection.range is None:
        if found.data_hash:
            raise UserError(
                f"{found.name} trained on its own data; choose cases of it with --range"
            )
        task, count = selection.chosen_task([found]), COUNT if count is None else count
        task.check_size(count, "episodes", task.step_count + 1)
        cases = Cases.draw(task, count, generator(Stream.RECORD, seed or 0))
        [(found, controller)] = selection.build([found], cases)
    elif count is not None or seed is not None:
        raise UserError(
            "count and seed are for fresh cases; with data or range they have no effect"
        )
    else:
        [(found, controller)], cases = selection.prepare([found])
    require_known_task(selection, [(found, controller)])
    with case_bar(found.name, cases) as bar:
        recorded = recording.Recording.of(controller, cases, selection.device, bar.update)
    recording.save(recorded, out, found.name)
    return recorded
