"""The task as a Gymnasium `Env` and as a natively batched `VectorEnv`. Rewards are raw."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.streams import Stream, generator
from burgers_rl.envs.core import Batch
from burgers_rl.envs.face import Face
from burgers_rl.rollouts.spaces import make_spaces
from burgers_rl.task import Cases, Task, as_task, named
from burgers_rl.task.task import FORMAT_1_DEFAULTS

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 10}


class _KeywordError(UserError, TypeError):
    """An unknown keyword. TorchRL retries without `frameskip` on Python's wording of this error."""


def _spawn_generator(np_random: np.random.Generator) -> np.random.Generator:
    """The generator of one reset, on a stream that cannot reach the test cases."""
    return generator(Stream.ENV, int(np_random.integers(2**62)))


class _GymFace(Face):
    """Keyword arguments beyond these are keys of the task.

    With `book_defaults` and no `task`, the keys that are left out mean what they did in the `-v0`
    ids: the book's scheme, one substep and a bound of 64. With `v1_defaults`, they mean what they
    did in the `-v1` ids, unless `task` is a `Task`.
    """

    np_random: np.random.Generator
    _spec: EnvSpec | None = None
    _generator_state: str | None = None  # of `np_random`, after the last reset

    def __init__(
        self,
        count: int,
        render_mode: str | None = None,
        task: Task | str | None = None,
        book_defaults: bool = False,
        v1_defaults: bool = False,
        **settings: Any,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise unknown("render mode", str(render_mode), ["rgb_array"])
        self.render_mode, self._viewers = render_mode, []
        task_keys = ["domain", *Task.config_keys()]
        if unexpected := [key for key in settings if key not in task_keys]:
            cause = unknown("task key", unexpected[0], task_keys)
            raise _KeywordError(f"unexpected keyword argument '{unexpected[0]}': {cause}")
        if book_defaults and task is None:
            settings = FORMAT_1_DEFAULTS | settings
        elif (book_defaults or v1_defaults) and not isinstance(task, Task):
            settings = named.get_v1_defaults(task, settings.get("backend")) | settings
        task = as_task(task).changed(settings)
        self._batch = Batch(task, count, pictured=count if render_mode else 1)

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        """Minari stores a spec as JSON, so objects among its kwargs become the task's keys."""
        if spec is not None:
            try:
                json.dumps(spec.kwargs)
            except TypeError:
                task_keys = ("task", "domain", *Task.config_keys())
                kwargs = {key: value for key, value in spec.kwargs.items() if key not in task_keys}
                kwargs |= self.task.to_dict() | {"backend": self.task.backend}
                spec = replace(spec, kwargs=kwargs)
        self._spec = spec

    def _clear_cases(self) -> None:
        self._batch.forget()

    def _take_cases(self, rng: np.random.Generator) -> Cases:
        return self._batch.take_cases(rng)

    def _restart(self, seed: int | None, options: dict[str, Any] | None = None) -> np.ndarray:
        # Minari's DataCollector passes its own option on.
        options = {key: x for key, x in (options or {}).items() if key != "minari_autoseed"}
        chosen = self._batch.read_options(options)
        # Prefetched cases are stale once `np_random` is seeded, assigned or given another state.
        if seed is not None or self._generator_state != str(self.np_random.bit_generator.state):
            self._clear_cases()
        rng = _spawn_generator(self.np_random)
        self._generator_state = str(self.np_random.bit_generator.state)
        return self._batch.start_episode(self._take_cases(rng), rng, chosen)

    def _frames(self) -> tuple[np.ndarray, ...]:
        from burgers_rl.envs.viewer import Viewer

        self._viewers = self._viewers or [Viewer(env=k) for k in range(self._batch.count)]
        return tuple(viewer.render(self._batch, "rgb_array") for viewer in self._viewers)


class BurgersGymEnv(_GymFace, Env[np.ndarray, np.ndarray]):
    """`reset` takes the options `initial`, `goal`, `viscosity` and `case_id`."""

    metadata = _METADATA

    def __init__(self, **options: Any) -> None:
        super().__init__(1, **options)
        self.observation_space, self.action_space = make_spaces(self.task)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # Minari's DataCollector needs the same info keys as `step` has.
        return self._restart(seed, options)[0], {"rew_unnormalized": 0.0, "forces": 0.0}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, rewards, forces, done = self._batch.step(np.asarray(action)[None])
        reward = float(rewards[0])
        # The deadline is part of the task, so it terminates and never truncates.
        return obs[0], reward, done, False, {"rew_unnormalized": reward, "forces": float(forces[0])}

    def render(self) -> Any:
        return self._frames()[0] if self.render_mode else None


class BurgersVectorEnv(_GymFace, VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` cases in lockstep, with any of Gymnasium's autoreset modes.

    `make_vec` hands on the arguments that `make` keeps for itself: `max_episode_steps` truncates
    as `TimeLimit` does, and there is no checker to disable.
    """

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        limit = None if max_episode_steps == -1 else max_episode_steps  # Gymnasium's "no limit"
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
            raise UserError(f"max_episode_steps must be a positive whole number, not {limit!r}")
        modes = [mode.value for mode in AutoresetMode]
        if autoreset_mode not in (*AutoresetMode, *modes):
            raise unknown("autoreset_mode", str(autoreset_mode), modes)
        super().__init__(num_envs, **options)
        self.metadata = self.metadata | {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self._streams: list[tuple[np.random.Generator, Batch]] = []  # per env, after a seed list
        self.num_envs, self.max_episode_steps = num_envs, limit
        self.single_observation_space, self.single_action_space = make_spaces(self.task)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """TorchRL reads this attribute, where Gymnasium's wrappers read `metadata`."""
        return AutoresetMode(self.metadata["autoreset_mode"])

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """An integer seeds the batch. With a list, env k repeats a single env with `seed[k]`."""
        options = dict(options or {})
        if not np.all(options.pop("reset_mask", True)):
            raise UserError("these envs run in lockstep, so they can only be reset together")
        if isinstance(seed, Sequence):
            self._seed_each_env(seed)
            seed = None
        super().reset(seed=seed)
        return self._restart(seed, options), self._make_reset_info()

    def _seed_each_env(self, seeds: Sequence[int | None]) -> None:
        if len(seeds) != self.num_envs:
            raise UserError(f"seed has {len(seeds)} entries for num_envs={self.num_envs}")
        if all(seed is None for seed in seeds):
            return
        if self.task.sensor_noise or self.task.plant.is_disturbed:
            raise UserError(
                "with sensor_noise, process_noise or boundary noise the batch has one noise seed; "
                "pass an integer seed, or use make_vec(..., vectorization_mode='sync') for a list"
            )
        self._streams = [
            self._streams[k]
            if seed is None and self._streams
            else (seeding.np_random(seed)[0], Batch(self.task, 1))
            for k, seed in enumerate(seeds)
        ]
        self.np_random = np.random.default_rng([seed for seed in seeds if seed is not None])
        self._generator_state = str(self.np_random.bit_generator.state)

    def _clear_cases(self) -> None:
        super()._clear_cases()
        self._streams = []

    def _take_cases(self, rng: np.random.Generator) -> Cases:
        parts = [batch.take_cases(_spawn_generator(parent)) for parent, batch in self._streams]
        return Cases.join(parts) if parts else super()._take_cases(rng)

    def _make_info(self, rewards: np.ndarray, forces: np.ndarray) -> dict[str, Any]:
        return self._add_masks({"rew_unnormalized": rewards.copy(), "forces": forces})

    def _make_reset_info(self) -> dict[str, Any]:
        return self._make_info(*np.zeros((2, self.num_envs), np.float32))

    def _add_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return (getattr(self, name),) * self.num_envs

    def set_attr(self, name: str, values: Any) -> None:
        """As `SyncVectorEnv`'s, but without a value per env."""
        if isinstance(values, list | tuple) and name not in Task.config_keys():
            raise UserError(f"these envs run in lockstep, so give {name} one value for all")
        self._assign(name, values)

    @property
    def _truncated(self) -> bool:
        episode, limit = self._batch.episode, self.max_episode_steps
        return episode is not None and limit is not None and episode.step_index >= limit

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        count, episode = self.num_envs, self._batch.episode
        if self._truncated or (episode is not None and episode.done):
            if self.autoreset_mode is AutoresetMode.DISABLED:
                raise UserError("the episode has ended and autoreset is disabled; call reset()")
            obs, done = self._restart(None), False
            rewards, forces = np.zeros((2, count), np.float32)
        else:
            obs, rewards, forces, done = self._batch.step(actions)
        info, truncated = self._make_info(rewards, forces), self._truncated
        if (done or truncated) and self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": np.fromiter(obs, object, count), "final_info": info}
            info = self._make_reset_info() | self._add_masks(final)
            obs = self._restart(None)
        return obs, rewards, np.full(count, done), np.full(count, truncated), info

    def render(self) -> Any:
        return self._frames() if self.render_mode else None
