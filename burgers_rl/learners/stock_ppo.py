"""The baseline: stable-baselines3's PPO as it comes, with the original's settings and network."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from torch import Tensor, nn

from burgers_rl.base.errors import NonFiniteError, UserError
from burgers_rl.base.settings import TINY, within
from burgers_rl.envs.vec import BurgersEnv
from burgers_rl.learners import base, sb3
from burgers_rl.networks.actor import Actor
from burgers_rl.networks.layers import Encoder
from burgers_rl.networks.precision import use_float32
from burgers_rl.networks.requirements import require_field, require_forces
from burgers_rl.networks.unets import plain_inputs
from burgers_rl.task.scales import Scales


class Networks(nn.Module):
    """In the place of stable-baselines3's MlpExtractor, which gets flattened observations."""

    latent_dim_pi = 1  # sizes only the action layer, which `PlainPolicy` removes

    def __init__(self, actor: Actor, widths: tuple[int, ...], scales: Scales) -> None:
        super().__init__()
        self.shape, domain = actor.task.observation_shape, actor.task.domain
        self.actor, self.scales = actor, scales
        self.critic = Encoder(self.shape[-1], widths, domain.cells, domain.periodic)
        self.latent_dim_vf = widths[-1] * math.prod(self.critic.grids[-1])

    def forward_actor(self, obs: Tensor) -> Tensor:
        return self.actor.act(obs.view(-1, *self.shape))

    def forward_critic(self, obs: Tensor) -> Tensor:
        inputs = plain_inputs(obs.view(-1, *self.shape), self.scales)
        return self.critic(inputs)[0].T.reshape(len(obs), -1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(obs), self.forward_critic(obs)


class PlainPolicy(ActorCriticPolicy):
    """A custom network, in the way that stable-baselines3's guide to custom policies shows."""

    @use_float32()
    def __init__(self, *args: Any, make_networks: Any, **options: Any) -> None:
        self.make_networks = make_networks
        super().__init__(*args, **options)
        self.action_net = nn.Identity()

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = self.make_networks()


class StandardRewards(VecEnvWrapper):
    """The original's normalisation, by running mean and deviation, of rewards over `unit`."""

    def __init__(self, env: VecEnv, unit: float) -> None:
        super().__init__(env)
        self.unit, self.statistics = unit, RunningMeanStd()

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        rewards, statistics = rewards.astype(float) / self.unit, self.statistics
        spread = rewards - (mean := rewards.sum() / len(rewards))  # `update` is thrice as slow
        statistics.update_from_moments(mean, spread @ spread / len(spread), len(spread))
        return obs, (rewards - statistics.mean) / math.sqrt(statistics.var + 1e-8), dones, infos


class StockPpo(base.Learner):
    @dataclass(frozen=True)
    class Settings(base.Settings):
        n_envs: int = within(10, 1, base.MAX_ENVS)
        steps_per_rollout: int = within(320, 1, 1_000_000)
        learning_rate: float = within(1e-4, TINY, 10)
        widths: tuple[int, ...] = within((4, 8, 16, 16, 16), 1, 512)
        critic_widths: tuple[int, ...] = within((4, 8, 16, 16, 16), 1, 512)
        n_epochs: int = within(10, 1, 1000)
        batch_size: int = within(128, 2, 2**24)
        validate_every: int = within(9600, 1)
        network: str = field(default="plain-unet", kw_only=True)

        @classmethod
        def config_keys(cls) -> list[str]:
            """Its optimiser is always torch's Adam."""
            return [key for key in super().config_keys() if key != "optimiser"]

    settings: Settings
    uses = "rewards"
    parts = ("policy", "adam", "reward_statistics")

    def __init__(self, setup: base.Setup) -> None:
        require_field(setup.task, "stock-ppo")  # its critic is a CNN
        if setup.settings.network == self.Settings.network:
            require_forces(setup.task, f"stock-ppo with the network {setup.settings.network}")
        super().__init__(setup)
        self.require_memoryless_actor("stock-ppo")
        settings = self.settings
        if self.rollout_steps < 2:
            raise UserError("stock-ppo needs n_envs * steps_per_rollout of at least 2")
        self.check_pass(min(settings.batch_size, self.rollout_steps), "batch_size")
        self.tie("actor")
        env = BurgersEnv(settings.n_envs, task=self.task, source=setup.draw, normalize_reward=False)
        if not self.task.clip_force:  # PPO clips to the action space, so it has to fit the data
            bound = max(self.task.max_force, 64 * self.scales.force)
            env.action_space = Box(-bound, bound, (self.task.action_size,), np.float32)
        self.env = StandardRewards(env, self.cost_unit)
        networks = partial(Networks, self.actor, settings.critic_widths, self.scales)
        log_std = math.log(self.scales.force)
        self.model = PPO(
            PlainPolicy,
            self.env,
            learning_rate=settings.learning_rate,
            n_steps=self.rollout_steps // settings.n_envs,
            batch_size=settings.batch_size,
            n_epochs=settings.n_epochs,
            policy_kwargs={"make_networks": networks, "ortho_init": False, "log_std_init": log_std},
            device=self.device,
        )
        self.model.set_logger(Logger(None, []))
        self.policy, self.adam = self.model.policy, self.model.policy.optimizer
        self.reward_statistics = vars(self.env.statistics)  # restored in place

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        # Each rollout is whole episodes from a reseeded env, which leaves no env state to save.
        self.env.seed(int(rng.integers(2**62)))
        try:
            self.model.learn(self.rollout_steps)
        except ValueError as error:
            if all(weight.isfinite().all() for weight in self.policy.parameters()):
                raise
            raise NonFiniteError("the weights turned non-finite") from error
        self.policy.set_training_mode(False)
        value_loss = self.model.logger.name_to_value["train/value_loss"]
        return sb3.logged(self.model) | {"value_loss": value_loss}
