"""The right physics by default, named tasks, and defaults that follow the problem's units."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DATA, ROOT, TINY, TINY_TASK, as_flags

from burgers_rl import (
    BurgersEnv,
    BurgersTraining,
    Cases,
    ExperimentFolder,
    Task,
    UserError,
    evaluate,
    load_policy,
    rollout,
    train,
)
from burgers_rl.experiment.config import Config, read_config
from burgers_rl.rollouts.references import Zero
from burgers_rl.task import named
from burgers_rl.task.scales import Scales


@pytest.mark.parametrize(
    ("task", "low", "high"),
    [
        (Task(scheme="conservative"), 0.02, 0.04),
        (Task(refine=8), 0, 0.002),
        (Task.named("book"), 0.5, 0.7),
    ],
)
def test_the_error_against_the_resolved_equation(task, low, high):
    with np.load(DATA / "resolved_flow.npz") as flow:
        final = flow["final"]
        end = Cases(flow["initial"], final, task=task).end(flow["force"])
    errors = np.linalg.norm(end - final, axis=1) / np.linalg.norm(final, axis=1)
    assert low < np.median(errors) < high


@pytest.mark.parametrize("refine", [1, 3])
def test_the_default_task_keeps_a_periodic_fields_mean(refine):
    task = Task(boundary="periodic", refine=refine)
    means = rollout(task, Cases.draw(task, 5), Zero).states.mean(2)
    assert (means - means[:, :1]).abs().max() < 1e-5 < means.abs().max()


def test_all_entry_points_default_to_muscl(cli):
    cli("generate", "x.npz", "--count", 1)
    cli("train", "run", "--steps", 0, *as_flags(TINY))
    tasks = [
        Task(),
        Cases.load("x.npz").task,
        load_policy("run").task,
        load_policy("pretrained").task,
        BurgersEnv(1).task,
        BurgersTraining("class", **TINY).config.task,
        evaluate("zero", range="0:1")[0].cases.task,
    ]
    assert {task.scheme for task in tasks} == {"muscl"}


def test_keys_that_are_left_out_follow_a_change_and_given_ones_stay():
    assert Task(task="book").changed({"cells": 128}).diffusion_substeps == 3
    assert Task(diffusion_substeps=5).changed({"cells": 128}).diffusion_substeps == 5
    assert Task().changed({"dt": 0.015}).max_force == 256
    assert Task(max_force=64).changed({"dt": 0.015}).max_force == 64
    assert Task.stored(Task().to_dict()).changed({"cells": 128}) == Task(cells=128)
    assert Task(max_force=64) == Task()


def test_named_tasks_are_listed_and_take_keys_on_top(cli):
    assert [line.split()[0] for line in cli("tasks").splitlines()[1:]] == list(named.NAMES)
    assert {path.stem for path in named.FOLDER.iterdir()} == set(named.NAMES)
    Path("x.toml").write_text("task = 'sparse'\nviscosity = 0.002")
    ways = (["--task", "sparse", "--set", "viscosity=0.002"], ["--config", "x.toml"])
    for flags in ways:
        [score] = json.loads(cli("evaluate", "zero", "--range", "0:1", "--json", *flags))
        assert score["task"] == "sparse with viscosity=0.002"
    assert "did you mean 'sparse'" in cli("evaluate", "zero", "--task", "spars", status=2)


@pytest.mark.parametrize("name", named.NAMES)
@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
def test_a_named_task_brings_its_settings_by_name_or_as_an_object(name, algo):
    config = Config.from_dict({"task": name, "algo": algo})
    assert config == Config.from_dict({"task": Task.named(name), "algo": algo})
    assert config == Config.from_dict(config.to_dict())
    assert config.task.describe() == name
    tuned = {k: v for k, v in named.keys(name).items() if not isinstance(v, dict)}
    tuned |= named.keys(name).get(algo, {}) | {"algo": algo}
    assert all(np.all(config.to_dict()[key] == np.array(value)) for key, value in tuned.items())


def test_the_experiments_configs_mean_their_tasks():
    for name, meant in [
        ("paper", "book"),
        ("ppo", "default"),
        *zip(*[named.NAMES[2:9]] * 2, strict=True),
    ]:
        config = Config.from_dict(read_config(ROOT / "experiments" / f"{name}.toml"))
        assert config.task == Task.named(meant)


def test_phiflow_implies_the_books_scheme_and_is_no_part_of_the_task():
    assert Task(backend="phiflow") == Task.named("book") == Cases.load(DATA / "scenes").task
    with pytest.raises(UserError, match="no 'conservative' scheme"):
        Task(backend="phiflow", scheme="conservative")
    [score] = evaluate("ground-truth", data=DATA / "scenes")
    assert score.cases.task == Task.named("book")


@pytest.mark.needs("phi")
def test_ppo_trains_on_phiflow_and_resumes_without_it(monkeypatch):
    from burgers_rl.physics import phiflow

    calls, step = [], phiflow.step
    monkeypatch.setattr(phiflow, "step", lambda *a, **k: calls.append(1) or step(*a, **k))
    train("run", TINY, task="book", backend="phiflow", steps=16, progress=False)
    assert (before := len(calls)) > 4
    train("run", steps=32, progress=False)
    assert before < (before := len(calls))
    train("run", backend="torch", steps=48, progress=False)
    assert len(calls) == before
    with pytest.raises(UserError, match="gradients"):
        train("other", TINY, backend="phiflow", algo="diffphys", steps=16)


@pytest.mark.parametrize(
    ("scheme", "limit"), [("muscl", 1.012), ("conservative", 1.012), ("reference", 1.015)]
)
def test_pretrained_is_the_policy_of_the_task_in_force(scheme, limit):
    [score] = evaluate("pretrained", overrides={"scheme": scheme})
    assert 1 < score.cost_ratio < limit
    assert not score.transfer
    assert load_policy("pretrained", task=Task(scheme=scheme)).task == Task(scheme=scheme)


def test_pretrained_on_resolved_plant_is_within_three_percent_of_best_known_cost():
    [score] = evaluate("pretrained", refine=16)
    assert score.per_case["refined_cost"].mean() < 1.03 * score.best_cost.mean()


def test_rollout_refuses_another_tasks_policy():
    cases, policy = Cases.draw("book", 1), load_policy("pretrained")
    with pytest.raises(UserError, match="another task.*scheme.*transfer"):
        rollout("book", cases, policy)
    assert rollout("book", cases, policy, transfer=True).cost > 0
    assert rollout(Task(refine=2), cases, policy).cost > 0


@pytest.mark.parametrize(
    ("made_under", "flags", "scored_under", "has_ratio"),
    [
        ("default", [], "default", True),
        ("book", [], "book", True),
        ("book", ["--task", "book"], "book", True),
        ("book", ["--task", "default"], None, False),
        (Task(viscosity=0.01), [], None, False),
        (Task(viscosity=0.01), ["--set", "viscosity=0.01"], "default with viscosity=0.01", True),
    ],
)
def test_a_plain_files_force_is_replayed(cli, made_under, flags, scored_under, has_ratio):
    cases = Cases.draw(made_under, 3)
    np.savez("x.npz", initial=cases.initial, goal=cases.goal, force=cases.force, best_cost=[1] * 3)
    command = ["evaluate", "ground-truth", "--data", "x.npz", "--json", *flags]
    if scored_under is None:
        assert "does not lead to its goals" in cli(*command, status=2)
        return
    [score] = json.loads(cli(*command))
    assert (score["task"], score["cost_ratio"] is not None) == (scored_under, has_ratio)
    assert score["final_mse"] < 1e-10


def scaled(cases, speed, length):
    """The same problem in other units."""
    time, task = length / speed, cases.task
    keys = {"dt": task.dt * time, "length": length, "viscosity": task.viscosity * speed * length}
    return Cases(cases.initial * speed, cases.goal * speed, task=task.changed(keys))


@pytest.mark.parametrize(("speed", "length"), [(50, 1), (0.02, 1), (1, 1000), (1e-3, 1e-3)])
def test_scales_and_planners_follow_the_units(speed, length):
    cases = Cases.draw(Task(**TINY_TASK, actuators=4), 6)
    other, force = scaled(cases, speed, length), speed**2 / length
    assert Scales.of(other) == pytest.approx(np.multiply(Scales.of(cases), (speed, force)), 1e-4)
    assert other.task.max_force > 46 * force
    names = ("optimal", "mpc", "lqr", "nudging")
    for one, two in zip(evaluate(*names, data=cases), evaluate(*names, data=other), strict=True):
        assert two.cost / force**2 == pytest.approx(one.cost, rel=0.02)


def test_a_run_stores_its_scales_and_start_from_brings_them_with_the_task_and_the_uses():
    keys = TINY | {"viscosity": 0.01, "amplitude": 0.1, "algo": "diffphys"}
    train("first", keys, steps=16, progress=False)
    Path("first/latest.safetensors").unlink()
    train("second", start_from="first", steps=0, val_range="100:104", progress=False)
    first, second = (ExperimentFolder(name).config() for name in ("first", "second"))
    assert 0.05 < first["field_scale"] == second["field_scale"] < 0.15
    assert first["force_scale"] == second["force_scale"]
    [score] = evaluate("second", range="100:110")
    assert score.cases.task == load_policy("first").task
    assert "gradients" in score.uses
    assert score.seen["validated"] == 8
    train("third", TINY, task="book", start_from="first", steps=0, progress=False)
    assert load_policy("third").task == Task(task="book", **TINY_TASK)
    assert ExperimentFolder("third").config()["field_scale"] == first["field_scale"]


def test_central_scheme_on_resolving_grid_takes_more_substeps_for_large_actions():
    task = Task(scheme="central", cells=128, viscosity=0.02, diffusion_substeps=20)
    cases, rng = Cases.draw(task, 4), np.random.default_rng(0)
    run = rollout(task, cases, lambda obs: rng.uniform(-64, 64, (4, task.action_size)))
    assert 2 < run.states.abs().max() < 10
    u = run.states[:, -1].clone().requires_grad_()
    after = task.solver.step(u, run.forces[:, -1], task)
    assert torch.autograd.grad(after.sum(), u)[0].isfinite().all()


def test_a_plain_run_of_the_books_scenes_needs_no_task(cli):
    shutil.copytree(DATA / "scenes", "scenes")
    [score] = json.loads(cli("evaluate", "pretrained", "--data", "scenes", "--json"))
    assert (score["task"], score["transfer"]) == ("book", False)


@pytest.mark.parametrize("algo", ["ppo", "diffphys"])
@pytest.mark.parametrize("cells", [[512], [1024], [64, 64]])
def test_a_large_grid_gets_a_network_that_sees_it_and_batches_that_fit(algo, cells):
    config = Config.from_dict({"cells": cells, "algo": algo})
    assert 2 ** len(config.settings.widths) >= cells[0] / 2
    assert config.settings.n_envs * config.task.domain.size <= 2**16


def test_start_from_pretrained_takes_the_policy_of_the_datas_task():
    Cases.draw("book", 4).save("x.npz")
    keys = {"data_path": "x.npz", "test_range": "0:1", "val_range": "1:3", "steps": 0}
    best = train("run", keys, start_from="pretrained", progress=False).best
    assert best["val_cost"] == pytest.approx(
        evaluate("pretrained", data="x.npz", range="1:3")[0].cost
    )


def test_a_policy_that_was_rebuilt_for_another_task_is_marked():
    assert evaluate(load_policy("pretrained", task="sparse"), range="0:1")[0].transfer


def test_a_named_task_takes_changes_that_leave_its_own_keys_idle_and_keeps_its_settings():
    assert Task(task="controlgym", actuators=0).action_size == 256
    assert Task.stored(Task(task="safe", viscosity=0.005).to_dict()).name == "safe"


def test_equal_tasks_have_equal_plants():
    assert Task(refine=8).fine == Task(refine=8, diffusion_substeps=1).fine
    assert Task(refine=8, diffusion_substeps=2).fine.diffusion_substeps == 16
