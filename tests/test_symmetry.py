import numpy as np
import pytest
import torch

from burgers_rl import UserError, evaluate, load_policy, train
from burgers_rl.api.training import build_trainer
from burgers_rl.experiment.config import Config

QUICK = {"step_count": 4, "n_envs": 2, "val_range": "100:102", "progress": False}


def reflected(x):
    return -x.flip(1) if x.ndim == 2 else -x.flip(1, 2)


def swapped(x):
    return x.transpose(1, 2).flip(3)


def asymmetry(policy, mirror):
    """Relative to the force's size."""
    task, generator = policy.task, torch.Generator().manual_seed(0)
    u, goal = torch.randn(2, 3, *task.field_shape, generator=generator)
    with torch.no_grad():
        one, other = (
            policy.act(task.observe(m(u), m(goal), 1)).view_as(u) for m in (torch.clone, mirror)
        )
    return float((mirror(one) - other).abs().max() / one.abs().max())


@pytest.mark.parametrize("algo", ["diffphys", "ppo"])
@pytest.mark.parametrize(
    ("keys", "mirrors"),
    [
        ({"cells": 16, "widths": [5, 8]}, [reflected]),
        ({"cells": 16, "network": "unet", "symmetric": True}, [reflected]),
        ({"cells": [8, 8], "boundary": "periodic"}, [reflected, swapped]),
        ({"cells": [8, 4]}, [reflected]),
    ],
)
def test_a_trained_policy_answers_a_mirrored_case_with_the_mirrored_force(
    tmp_path, algo, keys, mirrors
):
    train(tmp_path / "tied", algo=algo, steps=64, **keys, **QUICK)
    train(tmp_path / "free", algo=algo, steps=64, **keys | {"symmetric": False}, **QUICK)
    tied, free = (load_policy(tmp_path / name, checkpoint="latest") for name in ("tied", "free"))
    assert all(asymmetry(tied, m) < 1e-5 and asymmetry(free, m) > 1e-3 for m in mirrors)
    assert "mirror symmetry" in tied.uses
    assert "mirror symmetry" not in free.uses


@pytest.mark.parametrize("algo", ["sac", "td3", "bc", "gail"])
def test_other_learners_by_default_train_equivariant_actor(algo):
    keys = {"teacher": "nudging", "demonstrations": 4} if algo in ("bc", "gail") else {}
    train("run", algo=algo, cells=16, steps=32, **keys, **QUICK)
    policy = load_policy("run", checkpoint="latest")
    assert asymmetry(policy, reflected) < 1e-5
    assert "mirror symmetry" in policy.uses


def test_the_critic_values_a_mirrored_state_alike(tmp_path):
    learner = build_trainer(tmp_path, {"cells": [8, 8], "step_count": 4, "n_envs": 4}).learner
    for seed in range(3):
        learner.advance(1, np.random.default_rng(seed))
    u, goal = torch.randn(2, 3, 8, 8, 2)
    plain, *others = (
        learner.critic(learner.task.observe(m(u), m(goal), 1)).sum(1)
        for m in (torch.clone, reflected, swapped)
    )
    for values in others:
        torch.testing.assert_close(values, plain, rtol=1e-5, atol=0)


def lopsided(u, force, goal, step, task):
    return u.clamp(min=0).square()


@pytest.mark.parametrize(
    "keys",
    [
        {"unforced_cells": ["0:8"]},
        {"hidden_cells": ["0:8"]},
        {"running_cost": f"{__name__}:lopsided"},
        {"network": "mlp"},
    ],
)
def test_symmetry_is_the_default_only_where_it_is_sure(keys):
    assert Config.from_dict({}).settings.symmetric
    assert not Config.from_dict(keys).settings.symmetric


@pytest.mark.parametrize("keys", [{"algo": "dynamics"}, {"network": "mlp"}])
def test_symmetry_is_refused_where_it_has_no_effect(tmp_path, keys):
    with pytest.raises(UserError, match="symmetric has no effect"):
        train(tmp_path, symmetric=True, steps=0, **keys, **QUICK)


def test_start_from_keeps_symmetry_only_if_both_the_weights_and_the_task_have_it(tmp_path):
    tied, free = tmp_path / "tied", tmp_path / "free"
    train(tied, algo="diffphys", steps=8, **QUICK)
    train(free, algo="diffphys", steps=8, symmetric=False, **QUICK)
    with pytest.raises(UserError, match="is not symmetric"):
        train(tmp_path / "refused", start_from=free, symmetric=True, steps=0, **QUICK)
    masked = {"start_from": tied, "unforced_cells": ["0:8"]}
    for k, keys in enumerate([{"start_from": tied}, {"start_from": free}, masked]):
        train(tmp_path / str(k), steps=0, **keys, **QUICK)
        [score] = evaluate(tmp_path / str(k), range="0:1")
        assert ("mirror symmetry" in score.uses.partition(";")[0]) == (k == 0)
