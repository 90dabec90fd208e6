"""One dimension: the curves of each target, with the force or the boundary actions beneath."""

from collections.abc import Callable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from burgers_rl.drawing.boundaries import format_condition, get_action_styles, has_conditions
from burgers_rl.drawing.scene import Scene, Track
from burgers_rl.drawing.style import CURVES, literal, new_figure

Update = Callable[[int], list[Artist]]  # moves the artists to a frame, and returns them
COLUMNS = 3


def _limits(values: np.ndarray, margin: float) -> tuple[float, float]:
    low, high = min(values.min(), 0), max(values.max(), 0)
    room = margin * (high - low) or 1
    return low - room, high + room


def _along_x(axes: Axes, scene: Scene, spans: tuple[range, ...]) -> np.ndarray:
    """Set up an axis over the domain, with grey bands over `spans`; return the cells' places."""
    task = scene.task
    x = task.axes()[0] * task.domain.length
    axes.set_xlim(0, task.domain.length)
    axes.axhline(0, color="0.88", linewidth=0.8, zorder=0)
    for span in spans:
        axes.axvspan(x[span.start], x[span.stop - 1], color="0.94", zorder=-1)
    return x


def _tracks(scene: Scene, k: int) -> dict[str, Track]:
    """Looked up at each frame, since an env replaces its track as the episode goes on."""
    return scene.references | {"controlled": scene.tracks[k]}


def _velocity(axes: Axes, scene: Scene, k: int) -> Update:
    task = scene.task
    x = _along_x(axes, scene, task.hidden_cells)
    axes.plot(x, scene.initial, label="initial", **CURVES["initial"])
    (goal,) = axes.plot(x, scene.goal, label="goal", **CURVES["goal"])
    lines = {n: axes.plot(x, scene.initial, label=n, **CURVES[n])[0] for n in _tracks(scene, k)}
    if task.state_limit:
        axes.axhline(task.state_limit, label="limit", **CURVES["limit"])
        axes.axhline(-task.state_limit, **CURVES["limit"])
    if scene.probes is not None:
        at, edge = scene.probes[:, 0] * task.domain.length, axes.get_xaxis_transform()
        axes.plot(at, 0 * at, label="probes", transform=edge, **CURVES["probes"])

    def update(frame: int) -> list[Artist]:
        for name, track in _tracks(scene, k).items():
            lines[name].set_ydata(track.states[frame])
        return [*lines.values(), goal]

    return update


def _force(above: Axes, axes: Axes, scene: Scene, k: int) -> Update:
    x = _along_x(axes, scene, scene.task.unforced_cells)
    above.set_xticklabels([])
    axes.set_xlabel("$x$")
    lines = {
        n: axes.plot(x, 0 * x, **CURVES[n])[0] for n in _tracks(scene, k) if n != "uncontrolled"
    }

    def update(frame: int) -> list[Artist]:
        for name, line in lines.items():
            line.set_ydata(_tracks(scene, k)[name].force_at(frame))
        return [*lines.values()]

    return update


def _plot_conditions(axes: Axes, scene: Scene, k: int, dirichlet: list[int]) -> Update:
    """Each end's equation with its present value, and a square at each Dirichlet value."""
    task = scene.task
    x, label = task.domain.length * np.array(dirichlet), "boundary" if dirichlet else None
    (squares,) = axes.plot(x, 0 * x, label=label, **CURVES["boundary"])
    labels = [
        axes.text(at, 0.99, "", ha=align, va="top", fontsize=9, transform=axes.transAxes)
        for at, align in ((0.015, "left"), (0.985, "right"))
    ]

    def update(frame: int) -> list[Artist]:
        values = scene.get_boundary_values(scene.tracks[k], frame)
        squares.set_ydata(values[dirichlet, 0])
        for side, text in enumerate(labels):
            text.set_text(format_condition(task, side, values))
        return [squares, *labels]

    return update


def _plot_boundary_actions(above: Axes, axes: Axes, scene: Scene, k: int) -> Update:
    """Against time."""
    task = scene.task
    above.set_xlabel("$x$", labelpad=-6)
    axes.set(xlabel="$t$", xlim=(0, task.step_count * task.dt))
    lines = [axes.plot([], [], drawstyle="steps-pre", **x)[0] for x in get_action_styles(task)]
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, fontsize=8, borderaxespad=0)

    def update(frame: int) -> list[Artist]:
        actions = np.stack([scene.tracks[k].force_at(step) for step in range(frame + 1)])
        for line, values in zip(lines, actions.T, strict=True):
            line.set_data(np.arange(frame + 1) * task.dt, values)
        return [*lines]

    return update


def build(scene: Scene) -> tuple[Figure, Update]:
    task, count = scene.task, len(scene.tracks)
    columns, rows = min(count, COLUMNS), -(-count // COLUMNS)
    width, height = max(7.2, 4.2 * columns), 0.55 + 4.45 * rows
    figure = new_figure(width, height)
    cells = figure.add_gridspec(
        rows, columns, left=0.75 / width, right=1 - 0.2 / width, wspace=0.14, hspace=0.24,
        bottom=0.5 / height, top=1 - 0.75 / height,
    )  # fmt: skip
    pushes = task.actuation.pushes
    states, forces = scene.all_values()
    # An env draws its episode as it goes, so leave room for forces that are yet to come.
    margin = 0.08 if len(scene.tracks[0].forces) == task.step_count else 1.0
    dirichlet = [k for k, side in enumerate(task.boundaries.sides) if side.type == "dirichlet"]
    for track in scene.tracks:  # their values are drawn with the field
        values = [scene.get_boundary_values(track, k) for k in range(len(track.states))]
        states = np.append(states, np.array(values)[:, dirichlet])
    if task.state_limit:
        states = np.append(states, [-task.state_limit, task.state_limit])
    updates = []
    for k, track in enumerate(scene.tracks):
        grid = cells[k].subgridspec(2, 1, height_ratios=(5, 2), hspace=0.1 if pushes else 0.35)
        top, bottom = figure.add_subplot(grid[0]), figure.add_subplot(grid[1])
        top.set(
            title=literal(track.title), ylim=_limits(states, 0.13 if has_conditions(task) else 0.06)
        )
        bottom.set_ylim(_limits(forces, margin))
        if k % columns == 0:
            top.set_ylabel("velocity $u$")
            bottom.set_ylabel("force $f$" if pushes else "boundary actions")
        else:  # all columns have the same limits
            top.tick_params(labelleft=False)
            bottom.tick_params(labelleft=False)
        plot_control = _force if pushes else _plot_boundary_actions
        updates += [_velocity(top, scene, k), plot_control(top, bottom, scene, k)]
        if has_conditions(task):
            updates.append(_plot_conditions(top, scene, k, dirichlet))
    handles = figure.axes[0].get_legend_handles_labels()[0]
    figure.legend(
        handles=handles,
        loc="upper center",
        ncols=8,
        columnspacing=7 / len(handles),
        handlelength=1.6,
    )
    return figure, lambda frame: [artist for update in updates for artist in update(frame)]
