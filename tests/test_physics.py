import math
from functools import partial

import numpy as np
import pytest
import torch
from conftest import DATA, skip_without
from hypothesis import given
from hypothesis import strategies as st

from burgers_rl import Domain, UserError, step
from burgers_rl.physics import Physics, phiflow

SCHEMES = ["reference", "conservative", "muscl", "central"]


def evolve(u, physics, steps):
    u = torch.as_tensor(u)[None]
    for _ in range(steps):
        u = step(u, torch.zeros_like(u), physics)
    return u[0].numpy()


@pytest.mark.parametrize("backend", ["torch", "phiflow"])
@pytest.mark.parametrize(
    ("name", "cells", "substeps"),
    [("smooth_32", 32, 1), ("rough_32", 32, 1), ("smooth_128", 128, 4)],
)
def test_matches_phiflow_1(backend, name, cells, substeps):
    if backend == "phiflow":
        skip_without("phi")
    with np.load(DATA / "phiflow1_steps.npz") as file:
        before, force, after = (
            torch.tensor(file[f"{name}_{x}"]) for x in ("before", "force", "after")
        )
    physics = Physics(Domain((cells,)), diffusion_substeps=substeps, scheme="reference")
    advance = partial(step, physics=physics) if backend == "torch" else phiflow.stepper(physics)
    assert (advance(before, force) - after).abs().max() < 1e-5


@pytest.mark.parametrize("boundary", ["zero", "periodic"])
@pytest.mark.parametrize("cells", [(13,), (7, 10)])
@pytest.mark.needs("phi")
def test_backends_agree_on_any_grid(cells, boundary):
    physics = Physics(Domain(cells, 1.7, boundary), 0.2, 0.02, 2, "reference")
    u, force = torch.tensor(
        np.random.default_rng(0).normal(size=(2, 3, *physics.domain.field_shape))
    )
    assert (phiflow.stepper(physics)(u, force) - step(u, force, physics)).abs().max() < 1e-6


@pytest.mark.parametrize(("cells", "needed"), [((128,), 3), ((64, 64), 2), ((1024,), 189)])
def test_unstable_diffusion_is_refused_with_the_remedy(cells, needed):
    for substeps in (1, needed - 1):
        with pytest.raises(UserError, match=f"diffusion_substeps to {needed} "):
            Physics(Domain(cells), diffusion_substeps=substeps, scheme="conservative")
    physics = Physics(Domain(cells), scheme="conservative")
    assert physics.diffusion_substeps == needed
    rough = np.random.default_rng(0).uniform(-1, 1, physics.domain.field_shape)
    assert np.abs(evolve(rough, physics, 10)).max() <= 1


def cole_hopf(x, t, viscosity):
    """-2 viscosity phi_x / phi, where phi = 1.5 + cos(2 pi x) decays under the heat equation."""
    k = 2 * np.pi
    decay = np.exp(-viscosity * k**2 * t)
    return 2 * viscosity * k * decay * np.sin(k * x) / (1.5 + decay * np.cos(k * x))


def cole_hopf_error(scheme, n):
    # The conservative scheme splits diffusion from advection, so its dt must fall as dx^2.
    steps, viscosity = n * n // 64 if scheme == "conservative" else n // 4, 0.05
    dt = 0.25 / steps
    substeps = math.ceil(viscosity * dt * n**2 / 0.25)
    physics = Physics(Domain((n,), 1, "periodic"), dt, viscosity, substeps, scheme)
    x = physics.axes()[0]
    end = evolve(cole_hopf(x, 0, viscosity), physics, steps)
    return np.abs(end - cole_hopf(x, 0.25, viscosity)).mean()


@pytest.mark.parametrize(
    ("scheme", "order"), [("reference", 1), ("conservative", 2), ("central", 2)]
)
def test_order_of_convergence_against_cole_hopf(scheme, order):
    coarse, fine = (cole_hopf_error(scheme, n) for n in (128, 256))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)
    assert fine < 2e-3


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_small_sine_decays_at_the_exact_rate(scheme):
    physics = Physics(Domain((64,), 2, "periodic"), 0.02, 0.05, 8, scheme)
    wave = 1e-6 * np.sin(2 * np.pi * physics.axes()[0])
    exact = wave * math.exp(-0.05 * np.pi**2)
    assert np.abs(evolve(wave, physics, 50) - exact).max() < 5e-4 * 1e-6


def shock_position(scheme):
    physics = Physics(Domain((200,)), dt=0.01, viscosity=0, scheme=scheme)
    x = physics.axes()[0]
    end = evolve(np.where(x < 0.6, 1.0, 0.0), physics, 40)
    return x[end > 0.5].max()


def test_shock_speed_is_right_under_finite_volume_schemes_only():
    for scheme in ("muscl", "conservative"):
        assert shock_position(scheme) == pytest.approx(0.6 + 0.5 * 0.4, abs=0.005)
    assert shock_position("reference") == pytest.approx(0.6, abs=0.005)  # the shock stands still


@pytest.mark.parametrize("scheme", ["muscl", "conservative"])
def test_finite_volume_scheme_conserves_mean_and_keeps_range(scheme):
    physics = Physics(Domain((33,), 1, "periodic"), scheme=scheme)
    start = np.random.default_rng(0).uniform(-1, 4, 33)
    end = evolve(start, physics, 5)
    assert end.mean() == pytest.approx(start.mean(), abs=1e-12)
    assert start.min() <= end.min() < end.max() <= start.max()


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("scheme", ["muscl", "conservative"])
def test_finite_volume_scheme_matches_exponax(rank, scheme):
    import exponax

    n, steps = 64, 20
    physics = Physics(Domain((n,) * rank, 1, "periodic"), 0.01, 0.02, 8, scheme)
    angle = 2 * np.pi * physics.points()
    start = np.float32(0.3 + 0.7 * np.sin(angle) + 0.3 * np.cos(angle[..., ::-1]))
    spectral = exponax.stepper.Burgers(rank, 1.0, n, 0.001, diffusivity=0.02)
    theirs = np.moveaxis(exponax.repeat(spectral, 10 * steps)(np.moveaxis(start, -1, 0)), 0, -1)
    ours = evolve(start.reshape(physics.domain.field_shape), physics, steps).reshape(start.shape)
    assert np.abs(theirs - start).mean() > 0.2
    assert np.abs(ours - theirs).mean() < 0.005


@st.composite
def flows(draw):
    cells = draw(st.lists(st.integers(2, 12), min_size=1, max_size=2))
    domain = Domain(cells, draw(st.floats(0.5, 3)), draw(st.sampled_from(["zero", "periodic"])))
    scheme = draw(st.sampled_from(SCHEMES[: 5 - len(cells)]))
    viscosity = 0.1 if scheme == "central" else 0.003  # which that scheme would not resolve
    physics = Physics(domain, viscosity=viscosity, diffusion_substeps=8, scheme=scheme)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    u, force = torch.tensor(rng.normal(size=(2, 3, *domain.field_shape)))
    u[0] *= 5  # needs more substeps than the others
    return physics, u, force


@given(flows())
def test_mirror_symmetry(flow):
    physics, u, force = flow

    def mirror(field):
        return -field.flip(list(range(1, physics.domain.rank + 1)))

    torch.testing.assert_close(
        step(mirror(u), mirror(force), physics), mirror(step(u, force, physics))
    )


@given(flows(), st.sampled_from([0, 1, 3]))
def test_conservative_advection_stays_within_each_components_range(flow, drift):
    physics, u, _ = flow
    u = (u + drift).round()  # sharp steps and exact zeros are the hard part
    moved = step(u, 0 * u, Physics(physics.domain, viscosity=0, scheme="conservative"))
    before, after = (x.reshape(3, physics.domain.size, -1).mT for x in (u, moved))
    if not physics.domain.periodic:
        before = torch.nn.functional.pad(before, (0, 1))
    assert (after.amax(-1) <= before.amax(-1) + 1e-12).all()
    assert (after.amin(-1) >= before.amin(-1) - 1e-12).all()


@given(flows())
def test_cases_are_independent_and_inputs_untouched(flow):
    physics, u, force = flow
    before = u.clone(), force.clone()
    together = step(u, force, physics)
    alone = torch.cat([step(u[k : k + 1], force[k : k + 1], physics) for k in range(3)])
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-13)
    assert torch.equal(u, before[0])
    assert torch.equal(force, before[1])


@pytest.mark.parametrize("scheme", SCHEMES[:3])
def test_a_flow_along_one_axis_is_the_same_in_two_dimensions(scheme):
    line, plane = (Physics(Domain(cells, 1, "periodic"), scheme=scheme) for cells in [(9,), (5, 9)])
    u = np.random.default_rng(0).normal(size=9)
    field = np.stack([np.zeros((5, 9)), np.tile(u, (5, 1))], -1)
    np.testing.assert_allclose(evolve(field, plane, 3)[2, :, 1], evolve(u, line, 3), atol=1e-12)


@pytest.mark.parametrize("boundary", ["zero", "periodic"])
@pytest.mark.parametrize(
    ("scheme", "cells"), [(s, (6,)) for s in SCHEMES] + [(s, (3, 4)) for s in SCHEMES[:3]]
)
def test_gradients_match_finite_differences(scheme, cells, boundary):
    physics = Physics(Domain(cells, 1, boundary), 0.1, 0.02, 3, scheme)
    arrays = np.random.default_rng(1).normal(size=(2, 2, *physics.domain.field_shape))
    u, force = (torch.tensor(array, requires_grad=True) for array in arrays)
    assert torch.autograd.gradcheck(lambda u, f: step(step(u, f, physics), f, physics), (u, force))
    flat = torch.zeros_like(u, requires_grad=True)
    assert torch.autograd.grad(step(flat, force, physics).sum(), flat)[0].isfinite().all()


def test_the_central_scheme_matches_the_benchmarks_own_euler_steps():
    physics = Physics(Domain((128,)), 0.1, 0.01, 50, "central")
    x, dx = np.arange(130) / 129, 1 / 129
    u = 2 * np.exp(-0.5 * ((x - 0.3) / 0.1) ** 2) - np.exp(-0.5 * ((x - 0.7) / 0.08) ** 2)
    u[[0, -1]], force = 0, np.sin(7 * x[1:-1])
    ours = step(torch.tensor(u[None, 1:-1]), torch.tensor(force[None]), physics)[0].numpy()
    for _ in range(1000):
        flux = (u[2:] ** 2 - u[:-2] ** 2) / (4 * dx)
        u[1:-1] += 1e-4 * (0.01 * np.diff(u, 2) / dx**2 - flux + force)
    assert np.mean((ours - u[1:-1]) ** 2) < 1e-6


@pytest.mark.parametrize("n", [24, 25])
def test_the_spectral_scheme_is_exact_on_a_smooth_flow_and_has_its_gradient(n):
    physics = Physics(Domain((n,), 1, "periodic"), 0.05, 0.05, 4, "spectral")
    x = physics.axes()[0]
    end = evolve(cole_hopf(x, 0, 0.05), physics, 5)
    assert np.abs(end - cole_hopf(x, 0.25, 0.05)).max() < 1e-5
    u, force = (torch.tensor(np.outer([k, 5], np.sin(6 * x)), requires_grad=True) for k in (1, 2))
    assert torch.autograd.gradcheck(partial(step, physics=physics), (u, force), fast_mode=True)
    torch.testing.assert_close(step(u, force, physics)[:1], step(u[:1], force[:1], physics))


@pytest.mark.parametrize("scheme", ["muscl", "central", "high-order"])
def test_a_compiled_step_refuses_a_state_that_it_would_read_past(scheme):
    physics = Physics(Domain(boundary="periodic"), scheme=scheme)
    with pytest.raises(UserError, match=r"batch of \(32,\)"):
        step(torch.zeros(2, 16), torch.zeros(2, 16), physics)


def high_order(cells, dt=0.03, viscosity=0.02, substeps=0):
    return Physics(Domain(cells, 1, "periodic"), dt, viscosity, substeps, "high-order")


def test_the_high_order_scheme_converges_at_the_eighth_order():
    errors = []
    for n in (48, 96):
        physics = high_order((n,), 0.25, 0.05, 2000)
        x = physics.axes()[0]
        errors.append(np.abs(evolve(cole_hopf(x, 0, 0.05), physics, 1) - cole_hopf(x, 0.25, 0.05)))
    assert math.log2(errors[0].mean() / errors[1].mean()) == pytest.approx(8, abs=0.3)


def test_the_high_order_scheme_matches_an_exact_flow_in_two_dimensions():
    physics = high_order((32, 40), 0.05, 0.05)
    x, y = np.moveaxis(2 * np.pi * physics.points(), -1, 0)

    def exact(t):
        """Cole-Hopf, from phi = 1.5 + cos(2 pi x) cos(2 pi y)."""
        decay = math.exp(-0.05 * 8 * np.pi**2 * t)
        slopes = np.stack([np.sin(x) * np.cos(y), np.cos(x) * np.sin(y)], -1)
        return 0.2 * np.pi * decay * slopes / (1.5 + decay * np.cos(x) * np.cos(y))[..., None]

    assert np.abs(evolve(exact(0), physics, 4) - exact(0.2)).max() < 2e-5


def test_the_high_order_scheme_feels_the_force_throughout_the_step():
    physics = high_order((32,), 0.1, 0.05, 8)
    force = torch.tensor(1e-6 * np.sin(2 * np.pi * physics.axes()[0]))[None]
    rate = 0.05 * (2 * np.pi) ** 2
    exact = force * -math.expm1(-0.1 * rate) / rate
    torch.testing.assert_close(step(0 * force, force, physics), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("cells", [(3,), (11,), (5, 6)])
def test_the_high_order_scheme_has_its_gradient_and_keeps_cases_apart(cells):
    physics = high_order(cells, 0.1, 0.05)
    arrays = np.random.default_rng(1).normal(size=(2, 2, *physics.domain.field_shape))
    arrays[0, 0] += 8  # needs more substeps than the other
    u, force = (torch.tensor(array, requires_grad=True) for array in arrays)
    assert torch.autograd.gradcheck(partial(step, physics=physics), (u, force))
    assert torch.equal(step(u, force, physics)[1:], step(u[1:], force[1:], physics))


def test_the_high_order_scheme_keeps_the_mean_and_the_energy_through_a_shock():
    physics = high_order((64,), 0.002, 0)
    start = 0.2 + np.sin(2 * np.pi * physics.axes()[0])
    end = evolve(start, physics, 200)
    assert end.mean() == pytest.approx(0.2, abs=1e-12)
    assert (end**2).mean() == pytest.approx((start**2).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "cells", "boundary"),
    [
        ("central", (9,), "zero"),
        ("central", (9,), "periodic"),
        ("high-order", (9,), "periodic"),
        ("high-order", (3, 10), "periodic"),
    ],
)
@given(seed=st.integers(0, 2**32))
def test_kernel_equals_definition_in_value_and_gradient(scheme, cells, boundary, seed):
    physics = Physics(Domain(cells, 1, boundary), 0.05, 0.2, scheme=scheme)
    inputs = torch.tensor(
        np.random.default_rng(seed).normal(size=(2, 3, *physics.domain.field_shape))
    )
    inputs[0, 0] += 8  # needs more substeps than the others
    u, force = inputs.requires_grad_()
    ends = step(u, force, physics), physics.solver.integrate_in_torch(u, force, physics, None, None)
    torch.testing.assert_close(*ends, rtol=0, atol=1e-12)
    gradients = (torch.autograd.grad(end.sin().sum(), inputs) for end in ends)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(5))
def test_central_scheme_with_under_resolved_growth_raises(seed):
    physics, rng = Physics(scheme="central"), np.random.default_rng(seed)
    u, peaks = torch.zeros(1, 32, dtype=torch.float64), []
    with pytest.raises(UserError, match="'central' is under-resolved on 32 cells"):  # noqa: PT012
        for force in torch.tensor(rng.uniform(-64, 64, (32, 1, 32))):
            u = step(u, force, physics)
            peaks.append(u.abs().max())
    assert max(peaks) < 16
