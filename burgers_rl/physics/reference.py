"""The book's scheme, which is phiflow's: explicit diffusion, semi-Lagrangian advection, force."""

from torch import Tensor

from burgers_rl.physics.scheme import Scheme, Setting
from burgers_rl.physics.stencils import neighbour_sum, sample_shifted, speeds, to_field, to_planes


class Reference(Scheme):
    def step(self, u: Tensor, force: Tensor, physics: Setting) -> Tensor:
        if u.ndim == 2:
            return _advect(_diffuse(u, physics), physics).add(force, alpha=physics.dt)
        moved = _advect(_diffuse(to_planes(u), physics), physics)
        return to_field(moved).add(force, alpha=physics.dt)


def _diffuse(u: Tensor, physics: Setting) -> Tensor:
    spread, substeps = physics.usual_viscosity * physics.dt, physics.diffusion_substeps
    rates = [spread / dx**2 / substeps for dx in physics.spacing]
    for _ in range(substeps):
        new = u * (1 - 2 * sum(rates))
        for dim, rate in enumerate(rates, -len(rates)):
            new.add_(neighbour_sum(u, dim, physics.domain), alpha=rate)
        u = new
    return u


def _advect(u: Tensor, physics: Setting) -> Tensor:
    shifts = [v * (-physics.dt / dx) for v, dx in zip(speeds(u), physics.spacing, strict=True)]
    return sample_shifted(u, shifts, physics.domain)
