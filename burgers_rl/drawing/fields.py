"""Two dimensions: magnitude as colour and direction as arrows, one column per track."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.text import Text

from burgers_rl.drawing.boundaries import format_condition, has_conditions, paint_edges
from burgers_rl.drawing.curves import Update
from burgers_rl.drawing.scene import Scene
from burgers_rl.drawing.style import CURVES, literal, new_figure

ARROWS = 10  # per axis


def magnitude(field: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(field, axis=-1))


def _panel(axes: Axes, scene: Scene, scale: ScalarMappable) -> Callable[[np.ndarray], list[Artist]]:
    task, blank = scene.task, np.zeros(scene.task.domain.cells)
    norm: Any = scale.norm
    image = axes.imshow(blank.T, scale.cmap, norm, origin="lower", extent=(0, 1, 0, 1))
    image.set_interpolation("nearest")
    gaps = [max(1, n // ARROWS) for n in task.domain.cells]
    some = tuple(slice(gap // 2, None, gap) for gap in gaps)
    x, y = task.points()[some].reshape(-1, 2).T
    arrows = axes.quiver(x, y, 0 * x, 0 * y, scale=8, width=0.008, pivot="mid", minlength=0)
    marks = [] if scene.probes is None else axes.plot(*scene.probes.T, **CURVES["probes"])
    axes.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(0, 1))
    axes.spines[:].set_visible(False)

    def show(field: np.ndarray) -> list[Artist]:
        size = magnitude(field)
        image.set_data(size.T)
        length = norm(size[some]) / (size[some] + 1e-12)
        arrows.set_UVC(*(field[some] * length[..., None]).reshape(-1, 2).T)
        return [image, arrows, *marks]

    return show


def _add_side_labels(axes: Axes) -> list[Text]:
    """Empty labels just inside the left, right, bottom and top sides."""
    style: dict[str, Any] = {"fontsize": 7, "ha": "center", "va": "center"}
    style["bbox"] = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
    positions = (0.05, 0.5, 90), (0.95, 0.5, 270), (0.5, 0.05, 0), (0.5, 0.95, 0)
    return [axes.text(x, y, "", rotation=angle, **style) for x, y, angle in positions]


def build(scene: Scene) -> tuple[Figure, Update]:
    names = [*scene.references, *(track.title for track in scene.tracks)]
    width = 2.1 * (len(names) + 1) + 1.0
    figure = new_figure(width, 6.9)
    grid = figure.subplots(3, len(names) + 1, gridspec_kw={"wspace": 0.06, "hspace": 0.14})
    figure.subplots_adjust(left=0.1 / width, right=1 - 0.95 / width, bottom=0.05, top=0.93)
    task, (states, forces) = scene.task, scene.all_values()

    def to_field(control: np.ndarray) -> np.ndarray:
        return control if task.actuation.pushes else paint_edges(task, control)

    rows = {
        "velocity $|u|$": (states, "Blues"),
        r"to go $|u_\mathrm{goal} - u|$": (scene.goal - states, "Oranges"),
        "force $|f|$" if task.actuation.pushes else "boundary action $|a|$": (
            to_field(forces),
            "Greens",
        ),
    }
    scales = []
    for row, (label, (values, colours)) in zip(grid, rows.items(), strict=True):
        norm = PowerNorm(0.6, 0, magnitude(values).max() or 1)
        scales.append(ScalarMappable(norm, colours))
        bar = row[-1].inset_axes((1.06, 0, 0.06, 1))
        figure.colorbar(scales[-1], cax=bar, label=label)
        if values is states and (limit := scene.task.state_limit):
            bar.axhline(limit, **CURVES["limit"] | {"linestyle": "-", "linewidth": 2})
    for axes, name in zip(grid[:2, 0], ("initial", "goal"), strict=True):
        _panel(axes, scene, scales[0])(getattr(scene, name))
        axes.set_title(name)
    grid[2, 0].set_axis_off()
    columns = []
    for column, name in zip(grid.T[1:], names, strict=True):
        column[0].set_title(literal(name).replace(": cost", "\ncost"))
        columns.append([_panel(a, scene, scale) for a, scale in zip(column, scales, strict=True)])

    labels = [_add_side_labels(axes) if has_conditions(task) else [] for axes in grid[0, 1:]]

    def update(frame: int) -> list[Artist]:
        artists, tracks = [], [*scene.references.values(), *scene.tracks]
        for shows, texts, track in zip(columns, labels, tracks, strict=True):
            u, control = track.states[frame], to_field(track.force_at(frame))
            for show, field in zip(shows, (u, scene.goal - u, control), strict=True):
                artists += show(field)
            for side, text in enumerate(texts):
                text.set_text(format_condition(task, side, scene.get_boundary_values(track, frame)))
            artists += texts
        return artists

    return figure, update
