"""The user's own cost and equation, and the trust that a stored run needs to load them."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, TINY_TASK, as_flags

from burgers_rl import BurgersEnv, Cases, Task, UserError, evaluate, load_policy, rollout, train
from burgers_rl.rollouts.references import Zero

CODE = """
def cost(u, force, goal, step):
    return (step + 1) * u.square() + force.abs()

def decay(u, force, task):
    return u * (1 - task.dt) + task.dt * force
"""


@pytest.fixture
def theirs(monkeypatch):
    Path("theirs.py").write_text(CODE)
    yield
    sys.modules.pop("theirs", None)


@pytest.mark.parametrize("cells", [8, [3, 4]])
def test_a_running_cost_is_added_at_every_step(cells):
    def cost(u, force, goal, step):
        each = (step + 1) * (u - goal).square() + force
        u.zero_()  # on its own copy
        return each.reshape(len(u), *task.domain.cells, -1).sum(-1)

    plain = Task(**TINY_TASK | {"cells": cells})
    task, cases = plain.changed({"running_cost": cost}), Cases.draw(plain, 3)
    base, run = (
        rollout(t, cases, lambda obs: np.ones((3, task.action_size))) for t in (plain, task)
    )
    misses = task.total((base.states[:, 1:] - base.goal[:, None]).square())
    added = misses * torch.arange(1, 5) + task.action_size
    torch.testing.assert_close(run.rewards, base.rewards - added)
    assert torch.equal(run.states, base.states)


@pytest.mark.usefixtures("theirs")
@pytest.mark.parametrize("key", ["running_cost=theirs:cost", "scheme=theirs:decay"])
@pytest.mark.needs("minari")
def test_own_code_works_throughout_but_a_stored_name_needs_trust(cli, key):
    cli("train", "run", "--algo", "diffphys", "--steps", 1600, "--set", key, *as_flags(TINY))
    cli("generate", "x.npz", "--count", 3, "--set", key, *as_flags(TINY_TASK))
    del sys.modules["theirs"]
    commands = [
        "train run --steps 1616",
        "evaluate run --range 0:2",
        "evaluate zero --data x.npz",
        "render run --out x.gif",
        "compare run --range 0:2 --out report",
        "record run --count 2 --out r-v0",
    ]
    for command in commands:
        assert "--trust theirs" in cli(*command.split(), "--trust", "others", status=2)
    with pytest.raises(UserError, match="--trust theirs"):
        rollout(load_policy("run").task, Cases.load("x.npz"), Zero)
    stored = Cases.load("x.npz")
    with pytest.raises(UserError, match="--trust theirs"):  # passing it on vouches for nothing
        train("again", stored.task, algo="diffphys", steps=16)
    with pytest.raises(UserError, match="--trust theirs"):
        evaluate("mpc", data=stored, task=stored.task)
    assert "theirs" not in sys.modules
    assert evaluate("zero", data=stored, trust=["theirs"])[0].cost > 0
    assert train("more", stored.task, steps=1, trust="theirs", progress=False).steps
    for command in commands:
        cli(*command.split(), "--trust", "theirs")
    assert BurgersEnv(1, task=load_policy("run", trust=["theirs"]).task).reset().shape == (1, 8, 3)
    names = ("optimal", "mpc", "run", "nudging")
    scores = json.loads(cli("evaluate", *names, "--range", "0:8", "--json", "--trust", "theirs"))
    optimal, mpc, run, nudging = (score["cost"] for score in scores)
    assert optimal == pytest.approx(mpc, rel=0.02)
    assert optimal < min(run, nudging)


def test_own_scheme_is_the_plant_and_meets_the_finer_grid():
    def decay(u, force, task):
        seen.add((task.domain.cells, task.dt))
        return u * (1 - task.dt) + task.dt * force

    seen, task = set(), Task(**TINY_TASK, scheme=decay, refine=2)
    run = rollout(task, Cases(np.arange(8.0), np.zeros(8), task=task), Zero)
    np.testing.assert_allclose(run.states[0, -1], np.arange(8) * 0.95**8, atol=1e-5)
    assert seen == {((16,), 0.05)}


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("scheme", lambda u, f, task: u[:, 1:], r"shape \(\d+, 8\), not \(\d+, 7\)"),
        ("scheme", lambda u, f, task: np.zeros(u.shape), "not a ndarray"),
        ("scheme", lambda u, f, task: u / 0, "NaN or an infinity"),
        ("scheme", lambda u, f, task: u.detach() + f, "gives no gradients"),
        ("scheme", lambda u, f: u, "failed.*TypeError"),
        ("running_cost", lambda u, f, goal, step: u.sum(1), r"shape \(\d+, 8\)"),
        ("running_cost", lambda u, f, goal, step: (u - 99).log(), "NaN or an infinity"),
        ("running_cost", lambda u, f, goal, step: (u > 0).float(), "gives no gradients"),
    ],
)
def test_a_mistake_in_own_code_gets_one_message(key, function, message):
    with pytest.raises(UserError, match=f"the {key} .*{message}"):
        train("run", TINY, algo="diffphys", steps=16, progress=False, **{key: function})
    with pytest.raises(UserError, match=f"the {key} .*{message}"):
        evaluate("optimal", task=Task(**TINY_TASK, **{key: function}), range="0:2")


def test_a_scheme_without_gradients_serves_the_methods_that_need_none():
    def through_numpy(u, force, task):
        return torch.tensor(np.roll(u.numpy(), 1, 1)) + task.dt * force

    best = train("run", TINY, scheme=through_numpy, steps=16, progress=False).best
    [score] = evaluate("run", trust=[through_numpy], range="100:108")
    assert score.cost == pytest.approx(best["val_cost"])


def test_a_cost_that_is_negative_or_holds_float32_can_be_solved():
    mix = torch.eye(8)
    task = Task(**TINY_TASK, running_cost=lambda u, f, goal, step: (u @ mix) ** 2 - 99)
    [score] = evaluate("nudging", task=task, range="0:2", solve=True)
    assert (score.cost_ratio, score.no_ratio) == (None, "some best-known costs are negative")


def test_objects_that_share_a_name_stay_apart():
    def cost(weight, u, force, goal, step):
        return weight * torch.ones_like(u)

    tasks = [Task(**TINY_TASK, running_cost=functools.partial(cost, w)) for w in (1, 2)]
    rest = Cases(np.zeros(8), np.zeros(8), task=tasks[0])
    assert tasks[0] != tasks[1]
    assert [rollout(task, rest, Zero).cost.item() for task in tasks] == [32, 64]


def test_trusting_a_module_does_not_reach_what_it_imports(cli):
    Path("helper.py").write_text("import os")
    record = json.dumps({"format": 2, "task": {"running_cost": "helper:os.system"}})
    np.savez("x.npz", initial=np.zeros(32), goal=np.zeros(32), task=record)
    error = cli("evaluate", "zero", "--data", "x.npz", "--trust", "helper", status=2)
    assert "leads into the module os" in error


def test_a_task_subclass_is_refused():
    with pytest.raises(UserError, match="cannot be subclassed.*running_cost"):
        type("Mine", (Task,), {})


@pytest.mark.parametrize(
    "keys",
    [{}, {"boundary": "periodic"}, {"cells": [5, 4]}, {"scheme": "central"}, {"task": "book"}],
)
@pytest.mark.parametrize("refine", [2, 3])
def test_a_finer_plant_starts_smooth_with_the_cases_means(keys, refine):
    from burgers_rl.task.simulator import Simulator

    task = Task(**TINY_TASK | keys, refine=refine)
    simulator, u = Simulator(task), torch.tensor(Cases.draw(task, 3).initial)
    smooth, blocky = simulator.start(u), simulator.spread(u)
    assert smooth.shape[1:] == task.fine.field_shape
    torch.testing.assert_close(simulator.view(smooth), u, atol=1e-5, rtol=0)
    assert smooth.diff(2, dim=1).square().mean() < 0.85 * blocky.diff(2, dim=1).square().mean()


def test_any_run_is_scored_on_a_finer_plant_and_trains_on_one(cli):
    train("coarse", TINY, steps=16, progress=False)
    [usual], [finer] = (evaluate("coarse", overrides={"refine": k}, range="0:4") for k in (1, 4))
    assert usual.cost != finer.cost
    rows = train("fine", TINY, refine=4, algo="diffphys", steps=800, progress=False).rows
    assert rows[-1]["val_cost"] < 0.5 * rows[0]["val_cost"]
    Cases.draw(Task(**TINY_TASK), 110).save("x.npz")
    assert train("own", TINY, data_path="x.npz", refine=2, steps=16, progress=False).steps == 16
    assert "with refine = 64, cells is 2,048" in cli(
        "evaluate", "zero", "--set", "refine=64", status=2
    )
