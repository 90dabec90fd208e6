"""stable-baselines3's on-policy updates, fed with twin rollouts that stay on the device.

They get a policy class, a rollout buffer class and a learning rate schedule of ours.
"""

import warnings
from collections.abc import Generator, Iterator
from typing import Any

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, RolloutBufferSamples
from torch import Tensor

from burgers_rl.envs.vec import BurgersEnv
from burgers_rl.networks.actor import Actor
from burgers_rl.networks.optimiser import Optimiser


class _TorchOptimiser(torch.optim.Optimizer):
    """Ours, behind the interface that stable-baselines3 expects."""

    def __init__(self, inner: Optimiser) -> None:
        super().__init__(inner.parameters, {"lr": 0.0})
        self.inner = inner

    def step(self, closure: Any = None) -> Any:
        self.inner.step(self.param_groups[0]["lr"])


class GaussianPolicy(BasePolicy):
    """Normal(actor(obs), sigma). Its value function is zero: each twin is the other's baseline."""

    def __init__(
        self, observation_space: Any, action_space: Any, lr_schedule: Any, use_sde: bool,
        actor: Actor, optimiser: Optimiser,
    ) -> None:  # fmt: skip
        super().__init__(observation_space, action_space)
        self.actor, self.optimizer = actor, _TorchOptimiser(optimiser)
        self.sigma = 1.0

    def set_training_mode(self, mode: bool) -> None:
        """The likelihood ratio needs the very function that acted, so the mode never changes."""

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        means = self.actor(observation)
        return means if deterministic else torch.normal(means, self.sigma)

    def log_prob(self, actions: Tensor, means: Tensor) -> Tensor:
        """Of each action by itself, up to a constant. The losses work element by element.

        The joint ratio of many cells leaves PPO's clip range after one update. Most samples then
        give no gradient, and a few with huge ratios can wreck the policy.
        """
        task = self.actor.task
        own = -0.5 * ((actions - means) / self.sigma).square()
        if task.unforced_cells and task.actuation.per_cell:
            own = own * task.actuation.forced.like(own).flatten()
        return own

    def evaluate_actions(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, None]:
        return obs.new_zeros(len(obs)), self.log_prob(actions, self.actor(obs)), None


def minibatches(arrays: list[Tensor], size: int | None) -> Iterator[list[Tensor]]:
    """From (pairs, 2, steps, ...): shuffled, of even sizes, with twins in neighbouring rows."""
    pairs = [array.transpose(1, 2).flatten(0, 1) for array in arrays]
    order = torch.randperm(len(pairs[0])).to(pairs[0].device)
    count = min(len(order), -(-2 * len(order) // size)) if size else 1
    for index in order.tensor_split(count):
        yield [array[index].flatten(0, 1) for array in pairs]


class TwinBuffer(RolloutBuffer):
    """Keeps a rollout as tensors, and twins in one minibatch, where their noise cancels."""

    rollout: list[Tensor]  # observations, actions, log_prob, advantages

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        for obs, actions, log_prob, advantages in minibatches(self.rollout, batch_size):
            zeros = obs.new_zeros(len(obs))
            yield RolloutBufferSamples(obs, actions, zeros, log_prob, advantages, zeros)


class OnTwins(OnPolicyAlgorithm):
    """Goes before PPO or A2C among a class's bases. Their loss is left with its policy term."""

    policy: GaussianPolicy  # type: ignore[assignment]
    rollout_buffer: TwinBuffer

    def __init__(self, env: BurgersEnv, **options: Any) -> None:
        self.rate = 0.0
        options |= {"normalize_advantage": False, "rollout_buffer_class": TwinBuffer}
        options |= {"vf_coef": 0, "ent_coef": 0, "max_grad_norm": torch.inf}  # the optimiser clips
        with warnings.catch_warnings():  # our minibatches are even, so none is left over
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            super().__init__(GaussianPolicy, env, lambda _: self.rate, **options)  # type: ignore[arg-type]
        self.set_logger(Logger(None, []))

    def update(self, rollout: list[Tensor], rate: float) -> None:
        self.rollout_buffer.rollout, self.rate = rollout, rate
        self.train()


def logged(model: OnPolicyAlgorithm) -> dict[str, float]:
    """What PPO and A2C record of the policy's last update."""
    names = {"policy_gradient_loss": "policy_loss"}
    names |= {name: name for name in ("policy_loss", "approx_kl", "clip_fraction")}
    values = model.logger.name_to_value
    return {v: float(values[f"train/{k}"]) for k, v in names.items() if f"train/{k}" in values}
