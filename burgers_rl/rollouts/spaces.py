"""A task's Gymnasium spaces. They record the task, since a saved model keeps only its spaces."""

import json
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from burgers_rl.task import Task

TASK_ATTRIBUTE = "burgers_rl_task"  # stored in stable-baselines3's model files


class _UnboundedBox(Box):
    """Also equals the Box of ±float32 max that older models store, so that they load with an env.

    It pickles as a plain `Box`, so that a saved model does not import this package.
    """

    def __eq__(self, other: object) -> bool:
        limit = float(np.finfo(np.float32).max)
        return super().__eq__(other) or Box(-limit, limit, self.shape, np.float32).__eq__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Box, (-np.inf, np.inf, self.shape), vars(self)


def make_spaces(task: Task) -> tuple[Box, Box]:
    """The observation space and the action space of one env."""
    observation_space = _UnboundedBox(-np.inf, np.inf, task.observation_shape, np.float32)
    action_space = Box(-task.max_force, task.max_force, (task.action_size,), np.float32)
    for space in (observation_space, action_space):
        setattr(space, TASK_ATTRIBUTE, json.dumps(task.to_dict()))
    return observation_space, action_space


def read_task(*spaces: Any) -> Task | None:
    """The task that one of `spaces` records. A wrapper that replaces a space drops its record."""
    records = [getattr(space, TASK_ATTRIBUTE) for space in spaces if hasattr(space, TASK_ATTRIBUTE)]
    return Task.stored(json.loads(records[0])) if records else None
