"""The control problem and its cases."""

from burgers_rl.task.cases import Cases
from burgers_rl.task.task import Task, as_task

__all__ = ["Cases", "Task", "as_task"]
