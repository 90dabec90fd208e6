"""The settings of a task's random cases. `samplers.py` draws them."""

from dataclasses import dataclass

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown
from burgers_rl.base.settings import Checked, within
from burgers_rl.task.plant import Plant

SAMPLERS = ("bumps", "diffphycon", "safe", "shock", "pulse", "pulse-to-wave")


@dataclass(frozen=True)
class Sampling(Checked):
    plant: Plant
    sampler: str = "bumps"
    amplitude: float = within(1.0, 0, 1e6)
    bumps: int = within(2, 1, 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler not in SAMPLERS and not plugins.is_plugin(self.sampler):
            raise unknown("sampler", self.sampler, [*SAMPLERS, "module:function"])
        if self.sampler in SAMPLERS[1:] and self.plant.domain.rank != 1:
            raise UserError(f"the {self.sampler} sampler is one-dimensional")
        if self.sampler == "shock" and not self.plant.usual_viscosity:
            raise UserError("the shock sampler needs a viscosity, which gives the shock its width")

    @property
    def unused(self) -> tuple[str, ...]:
        return ("bumps",) if self.sampler.startswith("pulse") else ()
