import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv2d, pad

from burgers_rl import Task
from burgers_rl.networks.actor import Actor
from burgers_rl.networks.layers import UNet
from burgers_rl.networks.optimiser import Optimiser
from burgers_rl.networks.wiring import Layer, Reach, in_torch, run


def stirred(module):
    """The first weights of the outputs are near zero, and would hide what comes before them."""
    torch.manual_seed(0)
    for p in module.parameters():
        p.data.normal_(0, len(p) ** -0.5)
    return module


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=2).map(tuple),
    st.lists(st.integers(1, 35), min_size=1, max_size=3).map(tuple),
    st.tuples(st.integers(1, 18), st.integers(1, 18), st.integers(1, 3)),
    st.booleans(),
    st.booleans(),
)
def test_the_kernels_agree_with_torch_in_values_and_gradients(cells, widths, sizes, periodic, deep):
    inputs, outputs, batch = sizes
    net = stirred(UNet(inputs, outputs, widths, cells, periodic, deep)).encoder
    x = torch.randn(inputs, batch * math.prod(cells), requires_grad=True)
    [ours], [theirs] = net(x), in_torch(net.wiring, x, net.weights())
    slope = torch.randn_like(ours)
    both = [[y, *torch.autograd.grad(y, [x, *net.weights()], slope)] for y in (ours, theirs)]
    for a, b in zip(*both, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * (1 + b.abs().max().item()))


@pytest.mark.parametrize(("periodic", "mode"), [(True, "circular"), (False, "replicate")])
def test_a_layer_is_a_convolution(periodic, mode):
    x, weight, bias = torch.randn(3, 2, 4, 5), torch.randn(3, 3, 3, 7), torch.randn(7)
    layer = Layer(0, Reach((4, 5), (4, 5), (-1, 0, 1), periodic), linear=True)
    [ours] = run((layer,), x.flatten(1), [weight.flatten(0, 2), bias])
    padded = pad(x.transpose(0, 1), (1, 1, 1, 1), mode)
    theirs = conv2d(padded, weight.permute(3, 2, 0, 1), bias).transpose(0, 1).flatten(1)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_inputs_of_the_wrong_shape_never_reach_the_kernels():
    net = UNet(2, 1, (4,), (8,), False)
    for shape in ((3, 8), (2, 12)):
        with pytest.raises(ValueError, match="do not fit"):
            net(torch.zeros(shape))


@pytest.mark.parametrize("cells", [9, [4, 5]])
@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_the_features_are_the_same_with_and_without_gradients(cells, size):
    task = Task.from_dict({"cells": cells})
    torch.manual_seed(0)
    obs, features = size * torch.randn(3, *task.observation_shape), Actor(task, (4,)).net.features
    obs[..., -1] = 0.5
    plain, tracked = features(obs).inputs, features(obs.clone().requires_grad_()).inputs
    torch.testing.assert_close(plain, tracked, rtol=1e-5, atol=1e-6)


def test_second_derivatives_work_with_tables_that_were_cached_in_inference_mode():
    net, x = stirred(UNet(1, 1, (3, 3), (13,), False)).encoder, torch.randn(1, 13)
    with torch.inference_mode():
        in_torch(net.wiring, x, net.weights())
    x.requires_grad_()
    curvatures = []
    for [y] in (net(x), in_torch(net.wiring, x, net.weights())):
        [slope] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        curvatures += torch.autograd.grad(slope.square().sum(), x)
    assert curvatures[0].abs().max() > 1e-4
    torch.testing.assert_close(*curvatures)


def descended(optimiser, loss, steps):
    for k in range(steps):
        optimiser.descend(loss(), 0.2 * (1 - k / steps))
    return loss().item()


def test_without_soap_the_optimiser_is_adam_with_a_warm_up():
    torch.manual_seed(0)
    ours = torch.randn(3, 2, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    optimiser, adam = Optimiser([ours], "adam"), torch.optim.Adam([theirs], betas=(0.9, 0.99))
    for k in range(1, 15):
        optimiser.descend(ours.square().sum(), 0.01)
        adam.param_groups[0]["lr"], theirs.grad = 0.01 * min(1, k / 10), 2 * theirs.detach()
        adam.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((6, 4), torch.float), ((6, 2, 3), torch.cfloat), ((6, 3000), torch.float)],
    ids=["matrix", "complex", "wide"],
)
def test_soap_beats_adam_in_a_tilted_valley(shape, dtype):
    torch.manual_seed(0)
    tilt = (torch.logspace(0, -2, 6)[:, None] * torch.linalg.qr(torch.randn(6, 6))[0]).to(dtype)
    start, ends = torch.randn(shape, dtype=dtype), {}
    for method in ("soap", "adam"):
        x = start.clone().requires_grad_()
        optimiser = Optimiser([x], method, refresh=5)
        ends[method] = descended(
            optimiser, lambda x=x: (tilt @ x.flatten(1)).abs().square().sum(), 150
        )
        assert all(len(side) <= 12 for frame in optimiser.frames for side in frame)
    assert ends["soap"] < 0.1 * ends["adam"]


def test_a_spike_in_the_gradient_is_clipped_to_twice_the_recent_norm():
    x = torch.zeros(1, requires_grad=True)
    optimiser = Optimiser([x])
    for slope in (1, 1000):
        optimiser.descend(slope * x.sum(), 0.1)
    assert optimiser.mean.item() == pytest.approx(0.9 * 0.1 + 0.1 * 2)
