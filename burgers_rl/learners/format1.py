"""What learners stored in format 1, in today's shape. Newer ones pass through unchanged."""

import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger("burgers_rl")
State = dict[str, Any]


def config(stored: State) -> State:
    """`gail` had an `anchor`, and by default looked no further than one step."""
    if stored.get("algo") != "gail" or "anchor" not in stored:
        return stored
    return {k: v for k, v in stored.items() if k != "anchor" and (k, v) != ("gamma", 0)}


def uses(stored: str, config: Mapping[str, Any]) -> str:
    """Learners that ran twins said only "samples"."""
    if stored != "samples":
        return stored
    if config["algo"] in ("ppo", "a2c"):
        by_cell = config["local_credit"] or config["credit_radius"]
        return f"{'costs per cell' if by_cell else 'rewards'}, replayable cases"
    if config["algo"] in ("sac", "tqc", "td3", "ddpg"):
        return "rewards, the cost's formula, replayable cases"
    return "rewards" if config["algo"] == "stock-ppo" else stored


def off_policy(state: State) -> State:
    """All networks were one module, and `temperature` held its logarithm."""
    if "policy" not in state:
        return state
    policy = state["policy"]
    prefixes = {"actor": "actor.net.", "target_actor": "actor_target.net."}
    prefixes |= {"critics": "critic.", "target_critics": "critic_target."}
    networks = {
        name: {k.removeprefix(prefix): v for k, v in policy.items() if k.startswith(prefix)}
        for name, prefix in prefixes.items()
    }
    soft = {"log_sigma": policy.get("actor.log_sigma"), "log_temperature": state.get("temperature")}
    return state | networks | soft


def gail(state: State, fresh: State) -> State:
    """The discriminator was built around a second actor, and nothing of it carries over."""
    if "threshold" not in state["discriminator"]:
        return state
    log.warning("this run's discriminator is of an older kind; its policy goes on with a new one")
    return state | {name: fresh[name] for name in ("discriminator", "discriminator_optimiser")}
