"""SAC (Haarnoja et al., 2018), and TQC (Kuznetsov et al., 2020): SAC with quantile critics.

The policy is a Gaussian around the actor's action, with a learned sigma for each step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import within
from burgers_rl.learners import base
from burgers_rl.learners.off_policy import OffPolicy, OffPolicySettings, follow, huber
from burgers_rl.learners.replay import Batch
from burgers_rl.networks.critic import stiffness
from burgers_rl.networks.optimiser import Optimiser
from burgers_rl.networks.symmetry import Symmetry


class Sac(OffPolicy):
    @dataclass(frozen=True)
    class Settings(OffPolicySettings):
        policy_noise: float = within(0.15, 1e-6, 1e6)  # the sigma that sets the target entropy

    settings: Settings
    parts = (*OffPolicy.parts, "log_sigma", "log_temperature", "temperature_optimiser")

    def __init__(self, setup: base.Setup) -> None:
        super().__init__(setup)
        task, sigma = self.task, self.settings.policy_noise
        # On a cost k a^2, the entropy bonus settles at sigma^2 = temperature / (2 k): start there.
        steps_left = torch.arange(task.step_count, 0, -1, dtype=torch.float32, device=self.device)
        k = stiffness(task, steps_left)
        self.log_sigma = nn.Parameter(math.log(sigma) - 0.5 * k.log())  # in force scales
        temperature = k.new_tensor([2 * sigma**2 * (task.effort_weight or 1)])
        self.log_temperature = nn.Parameter(temperature.log())
        self.target_entropy = task.action_size * self.log_sigma.mean().item()
        self.tie("actor")
        weights = [self.log_sigma, *self.actor.parameters()]
        self.actor_optimiser = Optimiser(weights, self.settings.optimiser)
        if self.symmetric:  # the flat vector starts with log_sigma
            average = Symmetry(self.actor.net).average
            self.actor_optimiser.symmetrise = lambda flat: average(flat[task.step_count :])
        self.temperature_optimiser = torch.optim.Adam([self.log_temperature])

    def exploration(self, sigma: float) -> Tensor:
        """The policy's own sigmas shrink in the last steps, too far for the critic to learn."""
        return (self.scales.force * self.log_sigma.detach().exp()).clamp(min=sigma)

    def sample(self, obs: Tensor, twin_sign: int) -> tuple[Tensor, Tensor]:
        """Actions, and the policy's entropy up to a constant. Twins share noise, up to a sign."""
        mean = self.actor(obs)
        log_sigma = self.log_sigma[-self.task.sensing.steps_left(obs).long().clamp(min=1)]
        noise = torch.randn_like(mean)
        noise[1::2] = twin_sign * noise[::2]
        actions = mean + self.scales.force * log_sigma.exp()[:, None] * noise
        return actions, self.task.action_size * log_sigma

    def for_target(self, estimates: Tensor) -> Tensor:
        """(batch, critics, outputs) to (batch, samples): the more cautious critic's cost."""
        return estimates.amax(1)

    def for_actor(self, estimates: Tensor) -> Tensor:
        return estimates.amax(1)[:, 0]

    @torch.no_grad()
    def future(self, batch: Batch, temperature: Tensor) -> Tensor:
        """The target critics' cost for a sampled action, less temperature * entropy."""
        actions, entropy = self.sample(batch.after, 1)  # equal noise drops out of the difference
        costs = self.for_target(self.target_critics(batch.after, actions))
        return costs - temperature * entropy[:, None]

    def update(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        """The actor minimises mean(cost - temperature * entropy), and the log temperature
        itself times the entropy's excess over its target."""
        actions, entropy = self.sample(batch.obs, -1)  # opposite noise cancels in the gradient
        temperature = self.log_temperature.detach().exp()
        self.temperature_optimiser.param_groups[0]["lr"] = rate
        self.temperature_optimiser.zero_grad()
        (self.log_temperature * (entropy.detach() - self.target_entropy)).mean().backward()
        self.temperature_optimiser.step()
        critic_loss = self.fit_critics(batch, self.future(batch, temperature), rate)
        costs = self.for_actor(self.critics(batch.obs, actions))
        actor_loss = (costs - temperature * entropy).mean()
        self.actor_optimiser.descend(actor_loss, rate)
        follow(self.target_critics, self.critics, self.settings.tau)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "ent_coef": temperature}


def quantile_loss(quantiles: Tensor, samples: Tensor, limit: Tensor) -> Tensor:
    """The quantile Huber loss, as a mean over the last axes. The dearest quantile comes first."""
    count = quantiles.shape[-1]
    share_above = (torch.arange(count).to(quantiles)[:, None] + 0.5) / count
    excess = quantiles[..., None] - samples[..., None, :]
    weights = torch.where(excess < 0, 1 - share_above, share_above)
    return (weights * huber(excess, limit)).mean((-2, -1))


class Tqc(Sac):
    @dataclass(frozen=True)
    class Settings(Sac.Settings):
        quantiles: int = within(15, 1, 256)
        dropped_quantiles: int = within(1, 0, 255)  # the most hopeful of each critic

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.dropped_quantiles >= self.quantiles:
                raise UserError("dropped_quantiles must be fewer than quantiles")

    settings: Settings

    def critic_shape(self) -> tuple[int, int]:
        return 2, self.settings.quantiles

    def for_target(self, estimates: Tensor) -> Tensor:
        """All critics' quantiles, less the cheapest."""
        dropped = self.settings.dropped_quantiles * estimates.shape[1]
        return estimates.flatten(1).sort().values[:, dropped:]

    def for_actor(self, estimates: Tensor) -> Tensor:
        return estimates.mean((1, 2))

    def level_loss(self, estimates: Tensor, targets: Tensor, errors: Tensor) -> Tensor:
        """The quantile loss, which turns linear at the mean error, takes the place of m^2 / 2."""
        return 2 * quantile_loss(estimates, targets, errors.detach().abs().mean())
