"""Learning algorithms, one per file, behind the `Learner` protocol."""

import importlib
from typing import TYPE_CHECKING, Any

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.learners.base import Learner, Settings, Setup

if TYPE_CHECKING:
    from burgers_rl.learners.a2c import A2c as A2c
    from burgers_rl.learners.bc import Bc as Bc
    from burgers_rl.learners.diffphys import DiffPhys as DiffPhys
    from burgers_rl.learners.dynamics import Dynamics as Dynamics
    from burgers_rl.learners.gail import Gail as Gail
    from burgers_rl.learners.ppo import Ppo as Ppo
    from burgers_rl.learners.sac import Sac as Sac
    from burgers_rl.learners.sac import Tqc as Tqc
    from burgers_rl.learners.stock_ppo import StockPpo as StockPpo
    from burgers_rl.learners.td3 import Ddpg as Ddpg
    from burgers_rl.learners.td3 import Td3 as Td3

__all__ = ["Learner", "Settings", "Setup", "find"]

# Imported on demand, because stable-baselines3 is slow to load.
BUILT_IN = {
    "ppo": "ppo:Ppo",
    "stock-ppo": "stock_ppo:StockPpo",
    "diffphys": "diffphys:DiffPhys",
    "a2c": "a2c:A2c",
    "sac": "sac:Sac",
    "tqc": "sac:Tqc",
    "td3": "td3:Td3",
    "ddpg": "td3:Ddpg",
    "dynamics": "dynamics:Dynamics",
    "bc": "bc:Bc",
    "gail": "gail:Gail",
}


def __getattr__(name: str) -> Any:
    for module, _, attribute in (place.partition(":") for place in BUILT_IN.values()):
        if attribute == name:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def find(name: str) -> type[Learner]:
    """The class for a built-in name or for the user's `module:Class`."""
    if name in BUILT_IN:
        found = __getattr__(BUILT_IN[name].partition(":")[2])
    elif plugins.is_plugin(name):
        found = plugins.load(name)
    else:
        raise unknown("algorithm", name, [*BUILT_IN, "module:Class"])
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise UserError(f"{name} must be a subclass of burgers_rl.Learner")
    return found


def ancestor(kind: type[Learner]) -> str | None:
    """The name of the nearest built-in learner among a class and its bases."""
    names = {f"{__name__}.{place}": name for name, place in BUILT_IN.items()}
    places = (f"{base.__module__}:{base.__name__}" for base in kind.__mro__)
    return next((names[place] for place in places if place in names), None)
