"""The two controllers that every table and picture is read against."""

import torch
from torch import Tensor

from burgers_rl.rollouts.controller import Controller, Privileged
from burgers_rl.task import Cases


class Zero(Controller):
    uses = "nothing"

    def act(self, obs: Tensor) -> Tensor:
        return obs.new_zeros(len(obs), self.task.action_size)


class GroundTruth(Privileged):
    """Replays the force that made the goal."""

    uses = "the case's own force"

    def reveal(self, cases: Cases, device: torch.device) -> None:
        self._cases, self._step = cases, 0

    def act(self, obs: Tensor) -> Tensor:
        force = torch.tensor(self._cases.force_at(self._step)).to(obs)
        self._step += 1
        return self.task.actuation.replay(force)
