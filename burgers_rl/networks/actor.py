"""The run's network as a controller. Training, loading and export all build it here."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from burgers_rl.base import plugins
from burgers_rl.base.errors import NonFiniteError, UserError
from burgers_rl.networks import dense
from burgers_rl.networks.layers import in_chunks
from burgers_rl.networks.precision import use_float32
from burgers_rl.networks.requirements import require_field, require_forces
from burgers_rl.networks.unets import PlainUNet, SteeringUNet
from burgers_rl.rollouts import Controller
from burgers_rl.task import Task
from burgers_rl.task.scales import Scales

WIDTHS = (16, 32, 48)
UNIT = Scales()
NETWORKS: dict[str, Callable[[Task, tuple[int, ...], Scales], nn.Module]] = {
    "unet": SteeringUNet,
    "deep-unet": partial(SteeringUNet, deep=True),
    "plain-unet": PlainUNet,
    "mlp": dense.mlp,
    "pointnet": dense.pointnet,
}


def _build(network: str, task: Task, widths: tuple[int, ...], scales: Scales) -> nn.Module:
    if network in NETWORKS:
        if network != "pointnet":
            require_field(task, f"the network {network}")
        if network.endswith("unet"):
            require_forces(task, f"the network {network}")
        return NETWORKS[network](task, widths, scales)
    kind = plugins.load(network)
    with plugins.blaming(f"{network}(task)"), use_float32():
        wants_scales = "scales" in inspect.signature(kind).parameters
        built = kind(task, scales=scales) if wants_scales else kind(task)
    if not isinstance(built, nn.Module):
        raise UserError(f"{network}(task) must be a torch.nn.Module, not {type(built).__name__}")
    return built


def recalled(network: Any, obs: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
    """The new memory, and what the network reads: that memory, then the flat observation."""
    memory = network.remember(obs, memory)
    return memory, torch.cat([memory, obs.flatten(1)], 1)


def rows(network: nn.Module, observations: Tensor) -> Tensor:
    """What a network reads at each step of whole episodes, (episodes, steps, ...)."""
    if not getattr(network, "memory_size", 0):
        return observations
    memory, each = None, []
    for obs in observations.unbind(1):
        memory, row = recalled(network, obs, memory)
        each.append(row)
    return torch.stack(each, 1)


class Actor(nn.Module, Controller):
    """Holds the network that `network` names, from a batch of observations to flat actions.

    It is in evaluation mode except inside `training_mode`, so that what acts is what is scored.
    A network with memory has a `memory_size` and `remember(obs, memory)`, and reads `rows`.
    """

    def __init__(
        self,
        task: Task,
        widths: tuple[int, ...] = WIDTHS,
        scales: Scales = UNIT,
        network: str = "unet",
    ) -> None:
        nn.Module.__init__(self)
        Controller.__init__(self, task)
        self.label = f"the network {network}"
        self.net = _build(network, task, widths, scales)
        self.unit: Tensor  # of observations; as a buffer, it also follows the actor's device
        unit = torch.tensor(scales.field, dtype=torch.float32)
        self.register_buffer("unit", unit, persistent=False)
        self.memory_size = int(getattr(self.net, "memory_size", 0))
        self._memory: Tensor | None = None
        self.eval()
        with torch.no_grad(), use_float32():  # lazy layers get their weights in the first call
            if not Actor.forward(self, self._example_rows()).isfinite().all():
                raise NonFiniteError(f"{self.label} gives non-finite actions before any training")

    def forward(self, obs: Tensor) -> Tensor:
        with plugins.blaming(self.label):
            actions = self.net(obs)
        wanted = (obs.shape[0], self.task.action_size)
        if not isinstance(actions, Tensor):
            raise UserError(f"{self.label} must return a tensor, not {type(actions).__name__}")
        if actions.shape != wanted or actions.dtype != obs.dtype:
            raise UserError(
                f"{self.label} turns observations {tuple(obs.shape)} into {actions.dtype} "
                f"{tuple(actions.shape)}; actions must be {obs.dtype} {wanted}"
            )
        return actions

    @property
    def has_memory(self) -> bool:
        return self.memory_size > 0

    def reset(self) -> None:
        self._memory = None

    def act(self, obs: Tensor) -> Tensor:
        obs = obs.to(self.unit)
        if self.memory_size:
            if self._memory is not None and len(self._memory) != len(obs):
                if (self.task.sensing.steps_left(obs) < self.task.step_count).any():
                    raise UserError("the batch has changed size within an episode; call reset()")
                self.reset()
            self._memory, obs = recalled(self.net, obs, self._memory)
        return in_chunks(self, obs)

    def _example_rows(self) -> Tensor:
        return rows(self.net, self.examples()[:, None])[:, 0]

    def examples(self) -> Tensor:
        """A few observations of the usual size, the same each time, to try a network on."""
        task, generator = self.task, torch.Generator().manual_seed(0)
        fields = torch.randn(2, 2, 1, *task.field_shape, generator=generator, dtype=torch.float32)
        steps = (0, task.step_count - 1)
        pairs = zip(fields.to(self.unit) * self.unit, steps, strict=True)
        return torch.cat([task.observe(u, goal, step) for (u, goal), step in pairs])

    @torch.enable_grad()
    def require_gradients(self) -> None:
        """Refuse a network that gradient descent cannot change."""
        weights = [p for p in self.parameters() if p.requires_grad]
        actions = self(self._example_rows())
        if not weights or not actions.requires_grad:
            raise UserError(f"the actions of {self.label} depend on no trainable parameter")
        with plugins.blaming(f"the gradient of {self.label}"):
            torch.autograd.grad(actions.sum(), weights, allow_unused=True)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Dropout is on, and batch norm uses and records the batch's statistics."""
        self.train()
        try:
            yield
        finally:
            self.eval()

    @torch.no_grad()
    def track(self, obs: Tensor) -> None:
        """Update running statistics, for learners whose gradients need evaluation mode."""
        stored = self.state_dict().keys()
        buffers = [
            b for name, b in self.named_buffers() if name in stored and b.is_floating_point()
        ]
        if not buffers:
            return
        with self.training_mode():
            self(obs)
        for buffer in buffers if distributed.is_initialized() else ():
            distributed.all_reduce(buffer)
            buffer /= distributed.get_world_size()
