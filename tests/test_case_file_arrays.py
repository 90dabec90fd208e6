"""Each array of a case file takes effect or is rejected."""

import numpy as np
import pytest
from conftest import TINY, TINY_TASK

from burgers_rl import Cases, Task, UserError, evaluate, load_policy, train

INITIAL = np.linspace(0.5, 1, 4)[:, None] * np.sin(np.linspace(0, np.pi, 8))
FIELDS = {"initial": INITIAL, "goal": -INITIAL}


def score_file(controller="zero", path="x.npz", **overrides):
    return evaluate(controller, data=path, overrides=overrides)[0]


@pytest.mark.parametrize(
    ("arrays", "keys"),
    [
        ({"viscosity": [0.03] * 4}, {"viscosity": 0.03}),
        ({"viscosity": np.float32(0.03)}, {"viscosity": 0.03}),
        ({"dt": [[0.05]], "length": 2}, {"dt": 0.05, "length": 2}),
        ({"boundary": "periodic", "step_count": 3.0}, {"boundary": "periodic", "step_count": 3}),
        ({"sensors": [0.25, 0.5]}, {"sensors": [0.25, 0.5]}),
    ],
)
def test_plain_file_task_key_array_sets_the_key(arrays, keys):
    task = Task(cells=8, **keys)
    expected = evaluate("zero", data=Cases(**FIELDS, task=task))[0].cost
    np.savez("x.npz", **FIELDS, **arrays)
    np.savez("complete.npz", **FIELDS, **arrays, cells=8)
    for score in (
        score_file(cells=8),
        score_file(cells=8, **keys),
        score_file(path="complete.npz"),
    ):
        assert (score.cases.task, score.cost) == (task, expected)
    assert Cases.load("x.npz", Task(cells=8)).task == task


@pytest.mark.parametrize("keys", [{}, {"viscosity": [0.001, 0.1]}, {"task": "uncertain"}])
def test_plain_file_varying_viscosity_applies_per_case(keys):
    viscosities = [0.002, 0.004, 0.006, 0.008]
    np.savez("x.npz", **FIELDS, viscosity=viscosities)
    expected = [
        evaluate("zero", data=Cases(u, -u, task=Task(cells=8, viscosity=viscosity)))[0].cost
        for u, viscosity in zip(INITIAL, viscosities, strict=True)
    ]
    assert score_file(cells=8, **keys).per_case["cost"] == pytest.approx(expected, rel=1e-4)


def test_plain_file_best_cost_and_identity_take_effect():
    np.savez("x.npz", **FIELDS, best_cost=[2] * 4, identity=[5, 6, 7, 8])
    score = score_file(cells=8)
    assert score.cost_ratio == pytest.approx(score.cost / 2)
    assert score.cases.identity.tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        ({"viscosity": []}, {}, "'viscosity' is empty"),
        ({"viscosity": [0.01, 0.02]}, {}, "'viscosity' has shape"),
        ({"viscosity": [0.03] * 3}, {}, "'viscosity' has shape"),
        ({"viscosity": 0.03}, {"viscosity": 0.003}, "gives 0.03, but the task has viscosity"),
        ({"dt": [0.1, 0.2, 0.1, 0.1]}, {}, "dt must be"),
        ({"best_cost": []}, {}, "'best_cost' has shape"),
        ({"best_cost": [1] * 4}, {"effort_weight": 2}, "'best_cost' holds for.*effort_weight"),
        ({"force": []}, {}, "'force' has shape"),
        ({"identity": [0.5] * 4}, {}, "'identity' must hold integers"),
        ({"identity": [-1] * 4}, {}, "'identity' must hold integers"),
        ({"nu": 0.03}, {}, "'nu' would have no effect"),
        ({"Viscosity": 0.03}, {}, "did you mean 'viscosity'"),
    ],
)
def test_plain_file_unusable_array_is_rejected(arrays, keys, message):
    np.savez("x.npz", **FIELDS, **arrays)
    with pytest.raises(UserError, match=message):
        score_file(cells=8, **keys)


def test_recorded_file_contradicting_array_is_rejected():
    Cases(**FIELDS, task=Task(cells=8)).save("recorded.npz")
    with np.load("recorded.npz") as archive:
        np.savez("x.npz", **archive, viscosity=[0.03] * 4)
    with pytest.raises(UserError, match="gives 0.03, but the task has viscosity = 0.003"):
        score_file()


def test_plain_file_scheme_array_is_not_imported_without_trust():
    np.savez("x.npz", **FIELDS, scheme="payload:step")
    with pytest.raises(UserError, match="--trust payload"):
        score_file(cells=8)


def test_train_plain_file_viscosity_is_the_runs_task():
    np.savez("x.npz", **FIELDS, viscosity=0.03)
    np.savez("other.npz", **FIELDS, viscosity=0.01)
    keys = {"data_path": "x.npz", "test_range": "0:1", "val_range": "1:2", "algo": "diffphys"}
    train("run", TINY | keys, steps=0, progress=False)
    train("run", TINY | keys, steps=16, progress=False)
    assert load_policy("run").task == Task(**TINY_TASK, viscosity=0.03)
    with pytest.raises(UserError, match="another task.*viscosity"):
        score_file("run", "other.npz")
