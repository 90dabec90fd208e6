"""The settings that suit a task, for whatever the user leaves out."""

import math
from collections.abc import Mapping
from typing import Any

from burgers_rl import learners
from burgers_rl.base import plugins
from burgers_rl.task import Task, named

# Boundary control and probes have dense networks, which cost little per case, so batches are large.
_DENSE: dict[str, Any] = {"widths": [96, 96], "learning_rate": 3e-3}
_DENSE_ON_POLICY = {
    "n_envs": 256, "batch_size": 2048, "critic_widths": [64, 64], "learning_rate": 6e-3,
    "gae_lambda": 0.9, "twin_value_weight": 3, "noise": 0.5, "final_noise": 0.1,
    "validate_every": 2**19,
}  # fmt: skip
_DENSE_TABLES: dict[str, Mapping[str, Any]] = {
    "diffphys": {"n_envs": 128, "learning_rate": 1e-2, "validate_every": 2**18},
    "ppo": _DENSE_ON_POLICY,
    "a2c": _DENSE_ON_POLICY,
}


def usual_algo(task: Task) -> str | None:
    return named.keys(task.name).get("algo")


def suited(task: Task, algo: str) -> dict[str, Any]:
    """A subclass of a built-in learner gets that one's, but for the defaults that it changes."""
    kind = learners.find(algo) if plugins.is_plugin(algo) else None
    if kind is None or (name := learners.ancestor(kind)) is None:
        return _suited(task, algo)
    theirs, usual = kind.Settings, learners.find(name).Settings
    keys = _suited(task, name)
    return {k: v for k, v in keys.items() if getattr(theirs, k, None) == getattr(usual, k, None)}


def _suited(task: Task, algo: str) -> dict[str, Any]:
    """Those for its parts and its size, and on top those of the named task that it comes from."""
    keys = {} if algo == "stock-ppo" else (_for_field if task.by_field else _for_dense)(task, algo)
    tuned, base = named.keys(task.name), Task.named(task.name)
    if (type(base.sensing), base.actuation.pushes) != (type(task.sensing), task.actuation.pushes):
        return keys  # they were tuned for another network
    return keys | {k: v for k, v in tuned.items() if not isinstance(v, dict)} | tuned.get(algo, {})


def mirrors_itself(task: Task) -> bool:
    """Whether a mirrored case is the same problem. Of the user's own code we cannot know."""
    own = task.running_cost or plugins.is_plugin(task.scheme)
    uneven = task.unforced_cells or task.hidden_cells or task.actuator_shape == "boxcar"
    return not (own or uneven) and task.boundaries.is_default


def _for_dense(task: Task, algo: str) -> dict[str, Any]:
    keys = _DENSE | dict(_DENSE_TABLES.get(algo, {}))
    if task.sensing.whole_field:
        return keys | {"network": "mlp"}
    return keys | {"network": "pointnet", "probe_dropout": 0.03}


def _for_field(task: Task, algo: str) -> dict[str, Any]:
    """Rules for any grid, fitted to `default`, `fine` and `2d`."""
    side, values = max(task.domain.cells), math.prod(task.field_shape)
    work = max(1, values * task.step_count / 32**2)  # an episode's numbers, over the default's
    levels = max(3, round(math.log2(side)) - 1)  # the coarsest grid has about 4 cells a side
    large, flat = task.domain.size > 64, task.domain.rank == 1

    def widths(wide: int) -> list[int]:
        """The coarsest levels cost the least, so they are the wide ones."""
        return ([16] * levels + [32] * wide)[-levels:]

    keys: dict[str, Any] = {}
    if large and not flat:  # validation is dear
        keys |= {"val_range": "100:132", "validate_every": 12_288}
    if algo in learners.BUILT_IN and learners.find(algo).mirrors:
        keys["symmetric"] = mirrors_itself(task)
    if algo == "gail" and not large:  # ppo's critic settings
        keys |= {"gae_lambda": 0.5, "twin_value_weight": 80}
    if algo not in ("diffphys", "ppo", "a2c"):
        return keys | ({"widths": widths(2), "n_envs": max(2, 2048 // values)} if large else {})
    keys["network"] = "deep-unet"
    if algo == "diffphys":
        return keys | {"widths": widths(4), "n_envs": max(2, round(24 / work**0.55))}
    keys["widths"] = widths(3)
    by_slope = large and not flat and task.actuation.per_cell and not task.hidden_cells
    if by_slope:
        keys |= {"critic": "slope", "critic_widths": widths(3), "credit_radius": round(side / 8)}
        keys |= {"gae_lambda": 0.4, "noise": 0.3, "final_noise": 0.1}
    else:
        keys |= {"critic_widths": widths(2), "gae_lambda": 0.5, "twin_value_weight": 80}
    if algo == "a2c":
        return keys | {"n_envs": max(2, round(32 / work**0.6))}
    if not large:
        keys |= {"noise": 0.5, "final_noise": 0.2}
    if by_slope:
        envs, batch_size, rate = 64 / work ** (1 / 3), 128 / (values / 32) ** (1 / 3), 8e-3
    else:  # one advantage for all cells is noisier; at a rate of 8e-3 some runs diverge
        more = max(1, values / 128)
        envs, batch_size, rate = 64 / work**0.5, 256 / more**0.5, 5e-3 / more ** (1 / 3)
    keys |= {"n_envs": max(4, round(envs)), "batch_size": round(batch_size)}
    return keys | {"learning_rate": round(rate, 4)}
