"""The figures of a comparison, sized so that their text stays legible at a page's width."""

from collections.abc import Sequence
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from burgers_rl.drawing import Track
from burgers_rl.drawing.boundaries import (
    SIDE_NAMES,
    format_condition,
    get_action_styles,
    has_conditions,
)
from burgers_rl.drawing.fields import magnitude
from burgers_rl.drawing.style import COLOURS, CURVES, literal, new_figure
from burgers_rl.experiment.logs import Row
from burgers_rl.reports.groups import Group
from burgers_rl.reports.score import Score
from burgers_rl.reports.tables import cell
from burgers_rl.task import Cases, Task
from burgers_rl.task.probes import Probes

MAX_POINTS = 2000  # per scatter plot
FLOOR = 1e-3  # of the cost above the best known, on its log axis


def _mean_and_band(axes: Axes, seeds: list[tuple[np.ndarray, np.ndarray]], colour: str) -> Line2D:
    """Seeds validate at different times, so each is interpolated, up to the earliest end."""
    grid, end = np.unique(np.concatenate([x for x, _ in seeds])), min(x[-1] for x, _ in seeds)
    each = np.array([np.exp(np.interp(grid, x, np.log(y.clip(1e-300)))) for x, y in seeds])
    for (x, _), y in zip(seeds, each, strict=True):
        if x[-1] > end:  # a longer run continues as a thin line
            tail = (end <= grid) & (grid <= x[-1])
            axes.plot(grid[tail], y[tail], color=colour, linewidth=0.6)
    grid, each = grid[grid <= end], each[:, grid <= end]
    axes.fill_between(grid, each.min(0), each.max(0), color=colour, alpha=0.2, linewidth=0)
    return axes.plot(grid, each.mean(0), color=colour, linewidth=1.4)[0]


def _tidy_log(axis: Axis, percent: bool = False) -> None:
    """A log axis over few decades gets labels between them, but never so many that they touch."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if few := high < 500 * low:
        # Given under two ticks in view, matplotlib spaces them evenly instead.
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 4, 6) if high < 20 * low else (1, 2, 5)))
    if percent:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:,.10g}%"))
    elif few:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))


def _separate_tick_labels(figure: Figure, *all_axes: Axis) -> None:
    """Drop each tick whose label would be less than half a font size from the previous label."""
    figure.draw_without_rendering()
    for axis in all_axes:
        low, high = axis.get_view_interval()
        ticks: list[float] = []
        previous = None
        for tick, label in zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True):
            box = label.get_window_extent().padded(
                figure.dpi / 72 * float(label.get_fontsize()) / 4
            )
            if low <= tick <= high and not (previous and box.overlaps(previous)):
                ticks.append(tick)
                previous = box
        axis.set_ticks(ticks)


def _legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    columns = max(1, min(len(lines), int(13 * figure.get_figwidth()) // (8 + max(map(len, lines)))))
    figure.legend(lines.values(), map(literal, lines), loc="outside upper center", ncols=columns)


def learning_curves(
    runs: dict[str, list[list[Row]]],
    colours: dict[str, str] | None = None,
    levels: dict[str, Score] | None = None,
) -> Figure:
    """Validation cost against wall time and against steps, with other targets as `levels`."""
    figure = new_figure(7.2, 3.1 + 0.12 * len(runs), layout="constrained")
    by_time, by_steps = figure.subplots(1, 2, sharey=True)
    known = all("val_cost_ratio" in r for seeds in runs.values() for rows in seeds for r in rows)
    colours, lines = dict(zip(runs, cycle(COLOURS), strict=False)) | (colours or {}), {}

    def column(rows: list[Row], key: str) -> np.ndarray:
        return np.array([row[key] for row in rows])

    for name, seeds in runs.items():
        ys = [
            (column(rows, "val_cost_ratio") - 1).clip(FLOOR) if known else column(rows, "val_cost")
            for rows in seeds
        ]
        for axes, key, unit in ((by_time, "seconds", 60), (by_steps, "steps", 1)):
            curves = [(column(rows, key) / unit, y) for rows, y in zip(seeds, ys, strict=True)]
            lines[name] = _mean_and_band(axes, curves, colours[name])
    label = "validation cost above\nthe best known" if known else "validation cost"
    by_time.set(xlabel="wall time (minutes)", ylabel=label, yscale="log")
    by_steps.set(xlabel="steps")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    low, high = by_time.get_ylim()
    for name, score in (levels or {}).items():
        level = (score.cost_ratio or 0) - 1 if known else score.cost
        if low / 10 < level < 3 * high:
            for axes in (by_time, by_steps):
                lines[name] = axes.axhline(level, color=colours[name], linestyle="--", linewidth=1)
        else:  # its line would flatten the curves, so the legend gives its value
            value = f"{100 * level:,.{1 if level < 1 else 0}f}%" if known else cell(level)
            arrow = "^" if level > high else "v"
            lines[f"{name}: {value}"] = Line2D([], [], color=colours[name], marker=arrow, ls="")
    for axes in (by_time, by_steps):
        axes.grid(axis="y", color="0.92")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=axes is by_steps))
    by_time.autoscale(axis="y")  # a level gets the same margin as a curve
    _tidy_log(by_time.yaxis, percent=known)
    _legend(figure, lines)
    _separate_tick_labels(figure, by_time.xaxis, by_steps.xaxis, by_time.yaxis)
    return figure


def error_in_time(groups: Sequence[Group], colours: dict[str, str]) -> Figure:
    figure = new_figure(5.4, 3.1 + 0.1 * len(groups), layout="constrained")
    axes, task, lines = figure.subplots(), groups[0].typical.cases.task, {}
    times = task.dt * np.arange(task.step_count + 1)
    for group in groups:
        errors = [np.sqrt(s.mse_by_step) for s in group.scores if s.mse_by_step is not None]
        lines[group.name] = _mean_and_band(axes, [(times, y) for y in errors], colours[group.name])
    axes.set(xlabel="$t$", ylabel=r"root mean square of $u - u_\mathrm{goal}$", yscale="log")
    low, high = axes.dataLim.intervaly
    axes.set_ylim(max(low, 1e-4 * high) / 1.5, 1.5 * high)  # the ground truth ends at round-off
    _tidy_log(axes.yaxis)
    axes.grid(axis="y", color="0.92")
    _legend(figure, lines)
    _separate_tick_labels(figure, axes.xaxis, axes.yaxis)
    return figure


def yardstick(groups: Sequence[Group]) -> tuple[np.ndarray, str]:
    best = groups[0].scores[0].best_cost
    if best is not None:
        return best, "best-known cost"
    costs = [score.per_case["cost"] for group in groups for score in group.scores]
    return np.min(costs, axis=0), "lowest cost of any target"


def per_case(groups: Sequence[Group], colours: dict[str, str]) -> Figure:
    best, label = yardstick(groups)
    rows = -(-len(groups) // 4)
    columns = -(-len(groups) // rows)
    figure = new_figure(max(3.4, 1.7 * columns + 0.7), 1.9 * rows + 0.5, layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    floor = max(best.mean() * 1e-4, 1e-12)  # a cost of zero has no place on a log axis
    for axes in grid.flat[len(groups) :]:
        axes.remove()
    for axes, group in zip(grid.flat, groups, strict=False):
        x, y = (np.maximum(v[:MAX_POINTS], floor) for v in (best, group.typical.per_case["cost"]))
        axes.loglog(x, y, ".", color=colours[group.name], markersize=4, alpha=0.7)
        axes.plot([x.min(), x.max()], [x.min(), x.max()], "--", color="0.3", linewidth=0.8)
        axes.set_title(literal(fill(group.name, 22)), fontsize=9)
    for axes in grid.flat[max(0, len(groups) - columns) : len(groups)]:  # each column's lowest
        axes.tick_params(labelbottom=True)
    first = grid[0, 0]
    # The panels have room to label only whole decades, so they span at least one.
    for axis, limit in ((first.xaxis, first.set_xlim), (first.yaxis, first.set_ylim)):
        low, high = np.log10(axis.get_view_interval())
        if high - low < 2:
            limit(10 ** np.floor(low), 10 ** np.ceil(high))
        axis.set_minor_formatter(NullFormatter())
    figure.supxlabel(label, fontsize=10)
    figure.supylabel("cost of the case", fontsize=10)
    return figure


def _plot_boundary_actions(row: Sequence[Axes], tracks: Sequence[Track], task: Task) -> None:
    """Against time, which runs upwards as in the panels above."""
    end = task.step_count * task.dt
    for axes, track in zip(row, tracks, strict=True):
        times = np.linspace(0, end, len(track.states))
        for values, side in zip(track.forces.T, get_action_styles(task), strict=True):
            axes.stairs(values, times, orientation="horizontal", baseline=None, lw=1.4, **side)
        axes.sharex(row[0])
        axes.set(xlabel="boundary actions", ylim=(0, end))
    row[0].autoscale(axis="x")
    legend = row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
    legend.set_in_layout(False)  # it sits beneath the colour bars


def space_time(tracks: Sequence[Track], case: Cases, title: str) -> Figure:
    """State, error and force, a column per target. In 2D: magnitudes, averaged over y.

    The strip on top is the goal. Triangles mark the probes, and a black line goes round the places
    that break the limit.
    """
    task, goal, flat = case.task, case.goal, case.task.domain.rank == 1
    figure = new_figure(max(3.8, 1.2 * len(tracks) + 1.5), 5.4, layout="constrained")
    strips, *panels = figure.subplots(
        4, len(tracks), sharey="row", squeeze=False, height_ratios=(1, 10, 10, 10)
    )
    grid, extent = np.array(panels), (0, task.domain.length, 0, task.step_count * task.dt)
    rows = {
        ("velocity", "u", "RdBu_r"): [track.states for track in tracks],
        ("error", r"u - u_\mathrm{goal}", "BrBG_r"): [track.states - goal for track in tracks],
    }
    if task.actuation.pushes:
        rows["force", "f", "PuOr_r"] = [track.forces for track in tracks]
    else:
        _plot_boundary_actions(grid[-1], tracks, task)
    look: dict[str, Any] = {
        "aspect": "auto",
        "origin": "lower",
        "extent": extent,
        "interpolation": "nearest",
    }

    def shown(field: np.ndarray) -> np.ndarray:
        return field if flat else magnitude(field).mean(-1)

    for row, ((word, symbol, colours), arrays) in zip(grid, rows.items(), strict=False):
        fields = [shown(array) for array in arrays]
        # One target's last-step spike should not wash out all the rest.
        top = np.percentile(np.abs(fields), 99.5) or 1
        norm = Normalize(-top if flat else 0, top)
        scale = colormaps[colours]
        scale = scale if flat else ListedColormap(scale(np.linspace(0.5, 1, 128)))
        for axes, field in zip(row, fields, strict=True):
            image = axes.imshow(field, scale, norm, **look)
        label = f"{word} ${symbol}$" if flat else f"$|{symbol}|$,\nmean over $y$"
        figure.colorbar(image, ax=row, label=label, extend="both" if flat else "max", aspect=12)
        if word == "velocity":
            for strip in strips:
                strip.imshow(shown(goal), scale, norm, **look)
    for axes in grid[:, 0]:
        axes.set_ylabel("$t$")
    strips[0].set_yticks([extent[3] / 2], ["goal"])
    for strip, column, track in zip(strips, grid.T, tracks, strict=True):
        name, _, cost = track.title.rpartition(": ")
        strip.set_title(literal(f"{fill(name, 16)}\n{cost}"), fontsize=9)
        for axes in (strip, *column[: len(rows)]):
            axes.set_xticks(np.linspace(*extent[:2], 3))
            axes.xaxis.set_major_formatter("{x:.3g}")
            axes.tick_params(labelbottom=axes is column[len(rows) - 1])
        column[len(rows) - 1].set_xlabel("$x$", labelpad=0)
        if isinstance(task.sensing, Probes):
            at = task.sensing.positions[:, 0] * task.domain.length
            column[0].plot(at, 0 * at, **CURVES["probes"])
        if flat and task.state_limit and np.abs(track.states).max() > task.state_limit:
            places = (
                task.axes()[0] * task.domain.length,
                np.linspace(*extent[2:], len(track.states)),
            )
            column[0].contour(
                *places, np.abs(track.states), [task.state_limit], colors="k", linewidths=0.8
            )
    figure.suptitle(literal(title), fontsize=10, wrap=True)
    if has_conditions(task):
        names = SIDE_NAMES[: 2 * task.domain.rank]
        lines = [f"{name}: {format_condition(task, side)}" for side, name in enumerate(names)]
        figure.supxlabel("\n".join(lines), fontsize=8)
    return figure
