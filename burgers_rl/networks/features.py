"""What the networks read from an observation, and the skip that their outputs steer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from burgers_rl.networks.symmetry import Swap, chain, pairs, places, scalars, vector
from burgers_rl.physics.stencils import neighbours, to_planes
from burgers_rl.task import Task
from burgers_rl.task.scales import Scales


class Reading(NamedTuple):
    inputs: Tensor  # (inputs, batch * cells)
    fields: Tensor  # (rank, terms, batch, *cells)
    skip: Tensor  # (rank, batch, *cells)
    left: Tensor  # (batch,), the steps left

    def mix(self, outputs: Tensor) -> Tensor:
        """The force, as planes, that a network's outputs (rank * terms, batch * cells) ask for."""
        return self.skip + (outputs.view_as(self.fields) * self.fields).sum(1)


def _asinh(x: Tensor) -> Tensor:
    """torch's own goes through the values one by one, but has the cheaper gradient."""
    if x.requires_grad or torch.compiler.is_compiling():  # ONNX has Asinh, and no copysign
        return x.asinh()
    # Under torch.func this is differentiated too. With x.abs(), the derivative at 0 would be 0.
    sign = x.new_ones(()).copysign(x)
    return (x * x).add_(1).sqrt_().addcmul(x, sign).log_().mul_(sign)


class Features(nn.Module):
    """Per-cell inputs, and the few fields that a network's output mixes, cell by cell.

    The first field is g = (goal - u) / (time left), the force that would reach the goal if
    nothing moved. The others are 1, u and the differences to u's neighbours, which let the last
    steps cancel the flow precisely. The skip grows from g / 2 to g at the last step, since
    the flow does part of the work while there is time. The solver is never called.
    Inputs are divided by `scales`, and the fields are forces, so the weights have no units.
    """

    def __init__(self, task: Task, scales: Scales) -> None:
        super().__init__()
        self.task, self.scales, rank = task, scales, task.domain.rank
        position = torch.tensor(2 * task.points() - 1, dtype=torch.float32).movedim(-1, 0)
        self.position: Tensor
        self.register_buffer("position", position[:, None].contiguous(), persistent=False)
        per_unit = position.new_tensor([1 / scales.field] * 3 + [1]).view(4, *[1] * (rank + 1))
        self.per_unit: Tensor
        self.register_buffer("per_unit", per_unit, persistent=False)
        self.inputs = 5 * rank + 2
        self.terms = 3 + 2 * rank
        self.outputs = self.terms * rank

    def mirrored(self, mirror: np.ndarray) -> tuple[Swap, Swap]:
        """What a mirror does to the inputs, and to the outputs that mix the fields."""
        v, rank = vector(mirror), len(mirror)
        inputs = chain(pairs(v, scalars(4)), v, scalars(2))
        sides = places(np.kron(np.eye(rank), [[-1], [1]]), mirror)
        outputs = pairs(Swap(v.source, np.ones(rank)), chain(scalars(3), sides))
        outputs.sign[1 :: self.terms] = v.sign  # the other fields are mirrored by themselves
        return inputs, outputs

    def forward(self, obs: Tensor, push: Tensor | None = None) -> Reading:
        """`push` is added to the state; to its differences, only the scheme's `force_lead`."""
        task, domain, scales = self.task, self.task.domain, self.scales
        u, goal, left = task.read(obs)
        u, goal, left = to_planes(u), to_planes(goal), left.clamp(min=1)
        clock = torch.stack([left / task.step_count, left.reciprocal()])
        clock = clock.view(2, -1, *[1] * domain.rank)
        rate = clock[1] / task.dt
        pushed = u if push is None else u + to_planes(push)
        gap = goal - pushed
        pull = gap * rate
        fields = [pull, torch.full_like(goal, scales.force), u * (scales.force / scales.field)]
        middle = u if push is None else u.lerp(pushed, task.solver.force_lead)
        for dim in range(-domain.rank, 0):
            fields += [(side - middle) * (0.3 * rate) for side in neighbours(middle, dim, domain)]
        varying = torch.stack([pushed, goal, gap, _asinh(pull * (0.5 / scales.force))], 1)
        varying = (varying * self.per_unit).flatten(0, 1)
        inputs = torch.cat([varying, self.position.expand_as(u), clock.expand(2, *u.shape[1:])])
        skip = pull * (0.5 + 0.5 * clock[1])
        return Reading(inputs.flatten(1), torch.stack(fields, 1), skip, left)
