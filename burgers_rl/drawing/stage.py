"""A scene's figure, drawn frame by frame."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist

from burgers_rl.drawing import curves, fields
from burgers_rl.drawing.scene import Scene
from burgers_rl.drawing.style import styled


class Stage:
    """Axes and labels are drawn once; each frame redraws only what moves."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        with styled():
            self.figure, self._update = (curves, fields)[scene.task.domain.rank - 1].build(scene)
            corner = self.figure.dpi_scale_trans
            self._clock = self.figure.text(0.1, 0.08, "", color="0.3", transform=corner)
        self._background = None

    @property
    def frame_count(self) -> int:
        return len(self.scene.tracks[0].states)

    def pose(self, frame: int) -> list[Artist]:
        task = self.scene.task
        self._clock.set_text(f"step {frame} of {task.step_count},  t = {frame * task.dt:.3g}")
        return [*self._update(frame), self._clock]

    def frame(self, frame: int) -> np.ndarray:
        """RGB, (height, width, 3)."""
        canvas: Any = self.figure.canvas
        moving = self.pose(frame)
        if self._background is None:
            shown = [artist for artist in moving if artist.get_visible()]
            for artist in shown:
                artist.set_visible(False)
            canvas.draw()
            self._background = canvas.copy_from_bbox(self.figure.bbox)
            for artist in shown:
                artist.set_visible(True)
        canvas.restore_region(self._background)
        for artist in moving:
            self.figure.draw_artist(artist)
        return np.asarray(canvas.buffer_rgba()).take([0, 1, 2], axis=2)
