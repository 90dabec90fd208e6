"""These need a GPU, and are skipped without one."""

import pytest
import torch
from conftest import TINY
from test_derivatives import TASK_KEYS

from burgers_rl import Task, evaluate, load_policy, step, train
from burgers_rl.learners import BUILT_IN, find

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def costs(target, **options):
    return [evaluate(target, range="0:4", device=d, **options)[0].cost for d in ("cpu", "cuda")]


@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_learner_moves_between_the_gpu_and_the_cpu(algo):
    keys = {"teacher": "nudging", "demonstrations": 8} if find(algo).default_teacher else {}
    first = train("run", TINY, algo=algo, steps=1, device="cuda", progress=False, **keys).steps
    second = train("run", steps=first + 1, progress=False).steps
    assert train("run", steps=second + 1, device="cuda", progress=False).steps > second > first
    on_cpu, on_gpu = costs("run")
    assert on_gpu == pytest.approx(on_cpu, rel=2e-2 if algo == "dynamics" else 1e-3)


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
@pytest.mark.parametrize("task", ["2d", "book", "boundary", "sensors", "noisy", "controlgym-64"])
def test_each_kind_of_task_trains_on_the_gpu(task, algo):
    keys = {"step_count": 4, "n_envs": 2, "val_range": "100:102", "steps": 16, "progress": False}
    rows = train("run", task=task, algo=algo, device="cuda", **keys).rows
    assert rows[-1]["val_cost"] != rows[0]["val_cost"]
    assert next(load_policy("run", device="cuda").parameters()).is_cuda
    on_cpu, on_gpu = costs("run")
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


@pytest.mark.parametrize(
    "target", ["pretrained", "ground-truth", "nudging", "lqr", "mpc", "optimal"]
)
def test_built_in_targets_score_alike_on_the_gpu(target):
    on_cpu, on_gpu = costs(target)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-2)


@pytest.mark.parametrize("keys", TASK_KEYS.values(), ids=TASK_KEYS)
def test_step_and_gradient_on_gpu_match_cpu(keys):
    task, results = Task(**keys), []
    inputs = torch.randn(2, 5, *task.field_shape, generator=torch.Generator().manual_seed(0))
    for device in ("cpu", "cuda"):
        leaf = inputs.double().to(device).requires_grad_()
        end = step(*leaf, task)
        assert end.device.type == device
        results.append([x.cpu() for x in (end, *torch.autograd.grad(end.square().sum(), leaf))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
def test_controlled_noisy_boundary_trains_on_gpu(algo):
    side = {"type": "robin", "coefficient": 2, "controlled": True, "noise": 0.1}
    train("run", TINY, algo=algo, left_boundary=side, steps=16, device="cuda", progress=False)
    on_cpu, on_gpu = costs("run")
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
