"""Where frames go: a GIF, a still or a window."""

import io
from pathlib import Path

import matplotlib as mpl
import numpy as np
from PIL import Image

from burgers_rl.base import files
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.drawing.stage import Stage
from burgers_rl.drawing.style import styled

FRAME_MS, LAST_FRAME_MS = 100, 1500  # GIF delays count in tens of milliseconds
MAX_FRAMES = 257  # a longer episode is thinned out, keeping its first and last frame
MARK = "drawn by burgers-rl"  # in each picture's metadata


def is_our_picture(path: Path) -> bool:
    return MARK.encode() in path.read_bytes()


def gif_bytes(stage: Stage) -> bytes:
    """A looping GIF that rests on its last frame."""
    last = stage.frame_count - 1
    frames = np.linspace(0, last, min(last + 1, MAX_FRAMES)).round().astype(int).tolist()
    # One palette for all frames is quicker than one each, and keeps the colours from flickering.
    sample = Image.fromarray(np.concatenate([stage.frame(k) for k in (0, last // 2, last)]))
    # The median cut serves the wide pale tints, and the octree the rare strong colours.
    methods = Image.Quantize.MEDIANCUT, Image.Quantize.FASTOCTREE
    palette = Image.new("P", (1, 1))
    palette.putpalette([x for m in methods for x in sample.quantize(127, m).getpalette() or ()])
    images = [
        Image.fromarray(stage.frame(k)).quantize(palette=palette, dither=Image.Dither.NONE)
        for k in frames
    ]
    colours = np.array(palette.getpalette(), np.uint8).reshape(-1, 3)
    colours[colours.min(1) > 248] = 255  # the lookup has 6 bits a channel, which greys the paper
    for image in images:
        image.putpalette(colours.tobytes())
    delays = [FRAME_MS] * (len(images) - 1) + [LAST_FRAME_MS]
    buffer = io.BytesIO()
    images[0].save(
        buffer, "GIF", save_all=True, append_images=images[1:], loop=0, optimize=False,
        duration=delays if len(delays) > 1 else delays[0], comment=MARK,
    )  # fmt: skip
    return buffer.getvalue()


def save_gif(stage: Stage, path: PathLike) -> None:
    files.write(path, gif_bytes(stage))


def save_still(stage: Stage, frame: int, path: PathLike) -> None:
    """One frame as PNG or PDF, at print resolution."""
    stage.pose(frame)
    kind, content = Path(path).suffix[1:].lower(), io.BytesIO()
    with styled():
        stage.figure.savefig(content, format=kind, dpi=200, metadata={"Creator": MARK})
    files.write(path, content.getvalue())


class Window:
    """Shows frames on the screen, at the GIF's speed."""

    def __init__(self) -> None:
        from matplotlib import pyplot

        self._pyplot = pyplot
        problem = (
            "a live window needs a display and a GUI toolkit such as Tk, and matplotlib found "
            "none; write a GIF or a PNG instead"
        )
        try:
            with mpl.rc_context({"toolbar": "none"}):
                self.figure = pyplot.figure()
        except ImportError as error:
            raise UserError(problem) from error
        if self.figure.canvas.required_interactive_framework is None:
            self.close()
            raise UserError(problem)
        if manager := self.figure.canvas.manager:
            manager.set_window_title("burgers-rl")

    @property
    def is_open(self) -> bool:
        return self._pyplot.fignum_exists(self.figure.number)

    def show(self, frame: np.ndarray, milliseconds: int = FRAME_MS) -> None:
        if not self.is_open:
            return
        if self.figure.images:
            self.figure.images[0].set_data(frame)
        else:
            self.figure.figimage(frame, resize=True)
            self.figure.show()
        self.figure.canvas.draw_idle()
        self.figure.canvas.start_event_loop(milliseconds / 1000)

    def play(self, stage: Stage) -> None:
        """The whole episode once, resting on its last frame."""
        for k in range(stage.frame_count):
            self.show(stage.frame(k), LAST_FRAME_MS if k == stage.frame_count - 1 else FRAME_MS)

    def close(self) -> None:
        self._pyplot.close(self.figure)
