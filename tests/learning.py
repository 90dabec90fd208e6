"""Learners on a tiny task, built without a run folder."""

from functools import cache

import numpy as np
import torch
from conftest import TINY_TASK

from burgers_rl import Cases, Task, rollout
from burgers_rl.learners import Setup, find
from burgers_rl.rollouts.references import GroundTruth

SMALL = Task(**TINY_TASK)
QUICK = {
    "n_envs": 4,
    "steps_per_rollout": 4,
    "widths": [3],
    "critic_widths": [3],
    "model_widths": [3],
    "batch_size": 8,
    "n_epochs": 2,
    "gradient_steps": 2,
    "discriminator_steps": 2,
    "demonstrations": 8,
    "transitions": 32,
    "planner_iterations": 1,
}
OFF_POLICY = ["ddpg", "td3", "sac", "tqc"]
MODEL_FREE = ["ppo", "a2c", "stock-ppo", *OFF_POLICY, "dynamics", "bc", "gail"]


def quick_keys(algo, **settings):
    known = find(algo).Settings.config_keys()
    unused = {"widths"} if "network" in settings else set()
    return {k: v for k, v in QUICK.items() if k in known and k not in unused} | settings


@cache
def some_cases(task):
    return Cases.draw(task, 16)


def build(algo, task=SMALL, cases=None, setup=(), **settings):
    kind, cases = find(algo), cases or some_cases(task)
    setup = {"teacher": GroundTruth(task) if kind.default_teacher else None} | dict(setup)
    torch.manual_seed(0)
    return kind(
        Setup(
            task,
            kind.Settings(**quick_keys(algo, **settings)),
            lambda count, rng: cases[rng.integers(len(cases), size=count)],
            **setup,
        )
    )


def advanced(learner, *remaining):
    for k, left in enumerate(remaining or (0.9, 0.4)):
        torch.manual_seed(k)
        np.random.seed(k)
        learner.metrics = learner.advance(left, np.random.default_rng(k))
    return learner


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()])


def score(learner, cases=None):
    cases = cases or some_cases(learner.task)[:2]
    return rollout(learner.task, cases, learner.controller()).cost.mean().item()
