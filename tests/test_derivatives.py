"""Every scheme has every derivative, through the public `step`."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import functional

from burgers_rl import Task, step

OPEN_SIDES = {
    "left_boundary": {"type": "robin", "coefficient": 2, "value": 1},
    "right_boundary": {"type": "neumann", "value": 0.3},
}
TASK_KEYS = {
    "muscl": {"cells": 6, **OPEN_SIDES},
    "muscl-2d": {"cells": (3, 4), **OPEN_SIDES},
    "conservative": {"cells": 6, "scheme": "conservative"},
    "conservative-2d": {"cells": (3, 4), "scheme": "conservative"},
    "reference": {"cells": 6, "scheme": "reference"},
    "reference-2d": {"cells": (3, 4), "scheme": "reference"},
    "central": {"cells": 6, "scheme": "central", "viscosity": 0.2},
    "central-periodic": {"cells": 6, "scheme": "central", "viscosity": 0.2, "boundary": "periodic"},
    "spectral": {"cells": 6, "scheme": "spectral", "boundary": "periodic"},
    "high-order": {"cells": 6, "scheme": "high-order", "boundary": "periodic"},
    "high-order-2d": {"cells": (3, 4), "scheme": "high-order", "boundary": "periodic"},
}


@pytest.fixture(params=TASK_KEYS)
def problem(request):
    task = Task(**{"dt": 0.05, "viscosity": 0.02} | TASK_KEYS[request.param])
    u, force = torch.tensor(np.random.default_rng(1).normal(size=(2, 2, *task.field_shape)))
    u[0] *= 3  # takes more substeps than the other case
    return task, u, force


def compute_loss(u, force, task):
    """The force depends on the state, as under a policy."""
    return step(u, force + u.sin(), task).pow(3).sum()


def test_step_passes_gradcheck_and_gradgradcheck(problem):
    task, *inputs = problem
    inputs, advance = [x.requires_grad_() for x in inputs], partial(step, physics=task)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(advance, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(advance, inputs, **options)


def test_hessian_vector_product_matches_finite_differences(problem):
    task, u, force = problem
    loss, direction = partial(compute_loss, force=force, task=task), u.cos()
    above, below = (functional.jacobian(loss, u + h * direction) for h in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    torch.testing.assert_close(
        functional.hvp(loss, u, direction)[1], expected, rtol=1e-5, atol=1e-5
    )
    _, forward_over_reverse = func.jvp(func.grad(loss), (u,), (direction,))
    torch.testing.assert_close(forward_over_reverse, expected, rtol=1e-5, atol=1e-5)


def test_torch_func_transforms_match_autograd(problem):
    task, u, force = problem
    advance = partial(step, physics=task)
    expected = functional.jacobian(advance, (u, force))
    torch.testing.assert_close(func.jacrev(advance, (0, 1))(u, force), expected)
    torch.testing.assert_close(func.jacfwd(advance, (0, 1))(u, force), expected)
    per_case = func.vmap(func.grad(compute_loss), (0, 0, None))(u[:, None], force[:, None], task)
    torch.testing.assert_close(per_case[:, 0], func.grad(compute_loss)(u, force, task))
    over_forces = func.vmap(advance, (None, 0))(u, torch.stack([force, -force]))
    torch.testing.assert_close(over_forces[1], advance(u, -force))


def test_vmap_over_another_argument_keeps_gradient(problem):
    task, u, force = problem
    u.requires_grad_()
    scaled = func.vmap(lambda scale: scale * step(u, force, task))(torch.tensor([1.0, 2.0]))
    gradients = (torch.autograd.grad(x.sum(), u) for x in (scaled, 3 * step(u, force, task)))
    torch.testing.assert_close(*gradients)


def test_step_in_float32_matches_float64(problem):
    task, u, force = problem
    single = step(u.float(), force.float(), task)
    torch.testing.assert_close(single, step(u, force, task).float(), rtol=1e-5, atol=1e-5)


def test_nested_transforms_leave_no_tensor_behind_in_task(problem):
    task, u, force = problem
    hessian = func.hessian(partial(compute_loss, force=force, task=task))
    torch.testing.assert_close(hessian(u), hessian(u))
    assert deepcopy(task) == task
