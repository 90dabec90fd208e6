"""Stepping with numpy arrays: what the stable-baselines3 and Gymnasium faces share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.rollouts import Episode
from burgers_rl.rollouts.trajectories import forces_metric
from burgers_rl.task import Cases, Task
from burgers_rl.task.task import MAX_ENVS

DRAW_AHEAD = 2**13  # values; a few envs draw several episodes' cases at once, which is quicker
RESET_OPTIONS = ("initial", "goal", "viscosity", "case_id")

Source = Callable[[int, np.random.Generator], Cases]
Options = Mapping[str, Any]
Chosen = list[tuple[str, int | slice, np.ndarray]]  # an array's name, the envs, their values


class Batch:
    """`count` envs in lockstep. `history` has the states and forces of the first `pictured`."""

    def __init__(
        self, task: Task, count: int, source: Source | None = None, pictured: int = 1
    ) -> None:
        if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_ENVS:
            raise UserError(f"num_envs must be between 1 and {MAX_ENVS:,}, not {count!r}")
        task.check_size(count, "envs", task.step_count + 1)
        self.task, self.count, self.pictured = task, int(count), pictured
        self._source = source
        # Inference mode is quicker, but what the user's code caches in it can have no gradient.
        own_code = (
            task.running_cost or plugins.is_plugin(task.scheme) or plugins.is_plugin(task.sampler)
        )
        self._untracked = torch.no_grad if own_code else torch.inference_mode
        self._ahead: list[Cases] = []
        self.episode: Episode | None = None
        self.history: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])

    def take_cases(self, rng: np.random.Generator) -> Cases:
        """The cases of the next episode, one per env."""
        if self._source:
            return self._source(self.count, rng)
        if not self._ahead:
            count = self.count
            episodes = max(1, DRAW_AHEAD // (count * self.task.domain.size))
            with self._untracked():
                drawn = Cases.draw(self.task, episodes * count, rng)
            parts = [drawn[k * count : (k + 1) * count] for k in range(episodes)]
            self._ahead = [replace(part, index=None) for part in reversed(parts)]  # numbered by env
        return self._ahead.pop()

    def _noise_seed(self, rng: np.random.Generator) -> int:
        return int(rng.integers(2**62))

    def forget(self) -> None:
        """Drop the cases that were drawn ahead, so that a new seed takes effect."""
        self._ahead = []

    def read_options(self, options: Options | Sequence[Options]) -> Chosen:
        """Check `reset`'s options: one mapping for all envs, or one each."""
        shared, chosen = isinstance(options, Mapping), []
        each: Any = [(slice(None), options)] if shared else list(enumerate(options))
        if not shared and len(each) != self.count:
            raise UserError(f"there are {len(each)} sets of options for {self.count} envs")
        for envs, given in each:
            for name, value in given.items():
                if name not in RESET_OPTIONS:
                    raise unknown("reset option", name, RESET_OPTIONS)
                try:
                    fields = self._parse_option(name, value)
                except UserError as error:
                    cause = str(error).partition(";")[0].replace("'initial'", "it")
                    raise UserError(f"the reset option '{name}': {cause}") from None
                if len(fields) not in (1, self.count if shared else 1):
                    raise UserError(f"'{name}' has {len(fields)} values for {self.count} env(s)")
                chosen.append((name, envs, fields.copy()))
        return chosen

    def _parse_option(self, name: str, value: Any) -> np.ndarray:
        """A reset option's values, with a leading env axis."""
        if name in ("initial", "goal"):
            return Cases(value, value, task=self.task).initial
        values = np.ravel(value)
        if name == "case_id":
            if values.dtype.kind not in "iu" or (values.astype(np.int64) < 0).any():
                raise UserError(f"it must be an integer from 0 to 2**63 - 1, not {value!r}")
            return values
        if not isinstance(self.task.viscosity, tuple):
            raise UserError("it needs a task whose viscosity is a range")
        fields = np.zeros((len(values), *self.task.field_shape))
        return np.asarray(Cases(fields, fields, task=self.task, viscosity=values).viscosity)

    def reset(self, rng: np.random.Generator, chosen: Chosen | None = None) -> np.ndarray:
        return self.start_episode(self.take_cases(rng), rng, chosen)

    def start_episode(
        self, cases: Cases, rng: np.random.Generator, chosen: Chosen | None = None
    ) -> np.ndarray:
        noise_seed = self._noise_seed(rng)
        if chosen:
            arrays: dict[str, Any] = {}
            for name, envs, values in chosen:
                if name == "case_id":  # with the noise seed of `evaluate` and `record`
                    arrays.setdefault("identity", cases.keys().copy())[envs] = values
                    noise_seed = 0
                else:
                    arrays.setdefault(name, getattr(cases, name).copy())[envs] = values
            cases = replace(cases, **arrays, force=None, best_cost=None)
        self.episode = Episode(self.task, cases, "cpu", noise_seed)
        self.history = [self.episode.u.numpy()[: self.pictured]], []
        return self.episode.observe().numpy()

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """The observations, raw rewards and `forces` of one step, and whether it was the last."""
        task, episode = self.task, self.episode
        if episode is None or episode.done:
            raise UserError("call reset() before step()")
        asked = torch.from_numpy(np.require(np.atleast_2d(actions), np.float32, ["C", "W"]))
        with self._untracked():
            low, high = map(float, asked.aminmax()) if asked.numel() else (0, 0)
            # Checked first, so that a bad action changes nothing.
            if not math.isfinite(high - low) and len(asked) == self.count:
                episode.require_finite(episode.step_index, action=asked[:, None])
            force, costs = episode.advance(asked)
            cost, done = task.total(costs), episode.done
            if not task.actuation.per_cell or max(high, -low) >= task.max_force * (1 - 1e-6):
                task.report_clipping(force)
            if not math.isfinite((cost if done else episode.u).sum().item()):
                step = episode.step_index - 1
                episode.require_finite(step, state=episode.u[:, None], cost=cost[:, None])
            forces = forces_metric(task, force, episode.u if done else None, episode.goal)
            obs = episode.observe()
        self.history[0].append(episode.u.numpy()[: self.pictured].copy())
        self.history[1].append(force.numpy()[: self.pictured].copy())
        return obs.numpy(), -cost.numpy(), forces.numpy(), done


class Rounds(Batch):
    """Goes round stored cases. With the seed 0, the first round has the noise of `evaluate`."""

    def __init__(self, cases: Cases, count: int) -> None:
        super().__init__(cases.task, count)
        self.cases, self.seed, self._next = cases, 0, 0

    def forget(self) -> None:
        self._next = 0

    def take_cases(self, rng: np.random.Generator) -> Cases:
        start, self._next = self._next, self._next + self.count
        indices = np.arange(start, self._next) % len(self.cases)
        # `evaluate_policy` counts a partial batch from the last envs, so they end each pass.
        remaining = -start % len(self.cases)
        return self.cases[np.roll(indices, -remaining) if remaining < self.count else indices]

    def _noise_seed(self, rng: np.random.Generator) -> int:
        return self.seed + (self._next - self.count) // len(self.cases)


class Rehearsal(Rounds):
    """Plays the given cases as `evaluate` would, and notes the first whole episode."""

    def __init__(self, cases: Cases) -> None:
        super().__init__(cases, len(cases))
        self.observations: list[torch.Tensor] = []
        self.actions: list[torch.Tensor] = []

    @property
    def complete(self) -> bool:
        return len(self.actions) == self.task.step_count

    def reset(self, rng: np.random.Generator, chosen: Chosen | None = None) -> np.ndarray:
        if not self.complete:
            self.observations, self.actions = [], []
        self.forget()
        return super().reset(rng)  # a wrapper's own choice of cases is not what is scored

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        if self.episode and not self.complete:
            self.observations.append(self.episode.observe())
            self.actions.append(torch.tensor(np.array(actions, np.float32)).view(self.count, -1))
        return super().step(actions)
