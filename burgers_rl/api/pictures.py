"""Watching targets on one case."""

from pathlib import Path
from typing import Any

from burgers_rl import drawing
from burgers_rl.api.evaluation import require_known_task
from burgers_rl.base import files
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.rollouts import rollout
from burgers_rl.targets.selection import Selection

MAX_TARGETS = 12


def render(
    *targets: Any,
    out: PathLike | None = None,
    case: int = 0,
    frame: int | None = None,
    force: bool = False,
    **options: Any,
) -> None:
    """Draw the targets side by side: into a .gif, .png or .pdf, or without `out` in a window.

    `case` counts within the selected range. A still shows `frame`, by default the last.
    Only a picture that was drawn here is replaced without `force`. `options` are `Selection`'s.
    """
    kind = Path(out).suffix.lower() if out is not None else "live"
    if kind not in (".gif", ".png", ".pdf", "live"):
        raise UserError(f"the output must end in .gif, .png or .pdf, not {out}")
    if out is not None:
        files.refuse_existing(out, force, drawing.is_our_picture)
    selection = Selection(**options)
    found = selection.targets(targets)
    if len(found) > MAX_TARGETS:
        raise UserError(f"one picture holds at most {MAX_TARGETS} targets, not {len(found)}")
    built, cases = selection.prepare(found)
    require_known_task(selection, built)
    task = cases.task
    if not 0 <= case < len(cases):
        raise UserError(f"case {case} is outside the {len(cases)} selected cases; see --range")
    if frame is not None and (kind in (".gif", "live") or not 0 <= frame <= task.step_count):
        raise UserError(f"frame picks a still's step, from 0 to {task.step_count}")
    window = drawing.Window() if out is None else None
    tracks = [
        drawing.Track.of(
            target.name, rollout(task, cases[case], controller, selection.device, True)
        )
        for target, controller in built
    ]
    stage = drawing.Stage(drawing.Scene(cases[case], tracks))
    if window:
        window.play(stage)
        window.close()
    elif out and kind == ".gif":
        drawing.save_gif(stage, out)
    elif out:
        drawing.save_still(stage, task.step_count if frame is None else frame, out)
