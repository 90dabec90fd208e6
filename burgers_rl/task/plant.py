"""The plant: the equation, how long it runs, and what disturbs it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from burgers_rl.base.constants import Constant
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import within
from burgers_rl.physics import Physics


@dataclass(frozen=True)
class Plant(Physics):
    step_count: int = within(32, 1, 4096)
    process_noise: float = within(0.0, 0, 1e6)  # sigma added to the state, per sqrt(time)
    refine: int = within(1, 1, 64)  # the simulation has this many times the cells and steps
    # Who computes the step is no part of what the task is.
    backend: Literal["torch", "phiflow"] = field(default="torch", compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend == "phiflow" and self.scheme != "reference":
            raise UserError(f"the phiflow backend has no '{self.scheme}' scheme, only 'reference'")

    @property
    def crossing(self) -> float:
        return max(self.domain.cells) / self.step_count

    @property
    def is_disturbed(self) -> bool:
        """Whether noise acts on the state, so that equal actions may lead to different states."""
        return bool(self.process_noise) or self.boundaries.is_noisy

    def mask(self, spans: tuple[range, ...], name: str) -> Constant:
        """(*field_shape,): 0 in these ranges of cells along the first axis, 1 elsewhere."""
        mask = np.ones(self.domain.field_shape)
        for span in spans:
            if span.stop > len(mask):
                raise UserError(f"{name} reaches past the grid's {len(mask)} cells")
            mask[span.start : span.stop] = 0
        if not mask.any():
            raise UserError(f"{name} covers the whole grid")
        return Constant(mask)
