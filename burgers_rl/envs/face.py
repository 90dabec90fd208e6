"""What all the envs have in common, whichever library's interface they show."""

import copy
from functools import partial
from typing import Any, Self

from burgers_rl.base.errors import UserError, unknown
from burgers_rl.envs.core import Batch, Rehearsal
from burgers_rl.task import Cases, Task

RENDER_MODES = ("live", "human", "gif", "png", "rgb_array")


class Face:
    """The task's keys read as attributes, and setting one is refused."""

    _batch: Batch
    _viewers: list[Any]

    @property
    def task(self) -> Task:
        return self._batch.task

    @task.setter
    def task(self, value: Any) -> None:
        _refuse("task", self, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy draws its own pictures."""
        return vars(self) | {"_viewers": []}

    def _assign(self, name: str, value: Any) -> None:
        """For `set_attr`, where a misspelt name would otherwise become a new attribute."""
        if not hasattr(self, name):
            raise unknown("env attribute", name, [x for x in dir(self) if x[0] != "_"])
        if name in ("num_envs", "cases") or name.endswith("_space"):
            raise UserError(f"{name} is fixed once an env is built")
        setattr(self, name, value)

    def stand_in(self, cases: Cases) -> tuple[Self, Rehearsal]:
        """A copy that plays `cases`, one per env, and the notes that it takes meanwhile."""
        rehearsal = Rehearsal(cases)
        return copy.deepcopy(self, {id(self._batch): rehearsal}), rehearsal


def _read(key: str, env: Face) -> Any:
    return getattr(env.task, key)


def _refuse(key: str, env: Face, value: Any) -> None:
    raise UserError(f"{key} is fixed once an env is built; build a new env with {key}=...")


for _key in ("domain", *Task.config_keys()):
    setattr(Face, _key, property(partial(_read, _key), partial(_refuse, _key)))
