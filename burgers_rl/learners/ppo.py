"""PPO: stable-baselines3's clipped update, on twin rollouts."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3 import PPO

from burgers_rl.base.settings import TINY, within
from burgers_rl.learners.on_policy import OnPolicy, OnPolicySettings
from burgers_rl.learners.sb3 import OnTwins


class TwinPPO(OnTwins, PPO):
    """Minimises -mean(min(r A, clip(r, 1 - clip_range, 1 + clip_range) A)).

    r is one action's likelihood, such as a cell's force's, over that when it was taken.
    A is its advantage.
    """


class Ppo(OnPolicy):
    @dataclass(frozen=True)
    class Settings(OnPolicySettings):
        n_epochs: int = within(1, 1, 1000)
        clip_range: float = within(0.2, TINY, 10)

    settings: Settings
    algorithm = TwinPPO
    parallel = True

    def algorithm_options(self) -> dict[str, Any]:
        epochs, clip_range = self.settings.n_epochs, self.settings.clip_range
        return {"batch_size": self.batch_size, "n_epochs": epochs, "clip_range": clip_range}

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.settings.n_epochs == 1 and self.batch_size >= self.episodes * self.task.step_count:
            idle["clip_range"] = "with one update per rollout"
        return idle
