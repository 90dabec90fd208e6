"""The task as a stable-baselines3 `VecEnv`."""

import copy
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import parse_range
from burgers_rl.base.streams import Stream, generator
from burgers_rl.envs.core import Batch, Chosen, Rounds, Source
from burgers_rl.envs.face import RENDER_MODES, Face
from burgers_rl.physics import Domain
from burgers_rl.rollouts.spaces import make_spaces
from burgers_rl.task import Cases, Task, as_task, sets


class _TerminalInfo(dict[str, Any]):
    """A last step's info that keeps the raw return under `episode`.

    `VecMonitor` copies the info and replaces `episode` with its sum of the normalised rewards.
    The correction is in place, because it then writes that same dict to its log.
    """

    def copy(self) -> Self:
        return type(self)(self)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "episode" and key in self and isinstance(value, dict):
            value["r"] = self[key]["r"]
        super().__setitem__(key, value)


class BurgersEnv(Face, VecEnv):
    """`num_envs` random cases in lockstep, which all end and restart together.

    A setting left at None, or out of `settings`, is that of `task`: a `Task`, the name of one, or
    None for the default one.
    Rewards are normalised by `reward_rms`, which is updated while `update_rms` is true.
    Each step's info has `rew_unnormalized` and `forces`, and an episode's last one has its raw
    return under `episode`, as `Monitor` gives it.
    """

    metadata: dict[str, Any]

    def __init__(
        self,
        num_envs: int,
        step_count: int | None = None,
        domain: Domain | None = None,
        dt: float | None = None,
        viscosity: float | None = None,
        diffusion_substeps: int | None = None,
        final_reward_factor: float | None = None,
        reward_rms: RunningMeanStd | None = None,
        exp_name: str = "v0",
        *,
        seed: int | None = None,
        task: Task | str | None = None,
        normalize_reward: bool = True,
        update_rms: bool = True,
        render_mode: str | None = "rgb_array",
        source: Source | None = None,
        **settings: Any,
    ) -> None:
        settings |= {
            "step_count": step_count,
            "domain": domain,
            "dt": dt,
            "viscosity": viscosity,
            "diffusion_substeps": diffusion_substeps,
            "final_reward_factor": final_reward_factor,
        }
        keys = {key: value for key, value in settings.items() if value is not None}
        self.reward_rms = RunningMeanStd() if reward_rms is None else reward_rms
        self.normalize_reward, self.update_rms = normalize_reward, update_rms
        self.exp_name, self.render_mode = exp_name, render_mode
        if render_mode not in (None, *RENDER_MODES):
            raise unknown("render mode", str(render_mode), RENDER_MODES)
        self._batch = self._new_batch(task, keys, num_envs, source)
        self._finished: Batch | None = None  # the episode that the last step ended
        self._chosen: Chosen = []  # for the next reset
        self._viewers, self._built = [], time.time()
        super().__init__(num_envs, *make_spaces(self.task))
        self.metadata = {"render_modes": list(RENDER_MODES), "render_fps": 10}
        self.seed(seed)

    def _new_batch(
        self, task: Task | str | None, keys: dict[str, Any], count: int, source: Source | None
    ) -> Batch:
        return Batch(as_task(task).changed(keys), count, source)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Restart the stream of cases at the next reset. All envs share the one seed.

        None draws it from numpy's global generator, which `set_random_seed` seeds.
        """
        if seed is None:
            seed = int(np.random.randint(2**32, dtype=np.uint32))
        self._rng = generator(Stream.ENV, seed)
        self._batch.forget()
        return [seed] * self.num_envs

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        """The options of the next `reset()`: `initial`, `goal`, `viscosity` and `case_id`."""
        self._chosen = self._batch.read_options(options or {})

    def reset(self) -> np.ndarray:
        chosen, self._chosen = self._chosen, []
        return self._restart(chosen)

    def _restart(self, chosen: Chosen | None = None) -> np.ndarray:
        self._finished, self._returns = None, np.zeros(self.num_envs)
        return self._batch.reset(self._rng, chosen)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, forces, done = self._batch.step(self._actions)
        infos: list[dict[str, Any]] = [
            {"rew_unnormalized": reward, "forces": force}
            for reward, force in zip(rewards.tolist(), forces.tolist(), strict=True)
        ]
        self._finished = None
        self._returns += rewards
        if done:
            facts = {"l": self.task.step_count, "t": round(time.time() - self._built, 6)}
            for info, last, total in zip(infos, obs, self._returns.tolist(), strict=True):
                info["terminal_observation"], info["episode"] = last, {"r": total, **facts}
                info["TimeLimit.truncated"] = False
            if self.normalize_reward:
                infos = [_TerminalInfo(info) for info in infos]
            finished = copy.copy(self._batch)
            obs, self._finished = self._restart(), finished
        if self.normalize_reward:
            rms = self.reward_rms
            if self.update_rms:
                exact = rewards.astype(np.float64)  # `update` would take three times as long
                mean: Any = exact.sum() / len(exact)
                exact -= mean
                rms.update_from_moments(mean, exact @ exact / len(exact), len(exact))
            rewards = (rewards - float(rms.mean)) / math.sqrt(rms.var + 1e-8)
        return obs, rewards, np.full(self.num_envs, done), infos

    def render(self, mode: str | None = None) -> Any:
        """Show the first env; after an episode's last step, where that episode really ended.

        `rgb_array` returns the frame and `live` shows it. `png` writes it, and `gif` writes the
        episode once it ends; both go to renders/`exp_name`/ and return the path.
        """
        if not self._viewers:
            from burgers_rl.envs.viewer import Viewer

            self._viewers = [Viewer()]
        self._viewers[0].folder = Path("renders", self.exp_name)
        mode = mode or self.render_mode or "live"
        return self._viewers[0].render(self._finished or self._batch, mode)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [self.render("rgb_array"), *[None] * (self.num_envs - 1)]

    def close(self) -> None:
        for viewer in self._viewers:
            viewer.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices, attr_name)
        self._assign(attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Calls the method once, since all the envs are this one object."""
        if method_name == "get_wrapper_attr":
            return self.get_attr(args[0], indices)
        if method_name == "has_wrapper_attr":
            return [self.has_attr(args[0]) for _ in self._get_indices(indices)]
        if method_name == "set_wrapper_attr":
            self.set_attr(args[0], args[1], indices)
            return [True] * self.num_envs
        if method_name in ("reset", "step"):
            raise UserError(f"these envs run in lockstep, so call env.{method_name}() itself")
        if method_name in ("seed", "set_options", "close"):
            self._require_all(indices, method_name)
        result = getattr(self, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices, name: str) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise UserError(f"these envs run in lockstep, so {name} applies to all or to none")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """It does `Monitor`'s job, which makes `evaluate_policy` read the raw returns."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


class BurgersFixedSetEnv(BurgersEnv):
    """Goes through a range of stored cases in order, batch by batch, and wraps around.

    `reset()` goes back to the first case, so every evaluation meets the same ones. `data_path`
    None means the built-in set. `num_envs` defaults to the whole range, and the task to the file's
    own. Rewards are raw, unless it is handed a `reward_rms`, which it reads and does not update.
    """

    _batch: Rounds

    def __init__(
        self,
        data_path: PathLike | None,
        data_range: range,
        num_envs: int | None = None,
        **options: Any,
    ) -> None:
        self._data = data_path or sets.FIXED_NAME, parse_range(data_range, "data_range")
        handed = options.get("reward_rms") is not None
        options.setdefault("normalize_reward", handed or options.get("update_rms", False))
        options.setdefault("update_rms", not handed)
        super().__init__(len(self._data[1]) if num_envs is None else num_envs, **options)

    def _new_batch(
        self, task: Task | str | None, keys: dict[str, Any], count: int, source: Source | None
    ) -> Batch:
        if source:
            raise UserError("a fixed-set env takes its cases from data_path, not from source")
        path, which = self._data
        task = sets.task_for(path, keys if task is None else {"task": task} | keys)
        return Rounds(sets.load(path, task)[which], count)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reward_rms" and hasattr(self, name):  # handed over later, to the same effect
            self.normalize_reward, self.update_rms = True, False
        super().__setattr__(name, value)

    @property
    def cases(self) -> Cases:
        return self._batch.cases

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """The seed of the noise, if the task has any. None gives the noise of `evaluate`."""
        self._batch.seed = seed or 0
        return super().seed(seed or 0)

    def reset(self) -> np.ndarray:
        self._batch.forget()
        return super().reset()
