"""A task: plant, actuation, sensing, cost and sampling, put together from flat config keys."""

import json
import math
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.settings import differences, pick, plain
from burgers_rl.physics import Domain
from burgers_rl.physics.boundaries import SIDE_KEYS, Boundaries
from burgers_rl.physics.scheme import Scheme
from burgers_rl.task import named
from burgers_rl.task.actuation import Actuation
from burgers_rl.task.actuators import Actuators
from burgers_rl.task.bound import default_bound, warn_of_clipping
from burgers_rl.task.boundary_control import BoundaryControl
from burgers_rl.task.cost import Cost
from burgers_rl.task.plant import Plant
from burgers_rl.task.probes import Probes
from burgers_rl.task.sampling import Sampling
from burgers_rl.task.sensing import Sensing

MAX_VALUES = 2**28  # numbers in one array of cases or trajectories: 1 GiB as float32
MAX_ENVS = 65_536
DERIVED = ("diffusion_substeps", "max_force")  # if left out, they follow from the other keys
# What these keys meant when left out, in files and runs of format 1.
FORMAT_1_DEFAULTS = {"scheme": "reference", "diffusion_substeps": 1, "max_force": 64.0}
_KEYS = {kind: kind.config_keys() for kind in (Domain, Plant, Actuation, Sensing, Cost, Sampling)}


def _actuation(keys: Mapping[str, Any]) -> type[Actuation]:
    if keys.get("control") == "boundary":
        return BoundaryControl
    return Actuators if keys.get("actuators") else Actuation


def _sensing(keys: Mapping[str, Any]) -> type[Sensing]:
    none = isinstance(sensors := keys.get("sensors", 0), int) and not sensors
    return Sensing if none else Probes


class Task:
    """Steer a field to a goal in `step_count` steps. docs/task.md describes the keys.

    Each key is also an attribute. Two tasks are equal if their keys are, apart from `backend` and
    `clip_force`. A default `max_force` does not clip: it only makes the action space finite.
    """

    given: dict[str, Any]  # the keys that were not left out
    domain: Domain
    plant: Plant
    actuation: Actuation
    sensing: Sensing
    cost: Cost
    sampling: Sampling
    dt: float
    step_count: int
    diffusion_substeps: int
    refine: int
    max_force: float
    clip_force: bool
    usual_viscosity: float
    spacing: tuple[float, ...]
    solver: Scheme
    boundaries: Boundaries
    field_shape: tuple[int, ...]
    observation_shape: tuple[int, ...]
    action_size: int
    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...

    def __init__(self, domain: Domain | None = None, **keys: Any) -> None:
        self._build(keys | {"domain": domain})
        if unused := self._unused():
            if own := [key for key in unused if key in flatten(keys)]:
                others = ", ".join(key for key in self.given if key not in own) or "the defaults"
                raise UserError(
                    f"{own[0]} has no effect with this task's other keys ({others}); leave it out"
                )
            self._build(keys | {"domain": domain} | dict.fromkeys(unused))  # they came with a name

    def _build(self, values: Mapping[str, Any]) -> None:
        keys, known = flatten(values), self.config_keys()
        name = keys.pop("task", None)
        if name:
            keys = pick(named.keys(name), known) | keys
        if strange := [key for key in keys if key not in known]:
            raise unknown("task key", strange[0], known)
        keys = {key: value for key, value in keys.items() if value is not None}
        implied: dict[str, Any] = (
            {"scheme": "reference"} if keys.get("backend") == "phiflow" else {}
        )
        domain = Domain(**pick(keys, _KEYS[Domain]))
        plant = Plant(domain, **implied | pick(keys, _KEYS[Plant]))
        sampling = Sampling(plant, **pick(keys, _KEYS[Sampling]))
        default_max_force = default_bound(plant, sampling, keys.get("control"))
        if "max_force" in keys and keys.pop("clip_force", True) is not True:
            raise UserError("a given max_force always clips; leave out max_force or clip_force")
        bound: dict[str, Any] = {"max_force": default_max_force, "clip_force": "max_force" in keys}
        actuation = _actuation(keys)(plant, **bound | pick(keys, _KEYS[Actuation]))
        sensing = _sensing(keys)(plant, **pick(keys, _KEYS[Sensing]))
        cost = Cost(actuation, sensing, **pick(keys, _KEYS[Cost]))
        parts = domain, plant, actuation, sensing, cost, sampling
        own = vars(self)
        for (kind, names), part in zip(_KEYS.items(), parts, strict=True):
            own |= {key: getattr(part, key) for key in names} | {kind.__name__.lower(): part}
        own["_default_max_force"] = default_max_force
        own["max_force"] = actuation.max_force if actuation.clip_force else default_max_force
        own |= {
            key: getattr(plant, key)
            for key in ("usual_viscosity", "spacing", "solver", "boundaries")
        }
        own |= {"field_shape": domain.field_shape, "observation_shape": sensing.shape}
        own |= {"action_size": actuation.size, "given": pick(own, keys), "_name": name}
        self.check_size(1, "case", self.step_count + 1)
        if self.refine > 1:
            _ = self.fine

    def _unused(self) -> list[str]:
        """The keys that differ from their defaults, to no effect."""
        parts: tuple[Any, ...] = self.actuation, self.sensing, self.cost, self.sampling
        return [k for p in parts for k in p.unused if getattr(p, k) != getattr(type(p), k)]

    def __init_subclass__(cls) -> None:
        raise UserError(
            "Task cannot be subclassed, because a stored run could not honour that; give your own "
            "running_cost, scheme or sampler as a key"
        )

    def __setattr__(self, key: str, value: object) -> None:
        raise FrozenInstanceError(f"a task cannot change; use task.changed({{'{key}': ...}})")

    def __eq__(self, other: object) -> bool:
        parts = self.cost, self.sampling, self.max_force  # these hold all the others
        return isinstance(other, Task) and parts == (other.cost, other.sampling, other.max_force)

    def __hash__(self) -> int:
        return hash((self.cost, self.sampling))

    def __repr__(self) -> str:
        return f"<Task {self.describe()}>"

    @classmethod
    def config_keys(cls) -> list[str]:
        return [key for names in _KEYS.values() for key in names]

    @classmethod
    def named(cls, name: str) -> "Task":
        """One of the tasks that `burgers-rl tasks` lists."""
        return _named(name) if name in named.NAMES else cls(task=name or repr(name))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Task":
        """The inverse of `to_dict`. Missing keys are those of the task that `task` names."""
        return cls(**values)

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> "Task":
        """The task in a file's config. The code that it names runs only if it is trusted."""
        keys = plugins.stored(pick(values, [k for k in cls.config_keys() if k != "backend"]))
        if any(plugins.is_plugin(value) for value in keys.values()):  # trust is not in the text
            return cls._restored(keys)
        return _restored_once(json.dumps(keys))

    @classmethod
    def _restored(cls, keys: dict[str, Any]) -> "Task":
        task = cls._unchecked(keys)
        unused = task._unused()
        keys = {key: value for key, value in keys.items() if key not in unused}
        # Older files list a default max_force too, and have no clip_force to mark a given one.
        is_bound_given = keys.get("clip_force") or "max_force" in named.keys(task.name)
        for key in DERIVED:  # if it is what would be chosen, `changed` should choose it again
            if key == "max_force" and is_bound_given:
                continue
            if getattr(cls(**keys | {key: None}), key) == getattr(task, key):
                keys[key] = None
        return cls(**keys)

    @classmethod
    def _unchecked(cls, keys: Mapping[str, Any]) -> "Task":
        task = cls.__new__(cls)
        task._build(keys)
        return task

    def to_dict(self) -> dict[str, Any]:
        """The keys that rebuild the task. `max_force` is listed only if it clips."""
        values = self._get_compared_values()
        if not self.clip_force:
            del values["max_force"]
        elif self.max_force == self._default_max_force:
            values["clip_force"] = True  # or `stored` would take it for an older file's default
        return values

    def _get_compared_values(self) -> dict[str, Any]:
        keys = [key for key in self.config_keys() if key not in ("backend", "clip_force")]
        values = {key: getattr(self, key) for key in keys}
        return {key: plain(value) for key, value in values.items() if value is not None}

    def changed(self, values: Mapping[str, Any]) -> "Task":
        """This task with some config keys, or `domain`, replaced. None leaves a key out."""
        if not (values := flatten(values)):
            return self
        if "task" in values:
            return Task(**values)
        task = Task._unchecked(dict.fromkeys(self.config_keys()) | self.given | values)
        if unused := task._unused():
            idle = [key for key in unused if key not in values]  # the change made them so
            task = Task(**task.given | dict.fromkeys(idle))
        vars(task)["_name"] = self._name
        return task

    @property
    def name(self) -> str:
        """The named task whose learner settings suit it: the one that it came from or equals."""
        if self._name:
            return self._name
        equal = [name for name in named.NAMES if _named(name) == self]
        # A sampler other than the usual one marks a named task that has been changed and stored.
        akin = [name for name in named.NAMES if _named(name).sampler == self.sampler != "bumps"]
        akin.sort(key=lambda name: len(self._differences(_named(name))))
        return [*equal, *akin, "default"][0]

    def _differences(self, base: "Task") -> list[str]:
        mine, theirs = self._get_compared_values(), base._get_compared_values()
        chosen = [key for key in DERIVED if key not in self.given | base.given]
        keys = [k for k in mine | theirs if mine.get(k) != theirs.get(k) and k not in chosen]
        return [f"{key}={mine.get(key)}" for key in keys]

    @property
    def by_field(self) -> bool:
        """Whether a controller reads the whole field and steers it with forces."""
        return self.sensing.whole_field and self.actuation.pushes

    @property
    def max_force_is_default(self) -> bool:
        return not self.clip_force

    def describe(self) -> str:
        """The nearest named task, and how this one differs from it."""
        each = {name: self._differences(_named(name)) for name in named.NAMES}
        name = min(each, key=lambda name: len(each[name]))
        return name + " with " * bool(each[name]) + ", ".join(each[name])

    @cached_property
    def fine(self) -> "Task":
        """The equation as `refine` runs it: more cells, and steps cut alike."""
        keys = pick(
            self.given, ["length", "boundary", "viscosity", "scheme", "backend", *SIDE_KEYS]
        )
        keys |= {
            "cells": self.solver.refined(self.domain, self.refine),
            "dt": self.dt / self.refine,
        }
        if self.diffusion_substeps != replace(self.plant, diffusion_substeps=0).diffusion_substeps:
            # The user's own number is kept in proportion to viscosity * dt / dx^2.
            keys["diffusion_substeps"] = self.diffusion_substeps * self.refine
        try:
            return Task(**keys, step_count=self.step_count)
        except UserError as error:
            raise UserError(f"with refine = {self.refine}, {error}") from None

    def check_size(self, count: int, what: str, frames: int = 1) -> None:
        """Refuse `count` cases of `frames` fields each before they are allocated."""
        values = count * frames * math.prod(self.field_shape)
        if values > MAX_VALUES:
            raise UserError(
                f"{count:,} {what} with {frames:,} frame(s) of {self.domain.size:,} cells are "
                f"{values:,} values; the limit is {MAX_VALUES:,}"
            )

    def require_same(self, other: "Task", who: str, remedy: str) -> None:
        """Refuse `who`, which is made for `other`. Any controller may meet a finer plant."""
        if other != self and (changed := differences(*(_coarse(t) for t in (other, self)))):
            raise UserError(f"{who} is for another task (its own vs this): {changed}; {remedy}")

    def report_clipping(self, acted: Tensor) -> None:
        """Warn if the caller has clipped `Drive.acted` to the default action space."""
        if self.max_force_is_default:
            low, high = acted.detach().aminmax()
            if torch.maximum(high, -low) == self.max_force:
                warn_of_clipping(self.max_force)

    def require_gradients(self, who: str, forecast: bool = False) -> None:
        """Refuse at once a plant that `who` could not differentiate; see `Simulator.forecast`."""
        if self.backend == "phiflow" and not forecast:
            raise UserError(f"{who} needs the solver's gradients, and backend 'phiflow' has none")
        self.solver.require_gradients(self)

    # Short cuts to the parts, for controllers and networks.

    def axes(self) -> list[np.ndarray]:
        """Where the values sit along each axis, as fractions of the domain's length."""
        return self.plant.axes()

    def points(self) -> np.ndarray:
        """The same as one array, (*cells, rank)."""
        return self.plant.points()

    def observe(self, u: Tensor, goal: Tensor, step: int) -> Tensor:
        return self.sensing.observe(u, goal, step)

    def read(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split observations into the state (or the probes' readings), goal and steps left."""
        return self.sensing.read(obs)

    def force(self, actions: Tensor) -> Tensor:
        """The force field (batch, *field_shape) that a batch of actions produces."""
        if self.actuation.controlled_sides:
            raise UserError(
                "with control = 'boundary' or a controlled side, actions also set boundary values, "
                "which a force cannot hold; step the task with BurgersEnv or rollout"
            )
        return self.actuation.drive(actions.flatten(1)).force

    def actions(self, force: Tensor) -> Tensor:
        """The flat actions whose force is closest to `force`, the bound aside."""
        return self.actuation.actions(force)

    def bounded(self, actions: Tensor) -> Tensor:
        """Flat actions with the same effect that, where they are the force itself, equal it."""
        return self.actuation.drive(actions).actions

    def total(self, values: Tensor) -> Tensor:
        """Sum over the cells and components of fields with any leading axes."""
        return values.sum(-1 if self.domain.rank == 1 else (-3, -2, -1))


def _coarse(task: Task) -> dict[str, Any]:
    return task._get_compared_values() | {"refine": 1}


@lru_cache(maxsize=64)
def _restored_once(text: str) -> Task:
    """One command asks a run or a file for its task many times."""
    return Task._restored(json.loads(text))


@cache
def _named(name: str) -> Task:
    return Task(task=name)


def as_task(task: Task | str | None) -> Task:
    """A task, its name, or None for the default one."""
    if isinstance(task, Task):
        return task
    return Task.named("default" if task is None else task)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python callers may pass a `domain`, and a `Task` as `task`; configs hold their keys."""
    rest = dict(values)
    domain, task = rest.pop("domain", None), rest.pop("task", None)
    if domain is not None and not isinstance(domain, Domain):
        raise UserError(f"domain must be a Domain, not {domain!r}; a config sets 'cells'")
    base: dict[str, Any] = {}
    if isinstance(task, Task):
        name = task._name or ""  # the empty name stands for the defaults, and is no named task
        base = {"task": name} | dict.fromkeys(Task.config_keys()) | task.given
    elif task is not None:
        if isinstance(task, Mapping):
            raise UserError("unknown config table [task]; a task's keys go at the top of the file")
        if not isinstance(task, str):
            raise UserError(f"task must be a Task or the name of one, not a {type(task).__name__}")
        base = {"task": task}
    return base | (domain.to_dict() if domain else {}) | rest
