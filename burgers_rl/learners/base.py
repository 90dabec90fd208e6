"""What the training loop asks of an algorithm, and what it hands to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.settings import TINY, Checked, within
from burgers_rl.learners.dropout import LosingProbes
from burgers_rl.learners.parts import restored, saved
from burgers_rl.networks.actor import NETWORKS, WIDTHS, Actor
from burgers_rl.networks.critic import Critic
from burgers_rl.networks.dense import Perceptron
from burgers_rl.networks.optimiser import Method, Optimiser
from burgers_rl.networks.requirements import require_field, require_forces
from burgers_rl.networks.symmetry import Symmetry
from burgers_rl.networks.unets import SteeringUNet
from burgers_rl.physics.boundaries import SIDE_KEYS
from burgers_rl.rollouts import Controller, Episode, Trajectories, play
from burgers_rl.rollouts.recording import Recording
from burgers_rl.task import Cases, Task
from burgers_rl.task.scales import Scales
from burgers_rl.task.task import MAX_ENVS

MAX_ACTIVATIONS = 2**26  # cells times first width in one pass with gradients: some GiB in all


@dataclass(frozen=True)
class Settings(Checked):
    """Config keys of every learner. A learner subclasses this to add keys or change defaults."""

    n_envs: int = within(32, 1, MAX_ENVS)
    steps_per_rollout: int = within(1, 1, 1_000_000)  # per env; rounded up to whole episodes
    learning_rate: float = within(3e-3, TINY, 10)
    widths: tuple[int, ...] = within(WIDTHS, 1, 512)  # of a built-in network, finest grid first
    optimiser: Method = "soap"
    validate_every: int = within(32_768, 1)  # steps
    network: str = field(default="unet", kw_only=True)
    symmetric: bool = field(default=False, kw_only=True)
    probe_dropout: float = field(default=0.0, kw_only=True, metadata={"limits": (0, 0.9)})

    def __post_init__(self) -> None:
        if callable(self.network):
            object.__setattr__(self, "network", plugins.name_of(self.network))
        super().__post_init__()
        if self.network not in NETWORKS and not plugins.is_plugin(self.network):
            raise unknown("network", self.network, [*NETWORKS, "module:Class"])
        for name in self.config_keys():
            if name.endswith("widths") and not 1 <= len(getattr(self, name)) <= 12:
                raise UserError(f"{name} needs between 1 and 12 numbers")


@dataclass(frozen=True)
class Setup:
    """Everything that a learner is built from."""

    task: Task
    settings: Settings
    draw: Callable[[int, np.random.Generator], Cases]  # (count, rng) -> training cases
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    teacher: Controller | Recording | None = None
    workers: int = 1  # processes that share each rollout and minibatch
    scales: Scales = field(default_factory=Scales)


class Learner:
    """Subclass this, implement `advance`, and list what changes in `parts`.

    The loop seeds torch's and numpy's global generators before building the learner and before
    each `advance`, so a learner has no random state to save.
    """

    Settings: ClassVar[type[Settings]] = Settings
    parallel: ClassVar[bool] = False  # whether it can share its work under torchrun
    mirrors: ClassVar[bool] = False  # whether it honours `symmetric`
    default_teacher: ClassVar[str | None] = None
    parts: tuple[str, ...] = ("actor",)  # attributes that a checkpoint holds

    def __init__(self, setup: Setup) -> None:
        self.setup, self.task, self.settings = setup, setup.task, setup.settings
        self.device, self.scales = setup.device, setup.scales
        self.cost_unit = self.scales.force**2  # divides a cost, so that no loss has units
        episodes = self.settings.n_envs * -(
            -self.settings.steps_per_rollout // self.task.step_count
        )
        self.task.check_size(episodes, "episodes per rollout", self.task.step_count + 1)
        self.episodes = -(-episodes // setup.workers)  # per rollout, in this process
        self.actor = self.make_actor().to(self.device)
        self._tied: dict[str, list[object]] = {}
        self.symmetric = self._can_mirror(self.actor) and Symmetry(self.actor.net).holds()

    def make_actor(self) -> Actor:
        """A subclass may return an `Actor` of its own."""
        actor = Actor(self.task, self.settings.widths, self.scales, self.settings.network)
        if self._can_mirror(actor):
            Symmetry(actor.net).impose()
        return actor

    def _can_mirror(self, actor: Actor) -> bool:
        is_equivariant = (
            type(actor.net) is SteeringUNet and not self.task.actuation.controlled_sides
        )
        return self.settings.symmetric and self.mirrors and is_equivariant

    def may_use(self) -> list[str]:
        return ["not stated"]

    @cached_property
    def uses(self) -> str:
        """What the method may use, for tables. A subclass can simply set it."""
        return ", ".join(self.may_use() + ["mirror symmetry"] * self.symmetric)

    @property
    def rollout_steps(self) -> int:
        """The steps that each `advance` adds to the budget."""
        return self.episodes * self.setup.workers * self.task.step_count

    def advance(self, remaining: float, rng: np.random.Generator) -> dict[str, float]:
        """Collect one rollout, learn from it, and return the metrics to log.

        `remaining` falls from at most 1 to 0 over the budget; scale schedules by it.
        """
        raise NotImplementedError

    def controller(self) -> Controller:
        """The deterministic controller that validation and evaluation score."""
        return self.actor

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect in this run, and when that is so. They are refused."""
        network = self.settings.network
        idle = {} if network in NETWORKS else {"widths": f"with the network {network}"}
        if self.settings.symmetric and not self.symmetric:
            idle["symmetric"] = "with this learner or network"
        return idle | (
            {"probe_dropout": "without sensors"} if self.task.sensing.whole_field else {}
        )

    def start_from(self, weights: dict[str, torch.Tensor]) -> None:
        """Take another run's actor before the first `advance`."""
        try:
            self.actor.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the actor of start_from does not fit this task: {error}") from error
        if self.symmetric and not Symmetry(self.actor.net).holds():
            raise UserError("the actor of start_from is not symmetric; set symmetric = false")

    def state_dict(self) -> dict[str, Any]:
        """Tensors, arrays and JSON values in nested dicts, lists and tuples."""
        return {name: saved(getattr(self, name)) for name in self.parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = {name: getattr(self, name) for name in self.parts}
        groups = [group for part in parts.values() for group in getattr(part, "param_groups", ())]
        optimised = {id(tensor) for group in groups for tensor in group["params"]}
        for name, part in parts.items():
            if (new := restored(part, state[name], optimised)) is not part:
                setattr(self, name, new)

    def _members(self, name: str) -> list[object]:
        module = getattr(self, name)
        return [module, *(p for p in module.parameters() if p.requires_grad)]

    def tie(self, name: str) -> None:
        """Note that an optimiser now holds the weights of the attribute `name`."""
        if name == "actor":
            self.actor.require_gradients()
        self._tied[name] = self._members(name)

    def optimiser_for(self, name: str, *options: Any) -> Optimiser:
        self.tie(name)
        module = getattr(self, name)
        optimiser = Optimiser(module.parameters(), self.settings.optimiser, *options)
        net = module.net if name == "actor" else module
        if self.symmetric and isinstance(net, SteeringUNet | Critic):
            optimiser.symmetrise = Symmetry(net).average
        return optimiser

    def refuse_swaps(self) -> None:
        """A network that is put in after its optimiser was built would never learn."""
        for name, members in self._tied.items():
            if not {*map(id, self._members(name))} <= {*map(id, members)}:
                remedy = "; set network, or override make_actor" if name == "actor" else ""
                raise UserError(
                    f"{type(self).__name__} replaces its {name}, or a part of it, after the "
                    f"optimiser is built, so the new one would never learn{remedy}"
                )

    def require_field_and_forces(self) -> None:
        """For a method that predicts a force's effect on the observed field: u + dt * force."""
        name = type(self).__name__.lower()
        require_forces(self.task, name)
        require_field(self.task, name)
        if sides := self.task.actuation.controlled_sides:
            raise UserError(
                f"{name} models only the force, so it cannot be used with a controlled "
                f"{SIDE_KEYS[sides[0]]}; use ppo, a2c, diffphys or bc"
            )

    def require_memoryless_actor(self, name: str) -> None:
        """For a method that evaluates the actor on transitions without their episode's history."""
        if self.actor.has_memory:
            raise UserError(
                f"{name} cannot train {self.actor.label}, which has memory_size = "
                f"{self.actor.memory_size}; use ppo, a2c, diffphys or bc"
            )

    def play(
        self,
        cases: Cases,
        controller: Controller,
        rng: np.random.Generator,
        task: Task | None = None,
    ) -> Trajectories:
        """Run episodes on the learner's device, with fresh noise; by default on its own task."""
        start = task or self.task, cases, self.device, int(rng.integers(2**62))
        chance = 0 if self.task.sensing.whole_field else self.settings.probe_dropout
        return play(LosingProbes(*start, chance) if chance else Episode(*start), controller)

    def check_pass(self, observations: int, setting: str) -> None:
        """Refuse a pass with gradients over more observations than memory would hold."""
        cells = 1 if isinstance(self.actor.net, Perceptron) else self.task.domain.size
        size = observations * cells * self.settings.widths[0]
        if size > MAX_ACTIVATIONS:
            raise UserError(
                f"{setting} is too large for this grid and these widths: one pass has {size:,} "
                f"activations a layer; the limit is {MAX_ACTIVATIONS:,}"
            )
