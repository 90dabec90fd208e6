"""The reference scheme, computed by phiflow itself."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from burgers_rl.base.errors import UserError
from burgers_rl.physics.scheme import Setting


def step(u: Tensor, force: Tensor, physics: Any) -> Tensor:
    """A plain function, so that an env which holds it can be pickled."""
    return stepper(physics)(u, force)


@lru_cache(maxsize=8)
def stepper(physics: Setting) -> Callable[[Tensor, Tensor], Tensor]:
    """Runs on numpy, without gradients: phiflow's 1D advection fails on torch tensors."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            from phi.field import CenteredGrid
            from phi.geom import Box
            from phi.physics import advect, diffuse
            from phiml import math
            from phiml.backend import NUMPY
    except ImportError as error:
        raise UserError("the phiflow backend needs the 'phiflow' extra") from error

    domain = physics.domain
    axes = "xy"[: domain.rank]
    dims = math.batch("b"), math.spatial(*axes), math.channel(vector=tuple(axes))
    box = Box(**dict.fromkeys(axes, domain.length))
    outside = math.extrapolation.PERIODIC if domain.periodic else 0

    def advance(u: Tensor, force: Tensor) -> Tensor:
        values = u.detach().cpu().numpy().reshape(-1, *domain.cells, domain.rank)
        with NUMPY, math.precision(8 * values.itemsize):
            v = CenteredGrid(math.wrap(values, *dims), outside, box)
            v = diffuse.explicit(v, physics.usual_viscosity, physics.dt, physics.diffusion_substeps)
            v = advect.semi_lagrangian(v, v, physics.dt)
            moved = v.values.native(("b", *axes, "vector"))
        return torch.tensor(moved).to(u).reshape(u.shape) + physics.dt * force

    return advance
