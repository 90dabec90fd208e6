import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, TINY, TINY_TASK

from burgers_rl import Cases, Task, UserError, evaluate, train
from burgers_rl.experiment.config import Config
from burgers_rl.experiment.data import RunData


@pytest.fixture(scope="module")
def cases():
    return replace(Cases.draw("book", 4), identity=None)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda a: a.astype(np.float64),
        lambda a: a[..., None],
        np.asfortranarray,
        lambda a: a.astype(">f4"),
    ],
)
def test_arrays_as_people_save_them(cases, reshape):
    np.savez_compressed("x.npz", **{k: reshape(v) for k, v in cases.arrays().items()})
    for name, array in Cases.load("x.npz").arrays().items():
        np.testing.assert_array_equal(array, cases.arrays()[name])


@pytest.mark.parametrize("index", [np.s_[0], np.s_[0, :, None]])
def test_a_single_case(cases, index):
    np.savez("x.npz", **{k: v[index] for k, v in cases.arrays().items()}, best_cost=2.0)
    [score] = evaluate("ground-truth", data="x.npz")
    assert score.cost == pytest.approx(evaluate("ground-truth", data=cases[0])[0].cost)
    assert score.cost_ratio == pytest.approx(score.cost / 2)


GOOD = np.zeros((3, 32))
WITH_NAN = np.where(np.arange(3)[:, None] == 2, np.nan, GOOD)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"initial": GOOD}, "no 'goal'"),
        ({"initial": GOOD, "goal": WITH_NAN}, "'goal' holds a NaN or an infinity in case 2"),
        ({"initial": GOOD + 1e300, "goal": GOOD}, "'initial' holds a NaN or an infinity"),
        ({"initial": GOOD, "goal": GOOD[:2]}, r"'goal' has shape \(2, 32\)"),
        ({"initial": GOOD, "goal": GOOD, "force": np.zeros((3, 5, 32))}, "'force' has shape"),
        ({"initial": np.zeros((3, 64)), "goal": np.zeros((3, 64))}, "resolution"),
        ({"initial": GOOD[:0], "goal": GOOD[:0]}, "number of cases"),
        ({"initial": GOOD + 0j, "goal": GOOD}, "real numbers"),
        ({"initial": np.array([{}]), "goal": GOOD}, "not a readable"),
        ({"initial": GOOD, "goal": GOOD, "task": json.dumps({"format": 99})}, "upgrade"),
    ],
)
def test_bad_files_are_refused_by_name(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(UserError, match=message) as caught:
        Cases.load("bad.npz")
    assert "bad.npz" in str(caught.value)


def test_an_oversized_file_is_refused_from_its_header():
    with zipfile.ZipFile("big.npz", "w") as packed, packed.open("initial.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**10, 32)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match="limit"):
        Cases.load("big.npz")


def test_phiflow_scenes_give_back_their_force():
    shutil.copytree(DATA / "scenes", "scenes")
    shutil.copytree(DATA / "scenes" / "sim_000000", "scenes/sim_000001")
    Path("scenes/sim_000001/src").mkdir()
    cases = Cases.load("scenes")
    assert cases.force.shape == (2, 32, 32)
    assert np.ptp(cases.force, axis=1).max() < 1e-3 < 0.05 < np.abs(cases.force).max() <= 1.6
    assert evaluate("ground-truth", data="scenes")[0].to_dict()["final_mse"] < 1e-10


def test_broken_scenes_are_refused_by_name(tmp_path):
    scene = shutil.copytree(DATA / "scenes", tmp_path / "scenes") / "sim_000000"
    with pytest.raises(UserError, match="more than 16 steps"):
        Cases.load("scenes", Task(step_count=16))
    with pytest.raises(UserError, match="another task"):
        Cases.load("scenes", Task(viscosity=0.01))
    np.savez(scene / "burgers_velocity_000020.npz", np.full((32, 1), np.nan))
    with pytest.raises(UserError, match="000020.npz.*NaN"):
        Cases.load("scenes")
    (scene / "burgers_velocity_000007.npz").unlink()
    with pytest.raises(UserError, match="lacks frame 7"):
        Cases.load("scenes")


def test_force_and_best_cost_hold_only_under_their_task(cli):
    cli("generate", "x.npz", "--count", 3, "--solve", "--set", "step_count=4")
    [own] = json.loads(cli("evaluate", "ground-truth", "--data", "x.npz", "--json"))
    assert own["cost_ratio"] > 1
    other = ("--data", "x.npz", "--set", "viscosity=0.001")
    assert json.loads(cli("evaluate", "zero", *other, "--json"))[0]["cost_ratio"] is None
    assert "ground-truth needs" in cli("evaluate", "ground-truth", *other, status=2)
    assert "another task (its own vs this): viscosity" in cli("train", "run", *other, status=2)


def test_generate_is_seeded_and_never_overwrites(cli):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("generate", f"{name}.npz", "--count", 2, "--seed", seed)
    a, b, c = (Cases.load(f"{name}.npz").fingerprints().tolist() for name in "abc")
    assert a == b != c
    assert "--force" in cli("generate", "a.npz", "--count", 5, status=2)
    assert len(Cases.load("a.npz")) == 2
    cli("generate", "a.npz", "--count", 5, "--force")
    assert len(Cases.load("a.npz")) == 5


def test_training_never_draws_held_out_cases_and_evaluate_says_what_it_saw(cli):
    drawn = Cases.draw(Task.from_dict(TINY_TASK), 12)
    drawn[np.array([*range(12), 0, 5])].save("x.npz")  # with copies of two held-out cases
    keys = TINY | {"data_path": "x.npz", "test_range": "0:4", "val_range": "4:8"}
    taken = RunData(Config.from_dict(keys)).draw(200, np.random.default_rng(0))
    assert set(taken.fingerprints()) == set(drawn.fingerprints()[8:])
    train("run", keys, steps=16, progress=False)
    assert "trained on 4 of these cases" in cli("evaluate", "run", "--data", "x.npz")
    assert "of these" not in cli("evaluate", "run", "--data", "x.npz", "--range", "0:4")


@pytest.mark.parametrize(
    "keys",
    [
        {"val_range": "50:150"},
        {"data_path": "fixed-set", "train_range": "150:300"},
        {"val_range": "0:100", "test_range": "100:200"},
    ],
)
def test_overlapping_ranges_are_refused(keys):
    with pytest.raises(UserError, match="overlap"):
        Config.from_dict(keys)


def test_a_python_sampler_trains_but_is_never_imported_unasked(cli, tmp_path):
    (tmp_path / "waves.py").write_text(
        "import numpy as np\n"
        "def draw(task, count, rng):\n"
        "    wave = rng.normal(size=(count, 1)) * np.sin(np.pi * task.axes()[0])\n"
        "    return {'initial': wave, 'goal': -wave}\n"
    )
    train("run", TINY, sampler="waves:draw", steps=16, progress=False)
    for command in (["evaluate", "run"], ["train", "run", "--steps", 32]):
        assert "--set sampler=waves:draw" in cli(*command, status=2)
        cli(*command, "--set", "sampler=waves:draw")
