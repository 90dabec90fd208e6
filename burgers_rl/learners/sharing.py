"""One network for each worker under torchrun.

Workers that split every minibatch each repeat the optimiser's step, and wait for each other
before it. With a network each, they share those steps out and meet only once per rollout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, distributed

from burgers_rl.networks.optimiser import Optimiser


class Job(NamedTuple):
    fit: Callable[[list[Tensor]], dict[str, float]]  # from the data to metrics
    data: list[Tensor]  # of this worker's episodes, which are the first axis
    optimiser: Optimiser


def _gathered(part: Tensor, rank: int) -> Tensor:
    """All workers' parts on worker `rank`. The others keep their own."""
    part = part.contiguous()
    if distributed.get_rank() != rank:
        distributed.gather(part, dst=rank)
        return part
    whole = part.new_empty(distributed.get_world_size(), *part.shape)
    distributed.gather(part, list(whole), dst=rank)
    return whole.flatten(0, 1)


def one_each(jobs: Sequence[Job]) -> list[dict[str, float]]:
    """Worker k does job k on all the episodes. Each ends with all the weights and metrics."""
    data = [[_gathered(part, rank) for part in job.data] for rank, job in enumerate(jobs)]
    own = distributed.get_rank()
    with jobs[own].optimiser.alone():
        metrics = jobs[own].fit(data[own])
    for rank, job in enumerate(jobs):
        job.optimiser.follow(rank)
    everyones: list[Any] = [None] * len(jobs)
    distributed.all_gather_object(everyones, metrics)
    return everyones
