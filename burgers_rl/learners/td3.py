"""TD3 (Fujimoto et al., 2018), and DDPG, which is TD3 without its three remedies."""

import copy

import torch
from torch import Tensor

from burgers_rl.learners import base
from burgers_rl.learners.off_policy import OffPolicy, follow
from burgers_rl.learners.replay import Batch


class Td3(OffPolicy):
    policy_delay = 2  # critic updates per actor update
    smoothing = 0.2  # sigma of the noise on the target's actions, over that of the exploration
    parts = (*OffPolicy.parts, "target_actor", "updates")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        self.actor_optimiser = self.optimiser_for("actor")
        self.target_actor, self.updates = copy.deepcopy(self.actor), 0

    def start_from(self, weights: dict[str, Tensor]) -> None:
        super().start_from(weights)
        self.target_actor.load_state_dict(weights)

    @torch.no_grad()
    def future(self, batch: Batch) -> Tensor:
        """The larger of the target critics' costs for the target actor's blurred action."""
        actions = self.target_actor(batch.after)
        noise = torch.randn_like(actions).clamp(-2.5, 2.5) * (self.smoothing * self.noise(1))
        return self.target_critics(batch.after, actions + noise).amax(1)

    def actor_loss(self, obs: Tensor) -> Tensor:
        """The first critic's cost for the actor's action."""
        return self.critics(obs, self.actor(obs), count=1).mean()

    def update(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        logs = {"critic_loss": self.fit_critics(batch, self.future(batch), rate)}
        self.updates += 1
        if self.updates % self.policy_delay == 0:
            logs["actor_loss"] = self.actor_loss(batch.obs)
            self.actor_optimiser.descend(logs["actor_loss"], rate)
            follow(self.target_critics, self.critics, self.settings.tau)
            follow(self.target_actor, self.actor, self.settings.tau)
        return logs


class Ddpg(Td3):
    policy_delay, smoothing = 1, 0.0

    def critic_shape(self) -> tuple[int, int]:
        return 1, 1
