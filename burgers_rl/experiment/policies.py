"""A trained controller as plain data, complete with the config that rebuilds it.

Its `kind` says how: an `actor` from the config alone, a `module` by building the learner and
loading its controller's weights, and a `learner` by loading the learner's whole state.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from burgers_rl import learners
from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import pick
from burgers_rl.base.streams import GLOBAL_GENERATOR_LOCK
from burgers_rl.learners import format1
from burgers_rl.networks.actor import Actor
from burgers_rl.rollouts import Controller, as_controller
from burgers_rl.task import Cases, Task
from burgers_rl.task.scales import Scales


@torch.no_grad()
def _reproduces(build: Callable[[], Any], actor: Actor) -> bool:
    """Whether what `build` makes, given the actor's weights, is that actor."""
    with torch.random.fork_rng([]):
        again, obs = build(), actor.examples()
        if [*map(type, again.modules())] != [*map(type, actor.modules())]:
            return False
        try:
            again.to(obs.device).load_state_dict(actor.state_dict())
        except RuntimeError:
            return False
        actor.reset()
        return torch.allclose(again.act(obs), actor.act(obs), atol=0, equal_nan=True)


def _kind(learner: learners.Learner, controller: Any) -> str:
    if not isinstance(controller, Actor):
        return "module" if isinstance(controller, nn.Module) else "learner"
    if _reproduces(partial(learners.Learner.make_actor, learner), controller):
        return "actor"
    if _reproduces(lambda: type(learner)(learner.setup).controller(), controller):
        return "module"
    raise UserError(
        f"{controller.label} would act differently when loaded: it must be deterministic in "
        "evaluation mode, and keep all that is random or changes in parameters or buffers"
    )


def pack(learner: learners.Learner, config: dict[str, Any], **facts: Any) -> dict[str, Any]:
    learner.refuse_swaps()
    controller: Any = learner.controller()
    kind = _kind(learner, controller)
    weights = copy.deepcopy((learner if kind == "learner" else controller).state_dict())
    return {"kind": kind, "weights": weights, "config": config, "uses": learner.uses, **facts}


def task_of(policy: Mapping[str, Any]) -> Task:
    return Task.stored(policy["config"])


def unpack(policy: Mapping[str, Any], task: Task, device: torch.device) -> Controller:
    """The controller, built for `task` with the scales of its own run."""
    config = plugins.stored(policy["config"])
    scales = Scales(config.get("field_scale", 1.0), config.get("force_scale", 1.0))
    holder: Any
    if task.domain.rank != task_of(policy).domain.rank:
        raise UserError("a policy cannot move between one and two dimensions")
    # Building draws weights, which must disturb neither the caller nor a trainer in another thread.
    with GLOBAL_GENERATOR_LOCK, torch.random.fork_rng([]):
        if policy["kind"] == "actor":
            network = config.get("network", learners.Settings.network)
            holder = Actor(task, tuple(config["widths"]), scales, network).to(device)
        else:
            kind = learners.find(config["algo"])
            settings = kind.Settings(**pick(config, kind.Settings.config_keys()))
            draw = partial(Cases.draw, task)
            learner = kind(learners.Setup(task, settings, draw, device, scales=scales))
            holder = learner.controller() if policy["kind"] == "module" else learner
    try:
        holder.load_state_dict(policy["weights"])
    except RuntimeError as error:
        raise UserError(f"the stored weights do not fit this task: {error}") from error
    controller = as_controller(holder.controller() if policy["kind"] == "learner" else holder, task)
    controller.uses = format1.uses(policy["uses"], config)
    return controller
