"""The default scheme against exact solutions, and its kernel against its definition."""

import math

import numpy as np
import pytest
import torch
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st

from burgers_rl import Cases, Domain, Task, UserError, step
from burgers_rl.physics import Physics
from burgers_rl.physics.boundaries import SIDE_KEYS

DT, VISCOSITY = 0.1, 0.05


def simulate_steps(task, u, force=0.0, step_count=5):
    u = torch.as_tensor(u)[None]
    for _ in range(step_count):
        u = step(u, torch.as_tensor(force).expand_as(u), task)
    return u[0].numpy()


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_final_state_default_task_matches_resolved_flow():
    with np.load(DATA / "resolved_flow.npz") as flow:
        end = Cases(flow["initial"], flow["final"]).end(flow["force"])
        assert np.median(compute_relative_errors(end, flow["final"])) < 0.022


def test_response_to_white_noise_force_matches_fine_grid():
    cases, responses = Cases.draw(Task(), 40), []
    force = np.random.default_rng(0).normal(size=cases.goal.shape).astype(np.float32)
    for refine in (1, 16):
        start = Cases(cases.goal, cases.goal, task=Task(step_count=1, refine=refine))
        responses.append(start.end(force) - start.end(0 * force))
    assert np.median(compute_relative_errors(*responses)) < 0.18


@pytest.mark.parametrize(("boundary", "wavenumber"), [("periodic", 2 * np.pi), ("zero", np.pi)])
@pytest.mark.parametrize("ndim", [1, 2])
def test_cole_hopf_at_fixed_dt_converges_at_second_order(boundary, wavenumber, ndim):
    """u = -2 viscosity grad(phi) / phi. In 2D only the periodic phi meets the boundary rule."""

    def compute_exact(x, time):
        decay = math.exp(-ndim * VISCOSITY * wavenumber**2 * time)
        cos, sin = np.cos(wavenumber * x), np.sin(wavenumber * x)
        gradient = sin * cos[..., ::-1] if ndim == 2 else sin
        return (
            2 * VISCOSITY * wavenumber * decay * gradient / (1.5 + decay * cos.prod(-1)[..., None])
        )

    errors = []
    for count in (32, 64):
        length = 2 if ndim == 2 and boundary == "zero" else 1  # one period of the longer wave
        domain = Domain((count,) * ndim, length, "periodic" if length == 2 else boundary)
        task = Task(domain, dt=DT, viscosity=VISCOSITY)
        start, end = (
            compute_exact(length * task.points(), time).reshape(task.field_shape)
            for time in (0, 0.5)
        )
        errors.append(np.abs(simulate_steps(task, start) - end).mean())
    assert math.log2(errors[0] / errors[1]) > 1.8
    assert errors[1] < 1e-3


def test_unit_sine_at_coarse_control_interval_matches_cole_hopf():
    """The manual's HDF5 recipe. phi = heat kernel * exp(-integral(u0) / (2 viscosity))."""
    task = Task(cells=64, boundary="periodic", viscosity=0.01, dt=DT, step_count=10)
    faces, y = np.linspace(0, 1, 65)[:, None], np.linspace(-2, 3, 5001)
    phi = np.exp((np.cos(2 * np.pi * y) / (2 * np.pi) - (faces - y) ** 2 / 2) / 0.02).sum(1)
    exact = -0.02 * 64 * np.diff(np.log(phi))  # cell means at t = 1
    start = -64 * np.diff(np.cos(2 * np.pi * faces[:, 0])) / (2 * np.pi)
    assert (
        compute_relative_errors(simulate_steps(task, start, step_count=10)[None], exact[None])
        < 0.01
    )


def make_side(kind, value, normal_derivative):
    if kind == "robin":
        return {"type": kind, "coefficient": 3, "value": normal_derivative + 3 * value}
    return {"type": kind, "value": value if kind == "dirichlet" else normal_derivative}


@pytest.mark.parametrize("kind", ["dirichlet", "neumann", "robin"])
@pytest.mark.parametrize("axis", [None, 0, 1], ids=["1d", "2d-x", "2d-y"])
def test_forced_steady_flow_with_inflow_and_outflow_converges_at_second_order(kind, axis):
    """Both components vary along `axis` alone, and the other two sides have zero gradient."""

    def compute_profile(x):
        """Value, first and second derivative; the normal component first."""
        phase = 4 * np.asarray(x)[..., None] + [0.5, 2]
        return [0.6, -0.2] + 0.3 * np.sin(phase), 1.2 * np.cos(phase), -4.8 * np.sin(phase)

    def select_components(array):
        return array[..., 0] if axis is None else array[..., ::-1] if axis else array

    sides = {} if axis is None else dict.fromkeys(SIDE_KEYS, {"type": "neumann"})  # noqa: RUF024
    for end in (0, 1):
        value, slope, _ = map(select_components, compute_profile(end))
        side = make_side(kind, value, (2 * end - 1) * slope)
        sides[SIDE_KEYS[2 * (axis or 0) + end]] = side | {"value": side["value"].tolist()}
    errors = []
    for count in (64, 128):
        cells = {None: (count,), 0: (count, 3), 1: (3, count)}[axis]
        task = Task(cells=cells, dt=DT, viscosity=VISCOSITY, **sides)
        u, slope, curvature = compute_profile(task.points()[..., axis or 0])
        force = select_components(u[..., :1] * slope - VISCOSITY * curvature).copy()
        u = select_components(u).copy()
        errors.append(np.abs(simulate_steps(task, u, force) - u).mean())
    assert math.log2(errors[0] / errors[1]) > 1.8
    assert errors[1] < 2e-4


def test_inviscid_inflow_makes_shock_at_rankine_hugoniot_speed():
    task = Task(cells=200, dt=DT, viscosity=0, left_boundary={"value": 1})
    end = simulate_steps(task, np.zeros(200), step_count=8)
    assert end.mean() == pytest.approx(0.5 * 0.8, abs=1e-9)
    assert task.axes()[0][end > 0.5].max() == pytest.approx(0.4, abs=0.005)


def test_zero_gradient_outflow_leaves_uniform_flow_unchanged():
    task = Task(left_boundary={"value": 0.7}, right_boundary={"type": "neumann"})
    np.testing.assert_allclose(simulate_steps(task, np.full(32, 0.7)), 0.7, atol=1e-14)


def test_steep_neumann_inflow_takes_enough_substeps():
    keys = {"dt": DT, "left_boundary": {"type": "neumann", "value": 20}}
    chosen, many = (
        simulate_steps(Task(**keys, diffusion_substeps=count), np.ones(32), step_count=1)
        for count in (1, 2000)
    )
    assert many.max() > 5
    np.testing.assert_allclose(chosen, many, atol=0.03 * many.max())


SIDES = st.sampled_from(
    [
        None,
        {"value": 1.5},
        {"type": "neumann"},
        {"type": "neumann", "value": -2},
        {"type": "robin", "coefficient": 4, "value": 1},
    ]
)


@st.composite
def sample_problem(draw):
    cells = draw(st.lists(st.integers(2, 9), min_size=1, max_size=2))
    domain = Domain(cells, draw(st.floats(0.5, 3)), draw(st.sampled_from(["zero", "periodic"])))
    keys = () if domain.periodic else SIDE_KEYS[: 2 * len(cells)]
    physics = Physics(domain, 0.1, 0.02, **{key: draw(SIDES) for key in keys})
    rng, batch = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([1, 400]))
    u, force = torch.tensor(rng.normal(size=(2, batch, *domain.field_shape)))
    u[1::7] *= 3  # more substeps
    u[2::7], force[2::7] = 0.5, 0  # ties in the limiter
    values = torch.tensor(rng.normal(size=(batch, 2 * len(cells), len(cells))))
    viscosity = torch.tensor(rng.choice([0.0, 0.05], batch)) if draw(st.booleans()) else None
    return physics, u, force, values * (not domain.periodic), viscosity


@given(sample_problem())
def test_kernel_equals_definition_in_value_and_gradient(problem):
    physics, *inputs, viscosity = problem
    u, force, values = (x.requires_grad_() for x in inputs)
    actual = physics.solver.step(u, force, physics, values, viscosity)
    expected = physics.solver.integrate_in_torch(u, force, physics, values, viscosity)
    assert "Kernel" in actual.grad_fn.name()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
    tracked, weights = inputs[: 3 - physics.domain.periodic], expected.detach().cos()
    gradients = (torch.autograd.grad(end, tracked, weights) for end in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


@pytest.mark.parametrize("cells", [(8,), (4, 5)])
@pytest.mark.parametrize("bad_value", [math.nan, math.inf])
def test_non_finite_case_leaves_other_cases_and_their_gradients_unchanged(cells, bad_value):
    task, results = Task(cells=cells), []
    for value in (0.0, bad_value):
        u = torch.tensor(np.random.default_rng(0).normal(size=(5, *task.field_shape)))
        u[1, 0], u[1, -1] = value, value
        end = step(u.requires_grad_(), torch.zeros_like(u), task)
        results.append(torch.stack([end, *torch.autograd.grad(end.sum(), u)], 1))
    assert not results[1][1].isfinite().all()
    assert torch.equal(results[0][[0, 2, 3, 4]], results[1][[0, 2, 3, 4]])


def test_too_many_substeps_raises():
    with pytest.raises(UserError, match="substeps; the limit is 100,000"):
        step(torch.full((1, 32), 1e6), torch.zeros(1, 32), Task())
    with pytest.raises(UserError, match="substeps; the limit is 100,000"):
        Task(cells=1024, viscosity=10)
