"""`BurgersTraining`: the original code's way in, over the same loop and folder as `train`."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from burgers_rl.api.evaluation import evaluate
from burgers_rl.api.resolving import resolve
from burgers_rl.api.training import build_trainer, progress_bar
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.envs.vec import BurgersEnv
from burgers_rl.experiment.config import ConfigLike, given_keys
from burgers_rl.experiment.folder import ExperimentFolder
from burgers_rl.experiment.process import find_device
from burgers_rl.physics import Domain
from burgers_rl.rollouts import Controller
from burgers_rl.rollouts.references import GroundTruth, Zero
from burgers_rl.targets.lookup import find_target
from burgers_rl.targets.selection import Selection
from burgers_rl.task import Cases

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class BurgersTraining:
    """Creates the run at `path`, or opens it if it exists.

    An argument left at None takes the stored value, or for a new run the tuned default;
    `val_range` is range(100, 200) and `test_range` is range(100). `overrides` are further config
    keys, such as `task`, `algo` and `seed`. A scene folder as `data_path` validates and tests, and
    the training cases are fresh. Predictions come from the best-validation checkpoint.
    """

    def __init__(
        self,
        path: PathLike,
        domain: Domain | None = None,
        viscosity: float | None = None,
        step_count: int | None = None,
        dt: float | None = None,
        diffusion_substeps: int | None = None,
        n_envs: int | None = None,
        final_reward_factor: float | None = None,
        steps_per_rollout: int | None = None,
        n_epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        data_path: PathLike | None = None,
        val_range: range | None = None,
        test_range: range | None = None,
        *,
        config: ConfigLike = None,
        trust: Any = (),
        **overrides: Any,
    ) -> None:
        named = {key: value for key, value in locals().items() if value is not None}
        for key in ("self", "path", "config", "trust", "overrides"):
            named.pop(key, None)
        self.folder, self._trust = ExperimentFolder(path), trust
        self._given = given = given_keys(config, named | overrides)
        scenes = given.get("data_path") and Path(given["data_path"]).is_dir()
        if scenes and not self.folder.is_run and not given.get("train_range"):
            given.setdefault("fresh_cases", True)
        if not self.folder.is_run:
            build_trainer(path, given, trust).train(rollouts=0)
        with plugins.trusting(trust, given):
            self.config = resolve(self.folder, given)
        self._policy: Controller | None = None

    def train(self, n_rollouts: int, save_freq: int | None = None, progress: bool = True) -> None:
        """Train for `n_rollouts` more rollouts, saving at least after every `save_freq`."""
        for name, count in (("n_rollouts", n_rollouts), ("save_freq", save_freq or 0)):
            if not isinstance(count, int | np.integer) or count < 0:
                raise UserError(f"{name} must be a whole number, at least 0, not {count!r}")
        self._policy = None
        trainer = build_trainer(self.folder.path, self._given, self._trust)
        with progress_bar(str(self.folder.path), progress) as watch:
            trainer.train(int(n_rollouts), save_freq, watch=watch)

    @property
    def policy(self) -> Controller:
        if self._policy is None:
            device = find_device(self.config.run.device)
            with plugins.trusting(self._trust, self._given):
                self._policy = find_target(self.folder.path).build(self.config.task, device)
        return self._policy

    def predict(self, obs: np.ndarray, deterministic: bool = True) -> np.ndarray:
        """The actions for a batch of observations. A saved policy has no exploration noise."""
        return self.policy.predict(obs)[0]

    @cached_property
    def env(self) -> BurgersEnv:
        """`n_envs` fresh cases of the run's task to try the policy on. Training has its own."""
        config = self.config
        name, seed = self.folder.path.absolute().name, config.run.seed
        return BurgersEnv(config.settings.n_envs, task=config.task, exp_name=name, seed=seed)

    def reset_env(self) -> np.ndarray:
        self.policy.reset()
        return self.env.reset()

    def step_env(self, act: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """The observations, normalised rewards, dones and infos."""
        result = self.env.step(act)
        if result[2].all():
            self.policy.reset()
        return result

    def _test_cases(self) -> Cases:
        run, task = self.config.run, self.config.task
        return Selection(data=run.data_path, range=run.test_range).cases(
            task, [find_target(self.folder.path)]
        )

    def infer_test_set_forces(self) -> np.ndarray:
        """The `forces` metric of each test case."""
        return evaluate(self.policy, data=self._test_cases())[0].per_case["forces"]

    def infer_test_set_frames(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Controlled, ground-truth and uncontrolled states, (step_count + 1, cases, *field)."""
        scores = evaluate(self.policy, GroundTruth, Zero, data=self._test_cases(), keep=True)
        controlled, truth, uncontrolled = (np.asarray(s.states).swapaxes(0, 1) for s in scores)
        return controlled, truth, uncontrolled

    def get_val_set_forces_data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The seconds of training, the steps and the mean `forces` at each validation."""
        rows = self.folder.rows()
        keys = ("seconds", "steps", "val_set_forces")
        seconds, steps, forces = (np.array([row[key] for row in rows]) for key in keys)
        return seconds, steps, forces

    def plot(self) -> "Figure":
        """The learning curves. A notebook shows the figure; elsewhere call its `savefig`."""
        from burgers_rl.drawing.style import styled
        from burgers_rl.reports.plots import learning_curves

        with styled():
            return learning_curves({self.folder.path.name: [self.folder.rows()]})
