"""The built-in networks under torch's other interfaces: default dtype, ONNX and derivatives."""

import numpy as np
import pytest
import torch
from conftest import TINY_TASK
from test_pairwise import LEARNER_KEYS, SMALL_LEARNER, RecurrentNetwork
from torch import func
from torch.autograd import gradcheck, gradgradcheck

from burgers_rl import Task, evaluate, export, load_policy, train
from burgers_rl.learners import BUILT_IN
from burgers_rl.networks.actor import NETWORKS, Actor, rows

GRIDS = {"1d": 7, "2d": [5, 4]}


def get_task_keys(network, cells=8):
    return TINY_TASK | {"cells": cells} | ({"sensors": 2} if network == "pointnet" else {})


def train_briefly(run, algo, network=None, cells=8, **keys):
    keys |= {key: value for key, value in SMALL_LEARNER.items() if key in LEARNER_KEYS[algo]}
    keys |= get_task_keys(network, cells) | ({"network": network} if network else {})
    keys |= {"teacher": "nudging"} if "teacher" in LEARNER_KEYS[algo] else {}
    if callable(network):
        del keys["widths"]
    return train(run, keys, algo=algo, steps=32, val_range="100:102", progress=False)


def make_observations(task, count, step=1):
    generator = torch.Generator().manual_seed(step)
    u, goal = torch.randn(2, count, *task.field_shape, generator=generator, dtype=torch.float32)
    u[0] = goal[0]  # the features are computed piecewise around a zero error
    return task.observe(u, goal, step)


@pytest.fixture
def compute_in_both_dtypes():
    def compute(function):
        expected = function("float32")
        torch.set_default_dtype(torch.float64)
        actual = function("float64")
        assert torch.get_default_dtype() == torch.float64
        return actual, expected

    yield compute
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("algo", "network"),
    [*((algo, None) for algo in BUILT_IN), *(("ppo", x) for x in (*NETWORKS, RecurrentNetwork))],
)
def test_train_default_dtype_float64_gives_same_policy(algo, network, compute_in_both_dtypes):
    def compute_costs(run):
        train_briefly(run, algo, network)
        [score] = evaluate(run, checkpoint="latest", range="0:2", trust=[RecurrentNetwork])
        return score.per_case["cost"]

    np.testing.assert_array_equal(*compute_in_both_dtypes(compute_costs))


def test_pretrained_default_dtype_float64_gives_same_results(compute_in_both_dtypes):
    obs = make_observations(Task(), 3)

    def compute_results(name):
        program = torch.export.load(export("pretrained", f"{name}.pt2")).module()
        actions = load_policy("pretrained").act(obs.to(torch.get_default_dtype()))
        return evaluate("pretrained", range="0:2")[0].cost, program(obs), actions

    torch.testing.assert_close(*compute_in_both_dtypes(compute_results), rtol=0, atol=0)


@pytest.mark.needs("onnxruntime")
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_export_converted_to_onnx_gives_same_actions(network, grid):
    import onnxruntime

    # The second grid also has the other boundary condition and actuation.
    keys = {"boundary": "periodic", "actuators": 2} if grid == "2d" else {}
    train_briefly("run", "diffphys", network, GRIDS[grid], learning_rate=0.3, **keys)
    program = torch.export.load(export("run", checkpoint="latest"))
    model = torch.onnx.export(program, verbose=False, optimize=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    policy = load_policy("run", "latest")
    memory = [np.ones((3, policy.memory_size), np.float32)] * policy.has_memory
    for step in range(2):
        obs = make_observations(policy.task, 3, step)
        names = [node.name for node in session.get_inputs()]
        actions, *memory = session.run(None, dict(zip(names, [obs.numpy(), *memory], strict=True)))
        expected = policy.task.bounded(policy.act(obs))
        torch.testing.assert_close(torch.tensor(actions), expected, rtol=1e-4, atol=1e-4)


def build_policy_function(network, grid, dtype):
    """A scalar function of the state and the first weight matrix, and its arguments.

    It applies the actor twice, so the second input depends on the weights, as in a rollout.
    """
    task = Task(**get_task_keys(network, GRIDS[grid]))
    torch.manual_seed(0)
    actor = Actor(task, (2, 2), network=network)
    for parameter in actor.parameters():  # the initial output layer is nearly zero
        parameter.data.normal_(0, 0.5 * len(parameter) ** -0.5)
    actor = actor.to(dtype)
    name, weight = next(actor.named_parameters())
    state, goal = torch.randn(2, 1, *task.field_shape).to(dtype)
    state[:, 0] = goal[:, 0]

    def compute_loss(u, weight):
        for step in range(2):
            inputs = rows(actor.net, task.observe(u, goal, step)[:, None])[:, 0]
            u = u + task.dt * task.force(func.functional_call(actor, {name: weight}, inputs))
        return u.square().sum()

    return compute_loss, (state, weight.detach())


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_actor_float64_passes_gradcheck_and_gradgradcheck(network, grid):
    compute_loss, inputs = build_policy_function(network, grid, torch.float64)
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(compute_loss, inputs, fast_mode=True)
    assert gradgradcheck(compute_loss, inputs, fast_mode=True)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_actor_float32_hessian_vector_product_matches_float64(network, grid):
    products = []
    for dtype in (torch.float32, torch.float64):
        compute_loss, inputs = build_policy_function(network, grid, dtype)
        products.append(torch.autograd.functional.hvp(compute_loss, inputs, inputs)[1])
    torch.testing.assert_close(*products, rtol=1e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_actor_under_torch_func_matches_autograd(network, grid):
    compute_loss, (u, weight) = build_policy_function(network, grid, torch.float32)
    gradient = torch.autograd.functional.jacobian(compute_loss, (u, weight))
    for transform in (func.grad, func.jacrev, func.jacfwd):
        actual = transform(compute_loss, argnums=(0, 1))(u, weight)
        torch.testing.assert_close(actual, gradient, rtol=1e-3, atol=1e-4)
    _, product = torch.autograd.functional.vhp(lambda x: compute_loss(x, weight), u, u)
    actual = torch.tensordot(func.hessian(compute_loss)(u, weight), u, u.ndim)
    torch.testing.assert_close(actual, product, rtol=1e-3, atol=1e-4)
    states = torch.stack([u, 2 * u])
    expected = torch.stack([compute_loss(x, weight) for x in states])
    torch.testing.assert_close(func.vmap(compute_loss, (0, None))(states, weight), expected)
