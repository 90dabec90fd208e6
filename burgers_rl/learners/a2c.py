"""A2C with GAE: stable-baselines3's single gradient step per rollout, on twin rollouts."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3 import A2C

from burgers_rl.base.settings import TINY, within
from burgers_rl.learners import base
from burgers_rl.learners.on_policy import OnPolicy, OnPolicySettings
from burgers_rl.learners.sb3 import OnTwins


class TwinA2C(OnTwins, A2C):
    """Minimises -mean(A log p), for actions with the likelihood p and the advantage A."""


class A2c(OnPolicy):
    @dataclass(frozen=True)
    class Settings(OnPolicySettings):
        n_envs: int = within(32, 1, base.MAX_ENVS)
        learning_rate: float = within(8e-3, TINY, 10)

    algorithm = TwinA2C

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        self.check_pass(self.episodes * self.task.step_count, "n_envs")

    def algorithm_options(self) -> dict[str, Any]:
        return {"use_rms_prop": False}

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not self.settings.gamma:  # only the critic learns from minibatches
            idle["batch_size"] = idle["critic_widths"]
        return idle
