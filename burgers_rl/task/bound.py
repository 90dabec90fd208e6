"""The bound of the action space of a task without `max_force`. The task never clips to it."""

import logging
from functools import cache

from burgers_rl.task.plant import Plant
from burgers_rl.task.sampling import Sampling


def default_bound(plant: Plant, sampling: Sampling, control: object) -> float:
    """64 on the default task, and the same in any units: a force is length / time^2.

    That is the force which, in one step, gives twice the speed that crosses the domain in an
    episode. It also grows with the amplitude, which multiplies drawn speeds and forces alike.
    """
    haste = 0.03 / plant.dt
    speed = plant.domain.length * haste * max(1, 32 / plant.step_count)
    if control == "boundary":  # a speed
        return float(f"{4 * max(sampling.amplitude, speed):.6g}")
    factor = max(sampling.amplitude * max(1, haste), speed * haste)
    return float(f"{64 * factor:.6g}")


@cache  # once per process
def warn_of_clipping(bound: float) -> None:
    logging.getLogger("burgers_rl").warning(
        "an action was clipped to the default action space, ±%g; set max_force to choose the bound",
        bound,
    )
