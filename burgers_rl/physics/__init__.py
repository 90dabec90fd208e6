"""Burgers' equation, u_t + (u . grad) u = viscosity * laplace(u) + f, in one or two dimensions.

A field is shaped (batch, cells) in 1D and (batch, nx, ny, 2) in 2D, where component 0 moves
along the first cell axis. Any consistent units will do.
"""

from burgers_rl.physics.domain import Domain
from burgers_rl.physics.equation import Physics, step

__all__ = ["Domain", "Physics", "step"]
