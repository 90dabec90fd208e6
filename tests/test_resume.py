import csv
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from burgers_rl import BurgersTraining, Domain, ExperimentFolder, train
from burgers_rl.api.training import build_trainer
from burgers_rl.learners import BUILT_IN

sys.path.insert(0, str(ROOT / "experiments"))
from kill_test import outcome, survive

OFF = {"batch_size": 8, "gradient_steps": 3, "buffer_size": 48, "critic_widths": [4]}
EXTRA = {
    "sac": OFF | {"prioritised": True, "hindsight": 0.5},
    "tqc": OFF,
    "td3": OFF,
    "ddpg": OFF,
    "stock-ppo": {"steps_per_rollout": 4, "batch_size": 8, "n_epochs": 2},
    "dynamics": {"gradient_steps": 2, "planner_iterations": 1, "transitions": 40},
    "bc": {"teacher": "nudging", "dagger": True, "demonstrations": 600},
    "gail": {"teacher": "nudging", "demonstrations": 8},
}


def interrupted(path, keys, number=signal.SIGINT):
    """Train for one rollout or two, until the signal takes effect."""
    build_trainer(path, keys).train(watch=lambda progress: signal.raise_signal(number))


@pytest.mark.parametrize("algo", BUILT_IN)
def test_a_resumed_run_is_bit_identical(algo):
    keys = (
        TINY | {"algo": algo, "steps": 112, "seed": 3, "process_noise": 0.01} | EXTRA.get(algo, {})
    )
    train("whole", keys, progress=False)
    for number, error in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)):
        torch.rand(3)  # the caller's own use of the generator must not matter
        with pytest.raises(error):
            interrupted("pieces", keys, number)
    assert ExperimentFolder("pieces").state()["steps"] == 64  # both signals saved first
    os.rename("pieces", "moved")
    train("moved", progress=False)
    assert outcome("moved") == outcome("whole")


def test_seeds_matter():
    for seed in (0, 1):
        train(str(seed), TINY, seed=seed, steps=32, progress=False)
    assert outcome("0")["weights"] != outcome("1")["weights"]


def test_kills_at_random_moments_lose_nothing():
    whole, killed, kills = survive(Path(), TINY | {"steps": 16 * 150}, kills=4)
    assert kills == 4
    assert killed == whole


@pytest.mark.parametrize("crash_at", range(12))
def test_a_crash_at_each_rename_of_a_save_loses_nothing(crash_at, monkeypatch):
    keys = TINY | {"algo": "diffphys", "steps": 64}
    train("whole", keys, progress=False)
    count, replace = iter(range(100)), Path.replace

    def crashing(self, target):
        if next(count) == crash_at:
            raise SystemExit
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crashing)
        with pytest.raises(SystemExit):
            build_trainer("crashed", keys).train(save_every=2)
    train("crashed", keys, progress=False)
    assert outcome("crashed") == outcome("whole")


def test_extending_keeps_the_log_and_the_best_and_goes_on_improving():
    keys = TINY | {"algo": "diffphys", "validate_every": 160}
    first = train("run", keys, steps=320, progress=False)
    assert train("run", steps=100, progress=False).steps == 320  # a smaller budget is spent
    second = train("run", steps=1600, progress=False)
    assert second.rows[: len(first.rows)] == first.rows
    assert [(s["start"], s["end"]) for s in second.segments] == [(0, 320), (320, 1600)]
    assert second.best["val_cost"] == min(row["val_cost"] for row in second.rows)
    assert second.best["val_cost"] < 0.9 * first.best["val_cost"]
    with open("run/progress.csv") as file:
        assert [int(row["steps"]) for row in csv.DictReader(file)] == list(range(0, 1601, 160))
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val_set_forces")
    assert [event.step for event in events] == list(range(0, 1601, 160))
    assert events[-1].value == pytest.approx(second.rows[-1]["val_set_forces"])


def test_minutes_add_up_over_starts():
    first = train("run", TINY, minutes=0.005, progress=False)
    assert first.seconds >= 0.3
    assert train("run", progress=False).steps == first.steps
    more = train("run", minutes=first.seconds / 60 + 0.005, progress=False)
    assert more.steps > first.steps
    assert more.segments[1]["start"] == first.seconds / 60


def test_both_doors_lead_to_one_loop():
    train("command", TINY, steps=64, progress=False)
    keys = {k: v for k, v in TINY.items() if k != "cells"}
    training = BurgersTraining("class", Domain((8,)), **keys)
    training.train(4, save_freq=1)  # saving more often changes nothing either
    assert outcome("class") == outcome("command")
    BurgersTraining("command").train(1)
    assert ExperimentFolder("command").state()["steps"] == 80
