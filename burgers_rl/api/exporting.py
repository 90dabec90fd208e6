"""A policy as a `torch.export` program, which needs only torch to run."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burgers_rl.base import files
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.plugins import blaming
from burgers_rl.networks.actor import Actor, recalled
from burgers_rl.targets.lookup import load_policy
from burgers_rl.task import Task


class _Program(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor.requires_grad_(False)

    def forward(self, obs: Tensor) -> Any:
        return self.actor.task.bounded(self.actor(obs))


class _Remembering(_Program):
    """The caller keeps the memory, and passes it back. An episode's first step overwrites it."""

    def forward(self, obs: Tensor, memory: Tensor) -> Any:  # type: ignore[override]
        memory, row = recalled(self.actor.net, obs, memory)
        return super().forward(row), memory


def export(
    run: PathLike,
    out: PathLike | None = None,
    checkpoint: str = "best",
    force: bool = False,
    task: Task | str | None = None,
    trust: Any = (),
) -> Path:
    """Write a program from observations to actions, for batches of any size; return its path."""
    path = Path(out or f"{Path(run).absolute().name}.pt2")
    if path.suffix != ".pt2":
        raise UserError(f"the output must end in .pt2, not {path}")
    files.refuse_existing(path, force)
    actor = load_policy(run, checkpoint, task=task, trust=trust)
    if not isinstance(actor, Actor):
        raise UserError(f"only an actor can be exported, and {run} has another controller")
    program = (_Remembering if actor.has_memory else _Program)(actor)
    shapes = [actor.task.observation_shape, (actor.memory_size,)][: 1 + actor.has_memory]
    example = tuple(actor.unit.new_zeros(2, *shape) for shape in shapes)
    with blaming(f"exporting {run}"):  # the user's network may branch on its inputs
        program(*example)  # fills the task's caches with real tensors, which become constants
        traced = torch.export.export(
            program, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * len(example)
        )
    for node in traced.graph.nodes:
        node.meta.pop("stack_trace", None)  # they would tell of this machine's folders
    torch.export.save(traced, content := io.BytesIO())  # it aborts the process on a full disk
    files.write(path, content.getvalue())
    return path
