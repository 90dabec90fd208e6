"""Boundary conditions and boundary actions, as labels and line styles."""

from typing import Any

import numpy as np

from burgers_rl.physics.boundaries import SIDE_KEYS
from burgers_rl.task import Task

SIDE_NAMES = [key.removesuffix("_boundary") for key in SIDE_KEYS]
SIDE_COLOURS = ("#0072B2", "#56B4E9", "#D55E00", "#E69F00")


def has_conditions(task: Task) -> bool:
    """False for periodic grids and for uncontrolled zero Dirichlet sides, which get no labels."""
    return not task.boundaries.is_default or bool(task.actuation.controlled_sides)


def format_condition(task: Task, side: int, values: np.ndarray | None = None) -> str:
    """A side's equation, with one step's `values`, (sides, components), or else in general."""
    condition, derivative = task.boundaries.sides[side], r"\partial_n u"
    robin = f"{derivative} + {condition.coefficient or 0:g}u"
    quantity = {"dirichlet": "u", "neumann": derivative, "robin": robin}[condition.type]
    shown = task.boundaries.nominal.array if values is None else values
    numbers = ", ".join(f"{value:.2g}" for value in shown[side]).replace("-", "\N{MINUS SIGN}")
    text = f"${quantity}$ = " + (numbers if task.domain.rank == 1 else f"({numbers})")
    if values is None:
        text += " + action" * (side in task.actuation.controlled_sides)
        text += " + noise" * bool(condition.noise)
    return text


def get_action_styles(task: Task) -> list[dict[str, Any]]:
    """A label and a line style for each boundary action."""
    components = [("", "-")] if task.domain.rank == 1 else [(" $u_x$", "-"), (" $u_y$", ":")]
    return [
        {"label": SIDE_NAMES[side] + suffix, "color": SIDE_COLOURS[side], "linestyle": dashes}
        for side in task.actuation.controlled_sides
        for suffix, dashes in components
    ]


def paint_edges(task: Task, actions: np.ndarray) -> np.ndarray:
    """2D boundary actions, (..., size), as fields that hold them in the cells along their sides."""
    fields = np.zeros((*actions.shape[:-1], *task.field_shape))
    for k, side in enumerate(task.actuation.controlled_sides):
        np.moveaxis(fields, side // 2 - 3, 0)[-(side % 2)] = actions[..., None, 2 * k : 2 * k + 2]
    return fields
