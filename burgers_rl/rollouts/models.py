"""A stable-baselines3 model as a controller, behind the wrappers that it was trained behind.

A wrapper may do anything to observations, actions and time. So the model plays the cases in a
copy of its own env, and the actions that reach the plant there are then replayed and scored.
"""

import copy
import re
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import Wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.base.plugins import blaming
from burgers_rl.rollouts.controller import WATCHERS, Controller, OnArrays, Privileged
from burgers_rl.rollouts.spaces import make_spaces, read_task
from burgers_rl.task import Cases, Task

LEARNING_FLAGS = ("training", "update_running_mean", "update_rms")  # of running statistics
_AS_FUNCTION = "to score it as it is, pass lambda obs: model.predict(obs, deterministic=True)[0]"


def _is_library(thing: Any) -> bool:
    package = type(thing).__module__.partition(".")[0]
    return package in ("gymnasium", "stable_baselines3", "minari", "burgers_rl")


def _peel(env: Any) -> tuple[list[Any], Any]:
    """The wrappers that matter, innermost first, and what they wrap. Watchers may write files."""
    wrappers: list[Any] = []
    while isinstance(env, VecEnvWrapper | Wrapper):
        if not (_is_library(env) and type(env).__name__ in WATCHERS):
            wrappers.insert(0, env)
        env = env.venv if isinstance(env, VecEnvWrapper) else env.env
    return wrappers, env


def _members(vec: VecEnv) -> list[Any]:
    """The single envs of stable-baselines3's own VecEnvs; otherwise `vec` itself."""
    if type(vec) is DummyVecEnv:
        return vec.envs
    if type(vec) is not SubprocVecEnv:
        return [vec]
    # Wrappers hold lambdas, and sending one from a worker kills it. Their names are safe to ask.
    for text in vec.env_method("__str__"):
        *names, _ = re.findall(r"<(\w+)", re.sub(r"<[\w/.:-]+-v\d+>", "", text))
        if hidden := [name for name in names if name not in WATCHERS]:
            raise UserError(
                f"the model's {hidden[0]} lives in other processes, so it cannot be scored "
                "through it; give it the same env in a DummyVecEnv, with model.set_env"
            )
    return vec.get_attr("unwrapped")


def _rewrap(wrappers: list[Any], env: Any) -> Any:
    """Copies of `wrappers` around `env`, with their statistics frozen."""
    for wrapper in wrappers:
        link = "venv" if isinstance(wrapper, VecEnvWrapper) else "env"
        # Field by field, because VecNormalize leaves some out when it is copied whole.
        twin, fields = object.__new__(type(wrapper)), vars(wrapper)
        members = fields.get("class_attributes")
        kept = {id(wrapper): twin, id(fields[link]): env, id(members): members}
        kept[id(wrapper.unwrapped)] = env.unwrapped
        vars(twin).update(copy.deepcopy(fields, kept))
        env = _freeze(twin)
    return env


def _freeze(env: Any) -> Any:
    for flag in LEARNING_FLAGS:
        if flag in vars(env) or hasattr(type(env), flag):
            setattr(env, flag, False)
    return env


class _Rehearsed(Privileged):
    privileged = False  # the cases only set up its env; the model sees observations alone

    def __init__(self, task: Task, model: Any, outer: list[Any], members: list[Any]) -> None:
        super().__init__(task)
        self.model, self._outer, self._members = model, outer, members
        self.uses = str(getattr(model, "uses", self.uses))

    def reveal(self, cases: Cases, device: torch.device) -> None:
        size, count = self.model.get_env().num_envs, len(cases)
        with blaming("playing the model in a copy of its env"):
            notes = [
                note
                for start in range(0, count, size)
                for note in self._play(cases[np.arange(start, start + size) % count])
            ]
        seen = torch.cat([torch.stack(note.observations, 1) for note in notes])[:count]
        actions = torch.cat([torch.stack(note.actions, 1) for note in notes])[:count]
        self._script = zip(seen.unbind(1), actions.unbind(1), strict=True)

    def _play(self, cases: Cases) -> list[Any]:
        """One episode per env, in fresh copies, so that no case depends on another."""
        envs, notes, share = [], [], len(cases) // len(self._members)
        for k, member in enumerate(self._members):
            wrappers, base = _peel(member)
            twin, note = base.stand_in(cases[k * share : (k + 1) * share])
            envs.append(_rewrap(wrappers, _freeze(twin)))
            notes.append(note)
        makers: list[Any] = [lambda env=env: env for env in envs]
        vec = _rewrap(self._outer, envs[0] if isinstance(envs[0], VecEnv) else DummyVecEnv(makers))
        vec.seed(0)
        player = OnArrays(self.task, self.model)
        obs, steps = vec.reset(), cases.task.step_count
        for _ in range(100 * steps):  # a wrapper may take several calls a step
            obs, _, dones, _ = vec.step(player.decide(obs))
            if all(note.complete for note in notes):
                return notes
            if any(done and not notes[k // share].complete for k, done in enumerate(dones)):
                break
        raise UserError(f"the model's env does not play the task's {steps} steps")

    def act(self, obs: Tensor) -> Tensor:
        seen, actions = next(self._script)
        if (obs.cpu() - seen).abs().max() > 1e-2 * seen.abs().max():
            raise UserError(f"the model's env does not follow this task's flow; {_AS_FUNCTION}")
        return actions.to(obs)


def _require_bare(model: Any, task: Task) -> None:
    """A reloaded model has no env, but its spaces and its last input can betray a wrapper."""
    last, clock = getattr(model, "_last_obs", None), np.zeros(1)
    if isinstance(last, np.ndarray):  # its last value is the share of the steps done
        clock = last.reshape(len(last), -1)[:, -1] * task.step_count
    on_time = np.allclose(clock, clock.round().clip(0, task.step_count), atol=1e-2)
    if (model.observation_space, model.action_space) != make_spaces(task) or not on_time:
        raise UserError(
            "the model was trained behind wrappers or on another task, and has no env to say how; "
            "load it with env=..., wrapped as in training (see docs/environments.md)"
        )


def _env_of(model: Any) -> VecEnv | None:
    return model.get_env() if hasattr(model, "get_env") else None


def trained_task(model: Any) -> Task | None:
    """The task of the model's env, or without an env the one that its spaces record."""
    if (env := _env_of(model)) is None:
        return read_task(model.observation_space, model.action_space)
    tasks = [getattr(_peel(member)[1], "task", None) for member in _members(_peel(env)[1])]
    return tasks[0] if isinstance(tasks[0], Task) and len(set(tasks)) == 1 else None


def from_model(model: Any, task: Task) -> Controller:
    training_task = trained_task(model)
    task = training_task or task
    if (env := _env_of(model)) is None:
        _require_bare(model, task)
        controller = OnArrays(task, model)
        controller.task_is_assumed = training_task is None
        return controller
    outer, vec = _peel(env)
    members = _members(vec)
    inner, bases = zip(*map(_peel, members), strict=True)
    if foreign := [base for base in bases if not hasattr(base, "stand_in")]:
        raise UserError(
            f"the model's env is a {type(foreign[0]).__name__}, and what that does to observations "
            f"and actions is unknown; {_AS_FUNCTION}"
        )
    subclasses = [base for base in bases if not _is_library(base)]  # they may act as wrappers
    if not (layers := [*subclasses, *chain(*inner), *outer]):
        return OnArrays(task, model)
    wrapped = _Rehearsed(task, model, outer, members)
    wrapped.wrappers = tuple(dict.fromkeys(type(layer).__name__ for layer in layers))
    return wrapped
