"""What a controller is, and the adapters for functions, models and torch modules."""

import inspect
import sys
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.base.plugins import blaming
from burgers_rl.task import Cases, Task

# Wrappers that change neither observations nor actions.
WATCHERS = {
    "DataCollector", "HumanRendering", "Monitor", "OrderEnforcing", "PassiveEnvChecker",
    "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "VecCheckNan", "VecMonitor",
    "VecVideoRecorder",
}  # fmt: skip


class Controller:
    """Maps a batch of observations to flat actions, both torch tensors."""

    uses = "not stated"  # what the method may use, for tables
    privileged = False
    transferred = False  # trained on another task than `task`
    wrappers: tuple[str, ...] = ()  # the env wrappers that it runs behind, innermost first
    task_is_assumed = False  # a saved model that does not record the task it was trained on

    def __init__(self, task: Task) -> None:
        self.task = task

    def reset(self) -> None:
        """Called before each batch of episodes."""

    def act(self, obs: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def has_memory(self) -> bool:
        return type(self).reset is not Controller.reset

    @torch.inference_mode(False)  # planners take gradients, and caches outlive the call
    def predict(
        self,
        observation: Any,
        state: None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, None]:
        """stable-baselines3's signature, for one observation or a batch. Always deterministic.

        Any memory stays in the controller. `reset()` clears it, and so does `episode_start`.
        """
        obs = torch.tensor(np.ascontiguousarray(observation, np.float32))
        shape = self.task.observation_shape
        if shape not in (obs.shape, obs.shape[1:]):
            raise UserError(f"observations must be {shape} or a batch, not {tuple(obs.shape)}")
        if not obs.isfinite().all():
            raise UserError("the observations hold a NaN or an infinity")
        if state is not None:
            raise UserError("state must be None: a controller keeps its own memory")
        batch = obs.view(-1, *shape)
        if episode_start is not None and self.has_memory:
            # The clock decides, as evaluate_policy leaves the flag up for envs that it ignores.
            at_start = (self.task.sensing.steps_left(batch) == self.task.step_count).numpy()
            if np.all(episode_start):
                self.reset()
            elif np.any(np.logical_and(episode_start, at_start)):
                raise UserError("a controller with memory needs episodes that start together")
        with torch.no_grad():
            actions = self.task.bounded(self.act(batch)).cpu()
        return (actions[0] if obs.shape == shape else actions).numpy(), None


class Privileged(Controller):
    """A controller that is shown the cases themselves. Tables mark it."""

    privileged = True

    def reveal(self, cases: Cases, device: torch.device) -> None:
        raise NotImplementedError

    def predict(self, *args: Any, **options: Any) -> tuple[np.ndarray, None]:
        raise UserError(
            "this controller needs the cases themselves, which predict() is not given; use "
            "evaluate() or rollout(), or 'mpc', which plans from observations"
        )


class OnArrays(Controller):
    """A function, or an object with `predict`, whose `state` is carried from step to step."""

    def __init__(self, task: Task, inner: Any) -> None:
        super().__init__(task)
        self.inner, self._state = inner, None
        self.uses = str(getattr(inner, "uses", self.uses))
        self._fresh, self._takes = True, set()
        if hasattr(inner, "predict"):
            arguments = inspect.signature(inner.predict).parameters
            takes_all = any(x.kind is x.VAR_KEYWORD for x in arguments.values())
            self._takes = {"state", "episode_start", "deterministic"} if takes_all else {*arguments}

    @property
    def has_memory(self) -> bool:
        return hasattr(self.inner, "reset") or self._state is not None

    def reset(self) -> None:
        self._state, self._fresh = None, True
        if hasattr(self.inner, "reset"):
            with blaming("the controller's reset"):
                self.inner.reset()

    def decide(self, obs: Any) -> Any:
        if not hasattr(self.inner, "predict"):
            return self.inner(obs)
        count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        starts, self._fresh = np.full(count, self._fresh), False
        offered = {"state": self._state, "episode_start": starts, "deterministic": True}
        answer = self.inner.predict(obs, **{k: v for k, v in offered.items() if k in self._takes})
        actions, self._state = answer if isinstance(answer, tuple) else (answer, None)
        return actions

    def act(self, obs: Tensor) -> Tensor:
        array = obs.detach().cpu().numpy().copy()
        with blaming("the controller"):
            actions = self.decide(array)
            if isinstance(actions, Tensor):
                return actions.detach().to(obs, copy=True)
            return torch.tensor(np.ascontiguousarray(actions, array.dtype), device=obs.device)


class _TorchModule(OnArrays):
    """An `nn.Module`, called in evaluation mode on tensors of its own dtype and device."""

    def decide(self, obs: Any) -> Any:
        module, inputs = self.inner, torch.from_numpy(obs)
        weights = (x for x in chain(module.parameters(), module.buffers()) if x.is_floating_point())
        # Not eval() and train(): they lose per-layer modes, and exported programs reject them.
        training_layers = [layer for layer in module.modules() if getattr(layer, "training", False)]
        try:
            for layer in training_layers:
                layer.training = False
            return module(inputs.to(next(weights, inputs)))
        finally:
            for layer in training_layers:
                layer.training = True


def _is_model(thing: Any) -> bool:
    """Whoever holds a stable-baselines3 model has imported it; others need not wait for that."""
    if "stable_baselines3" not in sys.modules:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(thing, BaseAlgorithm | BasePolicy)


def own_task(thing: Any) -> Task | None:
    """The task that a controller was built for, or that a model was trained on."""
    if _is_model(thing):
        from burgers_rl.rollouts.models import trained_task

        return trained_task(thing)
    return thing.task if isinstance(thing, Controller) else None


def as_controller(thing: Any, task: Task) -> Controller:
    """Accept a Controller, a function on numpy arrays, an `nn.Module` on tensors, a
    stable-baselines3 model, or a class of any of these that is built from the task."""
    if isinstance(thing, type):
        with blaming(f"{thing.__name__}(task)"):
            thing = thing(task)
    if isinstance(thing, Controller):
        return thing
    if _is_model(thing):
        from burgers_rl.rollouts.models import from_model

        return from_model(thing, task)
    if isinstance(thing, torch.nn.Module) and not hasattr(thing, "predict"):
        return _TorchModule(task, thing)
    if not callable(thing) and not hasattr(thing, "predict"):
        raise UserError(f"a controller must be callable, not {type(thing).__name__}")
    return OnArrays(task, thing)
