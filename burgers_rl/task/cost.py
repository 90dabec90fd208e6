"""The cost, which is computed here and nowhere else. docs/task.md gives the formula."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import TINY, Checked, within
from burgers_rl.physics.global_random import seed_global_generators
from burgers_rl.physics.own import call_own
from burgers_rl.task.actuation import Actuation, Drive
from burgers_rl.task.sensing import Sensing

# The penalty starts at this share of `state_limit`. From the limit itself, the cheapest control
# would always break it a little.
LIMIT_MARGIN = 0.9


class Quadratic(NamedTuple):
    """Closed forms for `effort * sum(force^2) + terminal * sum((miss / dt)^2)`, flow aside."""

    effort: float
    terminal: float

    @property
    def share(self) -> float:
        """How much of the force that would close the gap is worth giving in the last step."""
        return self.terminal / (self.terminal + self.effort)

    def stiffness(self, left: Tensor) -> Tensor:
        """What a wrong force costs with `left` steps to go, over its own effort.

        The later steps must make up for it, and the terminal cost acts like a fraction of a step.
        """
        return 1 + 1 / (left - 1 + (self.effort or 1) / self.terminal)


@dataclass(frozen=True)
class Cost(Checked):
    actuation: Actuation
    sensing: Sensing
    final_reward_factor: float = within(32.0, 0, 1e12)
    effort_weight: float = within(1.0, 0, 1e12)
    effort_on: Literal["force", "actions"] = "force"
    score_hidden: bool = True
    state_weight: float = within(0.0, 0, 1e12)
    state_cost_at: Literal["end", "start"] = "end"  # of each step
    state_limit: float | None = within(None, TINY, 1e12)
    limit_weight: float = within(32.0, 0, 1e12)
    running_cost: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.running_cost is not None and not plugins.is_plugin(self.running_cost):
            raise UserError(f"running_cost must be module:function, not '{self.running_cost}'")

    @property
    def unused(self) -> tuple[str, ...]:
        needs = {
            "effort_on": self.actuation.actuators,
            "score_hidden": self.sensing.hidden_cells,
            "state_cost_at": self.state_weight,
            "limit_weight": self.state_limit,
        }
        return tuple(key for key, need in needs.items() if not need)

    @cached_property
    def has_user_code(self) -> bool:
        """Whether a step or its cost calls the user's `scheme` or `running_cost`."""
        return bool(self.running_cost) or plugins.is_plugin(self.actuation.plant.scheme)

    def seed_user_code(self, seed: int) -> AbstractContextManager[None]:
        """Make that code deterministic in a block, should it draw from the global generators."""
        return seed_global_generators(seed) if self.has_user_code else nullcontext()

    @cached_property
    def _charges_force(self) -> bool:
        """Whether the effort is that of the force. Boundary actions are charged themselves."""
        return self.effort_on == "force" and self.actuation.pushes

    @cached_property
    def reaching(self) -> Quadratic | None:
        """The effort and terminal terms alone, if a force has to reach a goal at the end."""
        if self.final_reward_factor and self._charges_force:
            return Quadratic(self.effort_weight, self.final_reward_factor)
        return None

    @cached_property
    def quadratic(self) -> Quadratic | None:
        """The same, if those terms are the whole cost."""
        more = self.state_weight or self.running_cost or (self.state_limit and self.limit_weight)
        return None if more else self.reaching

    def __call__(
        self, u: Tensor, drive: Drive, goal: Tensor, step: int, before: Tensor | None = None
    ) -> Tensor:
        """The cost of step number `step`, which led from `before` to `u`, shaped like `u`."""
        return sum(self._state_terms(u, drive.force, goal, step, before), self.effort(drive))

    def total(self, fields: list[Tensor], drive: Drive, goal: Tensor) -> Tensor:
        """The sum of those costs over an episode's last steps, (batch,), in fewer operations.

        `drive` has a time axis after the batch, and `fields` has one more entry than that.
        """
        total, forces = self.effort(drive).flatten(1).sum(1), drive.force.unbind(1)
        first = self.actuation.plant.step_count - len(forces)
        for k, force in enumerate(forces):
            for term in self._state_terms(fields[k + 1], force, goal, first + k, fields[k]):
                total = total + term.flatten(1).sum(1)
        return total

    def effort(self, drive: Drive) -> Tensor:
        """Shaped like the force. An effort that belongs to no cell is shared by all."""
        force = drive.force
        squares: Any = force * force if self._charges_force else 0
        shared = drive.boundary_actions if self._charges_force else drive.actions
        if shared is not None:
            whole = shared.square().sum(-1)
            size = force.numel() // whole.numel()
            squares = squares + (whole / size)[..., None].expand(*whole.shape, size).reshape(
                force.shape
            )
        return squares if self.effort_weight == 1 else self.effort_weight * squares

    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        """The cost as miss^2 . running + a' effort a per step, and miss^2 . final, in float64.

        `running` and `final` are flat fields. The penalty of a `state_limit` is left out.
        """
        if self.running_cost:
            raise UserError("lqr needs a quadratic cost, so it cannot take a running_cost")
        actuation, plant = self.actuation, self.actuation.plant
        ones = torch.ones(1, *plant.domain.field_shape, dtype=torch.float64)
        scored, effects = self.miss(0 * ones, ones).flatten(), torch.eye(actuation.size).double()
        if self._charges_force:
            small = min(1, 1e-3 * actuation.max_force)  # to stay within the bound
            force = actuation.drive(small * effects).force.flatten(1) / small
            effects = torch.cat([force, effects[:, actuation.force_size :]], 1)
        final = self.final_reward_factor / plant.dt**2
        return self.state_weight * scored, self.effort_weight * effects @ effects.T, final * scored

    def miss(self, u: Tensor, goal: Tensor) -> Tensor:
        """goal - u on the scored cells, zero elsewhere."""
        return goal - u if self.score_hidden else (goal - u) * self.sensing.seen.like(u)

    def _state_terms(
        self, u: Tensor, force: Tensor, goal: Tensor, step: int, before: Tensor | None
    ) -> list[Tensor]:
        plant, terms = self.actuation.plant, []
        last = step == plant.step_count - 1
        if last and self.final_reward_factor:
            terms.append(self.final_reward_factor / plant.dt**2 * self.miss(u, goal).square())
        if self.state_weight:
            if (held := u if self.state_cost_at == "end" else before) is None:
                raise UserError("this method cannot be used with state_cost_at = 'start'")
            terms.append(self.state_weight * self.miss(held, goal).square())
        if self.state_limit and self.limit_weight:
            free: float | Tensor = LIMIT_MARGIN * self.state_limit
            if last:  # a goal within the margin may still be reached
                free = goal.abs().clamp(LIMIT_MARGIN * self.state_limit, 0.99 * self.state_limit)
            terms.append(self.limit_weight / plant.dt**2 * torch.relu(u.abs() - free).square())
        if name := self.running_cost:
            shape = (len(u), *plant.domain.cells)
            own = call_own(f"the running_cost {name}", name, shape, u, force, goal, step)
            terms.append(own if u.ndim == 2 else own[..., None].expand_as(u) / 2)
        return terms
