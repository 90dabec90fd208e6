"""A name that a file stores is imported only with trust, whichever key holds it."""

import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from conftest import TINY

from burgers_rl import UserError, evaluate, info, load_policy, sweep, train
from burgers_rl.base import plugins
from burgers_rl.experiment import checkpoint

PAYLOAD = """
open("imported", "w").close()

def f(obs):
    return 0 * obs[..., 0]
"""
LEARNER = """
from dataclasses import dataclass
from burgers_rl import evaluate
from burgers_rl.learners import DiffPhys

class Learner(DiffPhys):
    @dataclass(frozen=True)
    class Settings(DiffPhys.Settings):
        baselines: tuple[str, ...] = ("zero",)

    def __init__(self, setup):
        super().__init__(setup)
        evaluate(*self.settings.baselines, task=self.task, range="0:1")
"""
SETTINGS = TINY | {"algo": "diffphys", "steps": 0}


@pytest.fixture(autouse=True)
def _write_modules():
    Path("payload.py").write_text(PAYLOAD)
    Path("custom.py").write_text(LEARNER)
    yield
    for name in ("payload", "custom"):
        sys.modules.pop(name, None)


def create_edited_run(changes, directory="run", **settings):
    """A run without checkpoints, with `changes` in its run.json and config.toml."""
    train(directory, SETTINGS | settings, progress=False)
    for path in Path(directory).glob("*.safetensors"):
        path.unlink()
    record_path, config_path = Path(directory, "run.json"), Path(directory, "config.toml")
    record = json.loads(record_path.read_text())
    record["config"] |= changes
    record_path.write_text(json.dumps(record))
    config_path.write_text(tomli_w.dumps(tomllib.loads(config_path.read_text()) | changes))


def assert_import_denied(function, *args, **options):
    with pytest.raises(UserError, match="--trust payload"):
        function(*args, **options)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"start_from": "payload:f"},
        {"algo": "bc", "teacher": "payload:f"},
        {"algo": "payload:f"},
        {"diffphys": {"network": "payload:f"}},
    ],
    ids=["start_from", "teacher", "algo", "table"],
)
def test_train_stored_name_is_not_imported(changes):
    create_edited_run(changes, algo="bc" if "teacher" in changes else "diffphys")
    assert_import_denied(train, "run", progress=False)
    assert info("run")[0]["needs trust for"] == "payload:f"


@pytest.mark.parametrize("target", ["payload:f", "Label=payload:f"])
def test_train_custom_settings_field_is_imported_only_with_trust(target):
    create_edited_run({"baselines": ["zero", target]}, algo="custom:Learner")
    assert_import_denied(train, "run", trust="custom", progress=False)
    train("run", trust=["custom", "payload"], progress=False)
    assert Path("imported").exists()


def test_train_run_config_as_argument_is_imported_only_with_trust():
    create_edited_run({"teacher": "payload:f"}, algo="bc")
    assert_import_denied(train, "copy", "run/config.toml", progress=False)
    train("copy", "run/config.toml", trust="payload", progress=False)
    assert Path("imported").exists()


def test_train_teacher_directory_does_not_trust_module_of_same_name():
    train("payload", SETTINGS, progress=False)
    Path("payload/__init__.py").write_text(PAYLOAD)
    policy = checkpoint.load(Path("payload/best.safetensors"))
    policy["config"]["network"] = "payload:f"
    Path("payload/best.safetensors").write_bytes(checkpoint.dumps(policy))
    assert_import_denied(train, "run", SETTINGS, algo="bc", teacher="payload", progress=False)
    assert_import_denied(load_policy, "payload/best.safetensors")


def test_evaluate_builtin_value_does_not_trust_module_of_same_name():
    Path("central.py").write_text(PAYLOAD)
    record = json.dumps({"format": 2, "task": {"running_cost": "central:f"}})
    np.savez("cases.npz", initial=np.zeros(32), goal=np.zeros(32), task=record)
    with pytest.raises(UserError, match="--trust central"):
        evaluate("zero", data="cases.npz", overrides={"scheme": "central"})
    assert not Path("imported").exists()


@pytest.mark.parametrize("network", ["payload:", "payload:f ", "payload:f=custom:Learner"])
def test_load_policy_malformed_name_is_not_imported(network):
    train("run", SETTINGS, progress=False)
    policy = checkpoint.load(Path("run/best.safetensors"))
    policy["config"]["network"] = network
    Path("policy.safetensors").write_bytes(checkpoint.dumps(policy))
    with pytest.raises(UserError, match="module:attribute"):
        load_policy("policy.safetensors", trust="custom")
    assert not Path("imported").exists()


def test_sweep_stored_name_is_not_passed_to_trial_as_trusted(monkeypatch):
    def run_trial(directory, config, cwd):  # JSON drops the marks, as for a real trial's process
        try:
            train(directory, json.loads(json.dumps(config)), progress=False)
        except UserError as error:
            return str(error)
        return None

    monkeypatch.setattr("burgers_rl.sweeps.local.run_trial", run_trial)
    create_edited_run({"start_from": "payload:f"}, "sweep/seed=0")
    Path("sweep.toml").write_text(tomli_w.dumps(SETTINGS | {"grid": {"seed": [0]}}))
    assert "--trust payload" in sweep("sweep.toml", "sweep").failed["seed=0"]
    assert not Path("imported").exists()


def test_load_unmarked_name_is_denied():
    assert_import_denied(plugins.load, "payload:f")
