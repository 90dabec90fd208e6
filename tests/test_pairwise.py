"""Every pair of options, methods included, gives a finite score or an error that names both.

To add an option, add a line to `FACTORS`; if it excludes other options, add one to `CONFLICTS`.
PAIRWISE_SEED selects another covering array. PAIRWISE_FULL=1 builds one array per method, so that
each method meets every pair of the other options; that takes several minutes.
"""

import math
import os
import random
import re
from functools import partialmethod
from itertools import combinations, product

import pytest
import torch

from burgers_rl import UserError, evaluate, train
from burgers_rl.controllers import Optimal
from burgers_rl.learners import BUILT_IN, find
from burgers_rl.targets.lookup import CLASSICAL


def step_linear(u, force, task):
    return 0.9 * u + 0.05 * u.roll(1, 1) + task.dt * force


def compute_running_cost(u, force, goal, step):
    cost = (u - goal) ** 4
    return cost if u.ndim == 2 else cost.sum(-1)


class RecurrentNetwork(torch.nn.Module):
    memory_size = 1

    def __init__(self, task):
        super().__init__()
        self.linear = torch.nn.Linear(1 + math.prod(task.observation_shape), task.action_size)

    def remember(self, obs, memory):
        return obs.flatten(1)[:, :1] + (0 if memory is None else memory / 2)

    def forward(self, rows):
        return 0.1 * self.linear(rows)


# factor: {option: config keys}. A combination has at most one option of each factor. An error
# names an option if it contains the option's name up to any "/".
FACTORS = {
    "method": {name: {} for name in (*CLASSICAL, *BUILT_IN)},
    "grid": {"cells/odd": {"cells": 7}, "dimension/2": {"cells": [6, 4]}},
    "boundary": {"periodic": {"boundary": "periodic"}},
    "left_boundary": {
        "left_boundary/noisy": {"left_boundary": {"value": 0.5, "noise": 0.1}},
        "left_boundary/controlled": {"left_boundary": {"controlled": True}},
    },
    "right_boundary": {
        "right_boundary/neumann": {"right_boundary": {"type": "neumann"}},
        "right_boundary/robin": {"right_boundary": {"type": "robin", "coefficient": 2, "value": 1}},
    },
    "length": {"length": {"length": 2.0}},
    "horizon": {"step_count": {"step_count": 1}},
    "viscosity": {"viscosity/range": {"viscosity": [0.01, 0.03]}},
    "scheme": {
        "conservative": {"scheme": "conservative"},
        **{name: {"scheme": name} for name in ("reference", "central", "spectral", "high-order")},
        "scheme/custom": {"scheme": step_linear},
    },
    "refine": {"refine": {"refine": 2}},
    "process_noise": {"process_noise": {"process_noise": 0.05}},
    "actuation": {
        "control": {"control": "boundary"},
        "actuators": {"actuators": 2},
        "actuators/boxcar": {"actuators": 2, "actuator_shape": "boxcar", "effort_on": "actions"},
    },
    "unforced_cells": {"unforced_cells": {"unforced_cells": ["0:1"]}},
    "max_force": {"max_force": {"max_force": 0.5}},
    "sensing": {
        "hidden_cells": {"hidden_cells": ["2:4"]},
        "hidden_cells/unscored": {"hidden_cells": ["2:4"], "score_hidden": False},
        "sensors": {"sensors": 2},
        "sensors/delayed": {"sensors": 2, "sensor_delay": 1},
    },
    "sensor_noise": {"sensor_noise": {"sensor_noise": 0.05}},
    "cost": {
        "effort_weight": {"effort_weight": 0},
        "state_weight": {"state_weight": 1, "final_reward_factor": 0},
        "state_cost_at": {"state_weight": 1, "state_cost_at": "start"},
        "running_cost": {"running_cost": compute_running_cost},
    },
    "state_limit": {"state_limit": {"state_limit": 0.5}},
    "sampler": {name: {"sampler": name} for name in ("shock", "diffphycon", "pulse")},
    "network": {
        **{n: {"network": n} for n in ("unet", "deep-unet", "plain-unet", "mlp", "pointnet")},
        "network/recurrent": {"network": RecurrentNetwork},
    },
    "teacher": {name + "/teacher": {"teacher": name} for name in CLASSICAL},
    "dagger": {"dagger": {"dagger": True}},
    "critic": {"slope": {"critic": "slope"}},
    "credit_radius": {"credit_radius": {"credit_radius": 1}},
    "hindsight": {"hindsight": {"hindsight": 0.5, "prioritised": True, "n_steps": 2}},
}
SENSORS = ("sensors", "sensors/delayed")
ACTUATORS = ("actuators", "actuators/boxcar")
OFF_POLICY = ("sac", "tqc", "td3", "ddpg")
SIDES = (*FACTORS["left_boundary"], *FACTORS["right_boundary"])
UNETS = ("unet", "deep-unet", "plain-unet")
NUDGING = ("nudging", "nudging/teacher")
# Each option on the left is rejected together with each option on the right.
CONFLICTS = [
    (["control"], ["periodic", "unforced_cells"]),
    (SIDES, ["periodic", "reference", "central", "scheme/custom"]),
    (FACTORS["right_boundary"], ["conservative"]),
    (["left_boundary/controlled"], [*OFF_POLICY, "dynamics", "gail", "credit_radius"]),
    (["control"], ["reference", "central", "scheme/custom"]),
    (["viscosity/range"], [name for name in FACTORS["scheme"] if name != "conservative"]),
    (["dimension/2"], ["central", "spectral", *FACTORS["sampler"]]),
    (["control", *SENSORS], [*NUDGING, *OFF_POLICY, *UNETS, "stock-ppo", "dynamics", "gail"]),
    (["control", *SENSORS], ["slope", "credit_radius"]),
    (["control", "shock", "pulse"], ["ground-truth", "ground-truth/teacher"]),
    (SENSORS, ["mlp"]),
    (ACTUATORS, ["credit_radius"]),
    (["running_cost"], ["lqr", "lqr/teacher"]),
    (["network/recurrent"], [*OFF_POLICY, "stock-ppo"]),
    (["dagger"], ["optimal/teacher", "ground-truth/teacher"]),
]
# Each of these options is rejected without one of the options on the right.
REQUIREMENTS = {
    "pointnet": SENSORS,
    "spectral": ["periodic"],
    "high-order": ["periodic"],
    "dagger": [name for name in FACTORS["teacher"] if name[:-8] not in ("optimal", "ground-truth")],
}
# Larger sets of options that are rejected, although each pair in them is valid.
EXCLUSIONS = [
    {"hindsight", cost, sensing}
    for cost in (*FACTORS["cost"], "state_limit", "actuators/boxcar")
    for sensing in ("hidden_cells", "hidden_cells/unscored", "sensor_noise")
    if cost != "effort_weight"
]

SMALL_TASK = {"cells": 8, "step_count": 3, "dt": 0.02, "viscosity": 0.02}
SMALL_LEARNER = {
    "n_envs": 4, "steps_per_rollout": 1, "batch_size": 4, "widths": [4, 4], "critic_widths": [4],
    "model_widths": [4], "gradient_steps": 2, "demonstrations": 2, "transitions": 12,
    "planner_iterations": 1,
}  # fmt: skip
KEYS = {option: keys for options in FACTORS.values() for option, keys in options.items()}
REJECTED_PAIRS = [pair for left, right in CONFLICTS for pair in product(left, right)]
LEARNER_KEYS = {
    algo: {*find(algo).Settings.config_keys(), *["teacher"] * bool(find(algo).default_teacher)}
    for algo in BUILT_IN
}


def is_applicable(option, method):
    """A learner's key applies to the learners that have it; a task's key applies to all methods."""
    keys = KEYS[option].keys() & set().union(*LEARNER_KEYS.values())
    return keys <= LEARNER_KEYS.get(method, set())


FORBIDDEN = {
    *map(frozenset, [*REJECTED_PAIRS, *EXCLUSIONS]),
    *(frozenset(pair) for pair in product(KEYS, FACTORS["method"]) if not is_applicable(*pair)),
    *(frozenset(pair) for options in FACTORS.values() for pair in combinations(options, 2)),
}
FORBIDDEN_WITH = {option: [x - {option} for x in FORBIDDEN if option in x] for option in KEYS}


def add_option(combination, option):
    """The valid combination with `option` and one option that it requires, or else None."""
    if any(others <= combination for others in FORBIDDEN_WITH[option]):
        return None
    combination, required = combination | {option}, REQUIREMENTS.get(option, ())
    if not required or not combination.isdisjoint(required):
        return combination
    return next(filter(None, (add_option(combination, other) for other in required)), None)


def list_completions(options, methods):
    """The smallest valid combinations that have `options` and one of `methods`."""
    for method in methods:
        combination = {method}
        for option in sorted(options, key=REQUIREMENTS.__contains__):
            combination = combination and add_option(combination, option)
        if combination:
            yield combination


def build_covering_array(methods, seed):
    """Greedy: start from an uncovered pair, then give each factor the option that covers most."""
    rng = random.Random(seed)
    pairs = [pair for pair in combinations(sorted(KEYS), 2) if any(list_completions(pair, methods))]
    rng.shuffle(pairs)
    pairs.sort(key=lambda pair: {*pair}.isdisjoint(methods))  # methods need the most rows
    uncovered, rows = {*pairs}, []

    def find_new_pairs(combination):
        return uncovered.intersection(combinations(sorted(combination), 2))

    for pair in (pair for pair in pairs if pair in uncovered):
        row = rng.choice([*list_completions(pair, methods)])
        for factor in rng.sample([*FACTORS], len(FACTORS)):
            candidates = [row, *filter(None, (add_option(row, x) for x in FACTORS[factor]))]
            rng.shuffle(candidates)  # a tie may leave the factor at its default
            row = max(candidates, key=lambda candidate: len(find_new_pairs(candidate)))
        uncovered -= find_new_pairs(row)
        rows.append([option for option in KEYS if option in row])
    return rows


def compute_cost(options):
    [method] = FACTORS["method"].keys() & options
    keys = SMALL_TASK | {key: value for option in options for key, value in KEYS[option].items()}
    if method in CLASSICAL:
        return evaluate(method, overrides=keys, range="0:2")[0].cost
    keys |= {key: value for key, value in SMALL_LEARNER.items() if key in LEARNER_KEYS[method]}
    if "network/recurrent" in options:
        del keys["widths"]
    if "teacher" in LEARNER_KEYS[method]:
        keys.setdefault("teacher", "zero")  # the default, optimal, is slow and is an option
    step_count = 2 * keys["n_envs"] * keys["step_count"]  # two rollouts
    progress = train(
        "run", keys, algo=method, steps=step_count, val_range="100:102", progress=False
    )
    return progress.rows[-1]["val_cost"]


SEED, METHODS = int(os.environ.get("PAIRWISE_SEED", 0)), [*FACTORS["method"]]
METHOD_SETS = [[method] for method in METHODS] if os.environ.get("PAIRWISE_FULL") else [METHODS]
ROWS = [row for methods in METHOD_SETS for row in build_covering_array(methods, SEED)]


@pytest.mark.parametrize("options", ROWS, ids=" ".join)
def test_options_compatible_give_finite_cost(options, monkeypatch):
    # The default of 400 iterations would take most of this file's time.
    monkeypatch.setattr(Optimal, "__init__", partialmethod(Optimal.__init__, iterations=12))
    try:
        assert math.isfinite(compute_cost(options))
    except UserError as error:  # free effort can drive shocks that 7 cells do not resolve
        if "effort_weight" not in options or "'central' is under-resolved" not in str(error):
            raise


@pytest.mark.parametrize("pair", REJECTED_PAIRS, ids=" ".join)
def test_options_conflicting_raise_error_naming_both(pair):
    options = {
        *pair,
        *(REQUIREMENTS[x][0] for x in pair if x in FACTORS["scheme"].keys() & REQUIREMENTS),
    }
    if options.isdisjoint(METHODS):
        options.add(next(x for x in METHODS if all(is_applicable(y, x) for y in pair)))
    with pytest.raises(UserError) as raised:
        compute_cost(options)
    message = str(raised.value)
    assert not re.search(r"\w+(Error|Exception)\b", message), "it wraps an internal exception"
    for option in pair:
        assert option.partition("/")[0] in message
