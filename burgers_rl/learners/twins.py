"""How the model-free learners explore.

Envs come in pairs that share a case and take opposite noise. The difference between their
costs tells the effect of the noise, without the spread between cases that would drown it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.settings import TINY, within
from burgers_rl.learners import base
from burgers_rl.rollouts import Controller, Trajectories


class Exploring(Controller):
    """A controller plus Gaussian noise. With `twins`, envs 2k and 2k + 1 get opposite noise."""

    def __init__(self, inner: Controller, sigma: float | Tensor, twins: bool = False) -> None:
        """`sigma` is one number, or one per step."""
        super().__init__(inner.task)
        self.inner, self.twins = inner, twins
        self.sigmas = (
            torch.as_tensor(sigma, dtype=torch.float32).expand(self.task.step_count).tolist()
        )
        self.means: list[Tensor] = []

    def reset(self) -> None:
        self.inner.reset()

    def act(self, obs: Tensor) -> Tensor:
        self.means.append(mean := self.inner.act(obs))
        noise = torch.randn_like(mean)
        if self.twins:
            noise[1::2] = -noise[:-1:2]
        return mean.add(noise, alpha=self.sigmas[len(self.means) - 1])


def paired(array: Tensor) -> Tensor:
    """(rows, ...) to (pairs, 2, ...)."""
    return array.unflatten(0, (-1, 2))


@dataclass(frozen=True)
class TwinSettings(base.Settings):
    learning_rate: float = within(5e-3, TINY, 10)
    batch_size: int = within(256, 1, 2**24)
    critic_widths: tuple[int, ...] = within((16, 24, 32), 1, 512)
    noise: float = within(0.8, 1e-6, 1e6)  # sigma of the exploration, in force scales
    final_noise: float = within(0.25, 1e-6, 1e6)
    twin_value_weight: float = within(20.0, 0, 1e4)  # on the difference of the twins' errors


class TwinLearner(base.Learner):
    settings: TwinSettings

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        self.episodes += self.episodes % 2

    def noise(self, remaining: float) -> float:
        """The sigma of the exploration, from `noise` to `final_noise` over the budget."""
        first, last = self.settings.noise, self.settings.final_noise
        return self.scales.force * (last + (first - last) * remaining)

    @torch.no_grad()
    def play_twins(
        self, sigma: float | Tensor, rng: np.random.Generator
    ) -> tuple[Trajectories, Tensor]:
        """A rollout, and the actor's actions before the noise was added."""
        cases = self.setup.draw(self.episodes // 2, rng)[np.arange(self.episodes) // 2]
        explorer = Exploring(self.actor, sigma, twins=True)
        return self.play(cases, explorer, rng), torch.stack(explorer.means, 1)
