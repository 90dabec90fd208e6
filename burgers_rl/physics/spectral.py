"""Fourier modes on a periodic line, stepped by ETDRK4 (Cox and Matthews, 2002).

Diffusion and the force are integrated exactly, and u^2 is taken on a grid padded by 3/2.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.constants import Constant
from burgers_rl.physics.domain import Domain
from burgers_rl.physics.scheme import Scheme, Setting
from burgers_rl.physics.substeps import get_distinct_counts, round_up_counts

COURANT = 0.7  # per substep; the method is stable up to 2.8 / pi


@lru_cache(maxsize=1024)
def _weights(domain: Domain, viscosity: float, h: float) -> Constant:
    """(7, modes) for a substep `h`: the rate per mode of u^2, then the method's six factors."""
    k = 2 * np.pi / domain.length * np.arange(domain.size // 2 + 1)
    decay = -viscosity * k**2 * h
    # The formulas cancel badly near zero; their means on a circle around it do not.
    z = decay[:, None] + np.exp(1j * np.pi * (np.arange(16) + 0.5) / 16)
    phi1 = np.expm1(z) / z
    phi2 = (phi1 - 1) / z
    phi3 = (phi2 - 0.5) / z
    sums = np.expm1(z / 2) / z, phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3, 4 * phi3 - phi2
    factors = [h * values.mean(1).real for values in sums]
    return Constant(np.stack([-0.5j * k, np.exp(decay), np.exp(decay / 2), *factors]))


class Spectral(Scheme):
    ranks, boundaries = (1,), ("periodic",)
    force_is_impulse = False

    def axes(self, domain: Domain) -> list[np.ndarray]:
        return [np.arange(n) / n for n in domain.cells]

    def stable_substeps(self, diffusion: float) -> int:
        return 1

    def step(self, u: Tensor, force: Tensor, physics: Setting) -> Tensor:
        """Each case takes the substeps that its own speed needs, `diffusion_substeps` at least."""
        n, dt = physics.domain.size, physics.dt
        fastest = u.detach().abs().amax(1).add(force.detach().abs().amax(1), alpha=dt)
        cfl = fastest * (dt / physics.spacing[0] / COURANT)
        counts = round_up_counts(cfl, physics.diffusion_substeps)
        needed = get_distinct_counts(counts)
        least, most = needed[0], needed[-1]
        which = (counts[:, None] > torch.tensor(needed, device=u.device)).sum(1)
        v, push = torch.fft.rfft(torch.stack([u, force.to(u)]), norm="forward")
        each = [_weights(physics.domain, physics.usual_viscosity, dt / c) for c in needed]
        weights = torch.stack([constant.like(v) for constant in each], 1)[:, which]
        slope, whole, half, halfway, first, middle, last = weights

        def rate(modes: Tensor) -> Tensor:
            padded = torch.fft.irfft(modes, (3 * n + 1) // 2, norm="forward")
            square = torch.fft.rfft(padded * padded, norm="forward")
            return push.addcmul(slope, square[:, : n // 2 + 1])

        for done in range(most):
            at_v, coasted = rate(v), half * v
            at_a = rate(a := coasted.addcmul(halfway, at_v))
            at_b = rate(coasted.addcmul(halfway, at_a))
            at_c = rate((half * a).addcmul(halfway, 2 * at_b - at_v))
            new = (whole * v).addcmul(first, at_v).addcmul(middle, at_a + at_b).addcmul(last, at_c)
            v = new if done < least else new.where(counts[:, None] > done, v)
        return torch.fft.irfft(v, n, norm="forward")
