"""Checks that a task has the sensing and actuation that a network or a learner needs."""

from burgers_rl.base.errors import UserError
from burgers_rl.task import Task


def require_field(task: Task, name: str) -> None:
    if not task.sensing.whole_field:
        raise UserError(f"{name} needs to observe the whole field, which sensors do not give")


def require_forces(task: Task, name: str) -> None:
    """For a method that assumes that an action adds dt * force to the field."""
    if not task.actuation.pushes:
        raise UserError(f"{name} needs forces, and control = '{task.control}' has none")
