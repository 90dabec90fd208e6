import errno
import json
import os
import re
import shutil
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DATA, TINY, TINY_TASK, as_flags, run_python
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from burgers_rl import BurgersTraining, Cases, ExperimentFolder, Task, UserError, evaluate, train
from burgers_rl.api.training import build_trainer
from burgers_rl.experiment import checkpoint
from burgers_rl.rollouts import recording


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def damage(path):
    content = bytearray(Path(path).read_bytes())
    content[-100] ^= 1
    Path(path).write_bytes(content)


def test_a_run_describes_itself_without_pickles(run):
    record = json.loads((run / "run.json").read_text())
    assert record["burgers_rl_format"] == 2
    assert record["versions"]["torch"] == version("torch")
    assert tomllib.loads((run / "config.toml").read_text()) == record["config"]
    for path, content in contents(run).items():
        if path.suffix != ".safetensors":
            assert not content.startswith((b"\x80", b"PK")), path
            continue
        with safe_open(path, "pt") as file:  # a pickle could hide as text, or as a tensor of bytes
            assert file.metadata().keys() == {"format", "tree", "crc32"}
            assert not re.search(r'[^"]{200}', file.metadata()["tree"].replace("\\", '"')), path
            kinds = {file.get_tensor(name).dtype for name in file.keys()}  # noqa: SIM118
            assert kinds <= {torch.float32, torch.int64}, path
    train("again", run / "config.toml", progress=False)
    assert (
        ExperimentFolder("again").policy()["val_cost"] == ExperimentFolder(run).policy()["val_cost"]
    )


@pytest.mark.parametrize("algo", ["ppo", "stock-ppo", "dynamics"])
def test_the_best_checkpoint_gives_its_logged_score_with_its_own_widths(algo):
    keys = TINY | {"widths": [5, 3, 7], "steps_per_rollout": 4, "learning_rate": 0.05}
    rows = train("run", keys, algo=algo, steps=96, progress=False).rows
    best, latest = (
        evaluate("run", range="100:108", checkpoint=c)[0].cost for c in ("best", "latest")
    )
    assert best == pytest.approx(min(row["val_cost"] for row in rows), rel=1e-6)
    assert latest == pytest.approx(rows[-1]["val_cost"], rel=1e-6)


def test_reading_writes_nothing_and_works_while_a_trainer_holds_the_run(cli, run):
    with ExperimentFolder(run).locked():
        before = contents(run)
        cli("evaluate", run, "--range", "0:2")
        assert len(BurgersTraining(run).get_val_set_forces_data()[2]) == 5
        assert "another trainer" in cli("train", run, "--steps", 9999, status=2)
        assert contents(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 4], "seed (0 vs 4)"),
        (["--algo", "ppo"], "algo ('diffphys' vs 'ppo')"),
        (["--set", "viscosity=0.002"], "viscosity (0.003 vs 0.002)"),
        (["--data", "fixed-set"], "data differs"),
    ],
)
def test_contradicting_a_run_is_refused(cli, run, flags, message):
    before = contents(run)
    assert message in cli("train", run, "--steps", 9999, *flags, status=2)
    assert contents(run) == before


def test_an_edited_config_may_change_only_the_budget(cli, run):
    path = run / "config.toml"
    path.write_text(path.read_text().replace("steps = 1024", "steps = 1152"))
    assert "1,152 steps" in cli("train", run)
    path.write_text(path.read_text().replace("dt = 0.03", "dt = 0.02"))
    assert "dt (0.03 vs 0.02)" in cli("train", run, status=2)


def test_data_may_move_but_not_change(cli):
    task = Task.from_dict(TINY_TASK)
    Cases.draw(task, 120).save("x.npz")
    train("run", TINY, data_path="x.npz", steps=16, progress=False)
    os.rename("x.npz", "y.npz")
    cli("train", "run", "--steps", 32, "--data", "y.npz")
    Cases.draw(task, 120, seed=1).save("y.npz", force=True)
    assert "data differs" in cli("train", "run", "--steps", 48, status=2)


def test_a_folder_that_is_not_a_run_is_left_alone(cli):
    Path("thesis").mkdir()
    Path("thesis/config.toml").write_text("mine = 1")
    assert "is not a run" in cli("train", "thesis", status=2)
    assert os.listdir("thesis") == ["config.toml"]


def test_a_refused_start_leaves_no_folder(cli):
    for flags in (["--set", "n_envs=0"], ["--data", "none.npz"], ["--set", "start_from=none"]):
        cli("train", "new", *flags, status=2)
        assert not Path("new").exists()


def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, caplog):
    folder = ExperimentFolder(run)
    whole, best = folder.policy("latest")["weights"], evaluate(run, range="0:3")[0].cost
    damage(run / "best.safetensors")
    assert evaluate(run, range="0:3")[0].cost == best
    damage(run / "latest.safetensors")
    train(run, progress=False)
    assert "latest.safetensors is damaged" in caplog.text
    torch.testing.assert_close(folder.policy("latest")["weights"], whole, rtol=0, atol=0)
    for name in ("latest", "previous"):
        (run / f"{name}.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged.*start_from"):
        train(run, steps=9999)
    assert evaluate(run, range="0:3")[0].cost == best


def test_a_full_disk_keeps_the_last_good_state(cli, run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(run)
    trainer = build_trainer(run, {"steps": 1280})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        trainer.train(watch=lambda progress: patch.setattr(os, "fsync", full))
    assert contents(run).keys() == before.keys()
    assert ExperimentFolder(run).state()["steps"] == 1024
    assert "1,280 steps" in cli("train", run)


@pytest.mark.parametrize("algo", ["ppo", "diffphys", "stock-ppo"])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(algo):
    trainer = build_trainer("run", TINY | {"algo": algo, "steps": 160, "steps_per_rollout": 4})

    def poison(progress):
        if progress.steps == 32:
            for weight in trainer.learner.controller().parameters():
                weight.register_hook(lambda gradient: gradient * np.nan)

    with pytest.raises(UserError, match="stopped at step 32.*non-finite.*last good checkpoint"):
        trainer.train(save_every=1, watch=poison)
    assert ExperimentFolder("run").state()["steps"] == 32
    assert train("run", progress=False).steps == 160


def test_a_newer_format_is_refused(cli, run):
    path = run / "run.json"
    path.write_text(path.read_text().replace('format": 2', 'format": 3'))
    assert "upgrade" in cli("evaluate", run, status=2)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.needs("minari")
def test_each_format_still_opens_whole(version):
    shutil.copytree(DATA / f"format{version}", "old")
    expected = json.loads(Path("old/expected.json").read_text())
    scores = evaluate("old/run", "ground-truth", data="old/cases.npz")
    assert [score.cost_ratio for score in scores] == pytest.approx(expected["ratios"], rel=1e-4)
    assert recording.load("old/recording").rewards.sum().item() == pytest.approx(expected["return"])
    rows = ExperimentFolder("old/run").rows()
    assert train("old/run", steps=96, progress=False).rows[:-1] == rows


def test_training_leaves_the_callers_generators_and_threads_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_num_threads()
    train("run", TINY, steps=16, threads=2, progress=False)
    evaluate("run", range="0:1")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])
    assert torch.get_num_threads() == before[2]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


def nested(inner):
    keys = st.text(max_size=6) | st.integers() | st.sampled_from(["tensor", "dict"])
    return st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=3)


@given(st.recursive(LEAVES, nested, max_leaves=8))
def test_any_state_survives_a_checkpoint(value):
    arrays = {0: torch.arange(6.0).view(2, 3).T, "0": np.arange(3), "none": torch.zeros(0)}
    Path("state").write_bytes(checkpoint.dumps({"value": value, "arrays": arrays}))
    state = checkpoint.load(Path("state"))
    assert state["value"] == value
    torch.testing.assert_close(state["arrays"], arrays)


@pytest.mark.filterwarnings("error::UserWarning")
def test_export_runs_without_the_package(cli, run):
    cli("export", run)
    assert "--force" in cli("export", run, status=2)
    cli("train", "grid", "--steps", 0, *as_flags(TINY | {"cells": [5, 6], "actuators": 2}))
    cli("export", "grid")
    from burgers_rl import load_policy

    for name in ("run", "grid"):
        policy = load_policy(name)
        obs = np.float32(np.random.default_rng(0).random((7, *policy.task.observation_shape)))
        np.savez(name, obs=obs, actions=policy.predict(obs)[0])
    run_python(
        "import sys; sys.modules['burgers_rl'] = None\n"
        "import numpy as np, torch\n"
        "for name in ('run', 'grid'):\n"
        "    program, data = torch.export.load(name + '.pt2').module(), np.load(name + '.npz')\n"
        "    for n in (1, 7):\n"
        "        actions = program(torch.tensor(data['obs'][:n]))\n"
        "        np.testing.assert_allclose(actions, data['actions'][:n], atol=1e-3)\n"
    )
