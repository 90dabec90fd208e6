"""`env.render`: pictures of one env of a batch."""

from itertools import count
from pathlib import Path

import numpy as np

from burgers_rl import drawing
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.envs.core import Batch
from burgers_rl.envs.face import RENDER_MODES


class Viewer:
    def __init__(self, env: int = 0) -> None:
        self.folder, self.env = Path(), env
        self._history: object = None
        self._window: drawing.Window | None = None
        self._unsaved_gif = False

    def _follow(self, batch: Batch) -> int:
        """Bring the scene up to date with the batch, and return the present frame."""
        if batch.episode is None:
            raise UserError("call reset() before render()")
        if self._history is not batch.history:
            self._save_gif()
            self._history, self._name = batch.history, None
            self._scene = drawing.Scene(batch.episode.cases[self.env], [self._track(batch)])
            self._stage = drawing.Stage(self._scene)
        self._scene.tracks[0] = self._track(batch)
        return batch.episode.step_index

    def _track(self, batch: Batch) -> drawing.Track:
        task, (states, forces) = batch.task, ([x[self.env] for x in part] for part in batch.history)
        shape = task.field_shape if task.actuation.pushes else (task.action_size,)
        values = (
            [x[self.env].numpy() for x in batch.episode.boundary_values] if batch.episode else []
        )
        return drawing.Track(
            "controlled" * (task.domain.rank > 1),
            np.stack(states),
            np.reshape(forces, (len(forces), *shape)),
            np.stack(values) if values else None,
        )

    def _path(self, ending: str) -> Path:
        """Episodes are numbered on from those already in the folder."""
        if self._name is None:
            names = (f"episode_{k:03d}" for k in count())
            self._name = next(name for name in names if not any(self.folder.glob(f"{name}[._]*")))
        return self.folder / f"{self._name}{ending}"

    _name: str | None = None

    def _save_gif(self) -> Path | None:
        if not self._unsaved_gif:
            return None
        self._unsaved_gif, path = False, self._path(".gif")
        drawing.save_gif(drawing.Stage(self._scene), path)  # a new stage fits the whole episode
        return path

    def render(self, batch: Batch, mode: str) -> np.ndarray | Path | None:
        if mode not in RENDER_MODES:
            raise unknown("render mode", mode, RENDER_MODES)
        frame = self._follow(batch)
        if mode == "gif":
            self._unsaved_gif = True
            return self._save_gif() if frame == batch.task.step_count else None
        if mode == "png":
            path = self._path(f"_step_{frame:03d}.png")
            drawing.save_still(self._stage, frame, path)
            return path
        if mode == "rgb_array":
            return self._stage.frame(frame)
        self._window = self._window or drawing.Window()
        self._window.show(self._stage.frame(frame))
        return None

    def close(self) -> None:
        self._save_gif()
        if self._window:
            self._window.close()
            self._window = None
