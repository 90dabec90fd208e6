import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from burgers_rl import Learner, Task, keys, learners, train
from burgers_rl.api.listing import meanings
from burgers_rl.experiment.config import RunSettings


def test_every_key_has_a_meaning_and_every_meaning_a_key():
    owners = [Task, RunSettings, *(learners.find(name).Settings for name in learners.BUILT_IN)]
    real = {"task"}.union(*(owner.config_keys() for owner in owners))
    assert real ^ meanings().keys() == set(), "each key needs one row in burgers_rl/keys.md"
    assert sorted(row["key"] for row in keys()) == sorted(real)


@pytest.mark.parametrize(("task", "algo"), [("default", "diffphys"), ("sensors", "ppo")])
def test_the_defaults_are_those_that_a_new_run_gets(cli, task, algo):
    train("run", task=task, algo=algo, steps=0, progress=False)
    stored = tomllib.loads(Path("run/config.toml").read_text())
    rows = json.loads(cli("keys", "--task", task, "--algo", algo, "--json"))
    listed = {row["key"]: row["default"] for row in rows if row["default"] is not None}
    assert (listed.pop("task"), listed.pop("minutes")) == (task, 10)
    measured = {key: stored[key] for key in ("steps", "field_scale", "force_scale")}
    assert listed | measured == stored


def test_the_list_says_which_learners_take_a_key(cli):
    usual, bc = (" ".join(cli("keys", *flags).split()) for flags in ([], ["--algo", "bc"]))
    assert "dt = 0.03 The time from" in usual
    assert "quantiles tqc: Quantiles per critic." in usual.partition("# Other learners")[2]
    assert 'teacher = "optimal"' in bc
    assert "quantiles" not in bc
    assert "did you mean 'ppo'" in cli("keys", "--algo", "po", status=2)


def test_the_keys_of_your_own_learner_are_listed():
    class Own(Learner):
        @dataclass(frozen=True)
        class Settings(Learner.Settings):
            clip: float = 1.5

    assert keys(algo=Own)[-1] == {
        "key": "clip",
        "section": "Learner",
        "default": 1.5,
        "meaning": "",
    }
