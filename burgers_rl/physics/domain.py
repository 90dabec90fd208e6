"""The grid."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import TINY, Checked, within

MAX_CELLS = 1024  # per axis
MAX_TOTAL_CELLS = 256 * 256


@dataclass(frozen=True)
class Domain(Checked):
    """`cells` per axis on [0, length], with zero outside or wrapped around."""

    cells: tuple[int, ...] = within((32,), 2, MAX_CELLS)
    length: float = within(1.0, TINY, 1e6)
    boundary: Literal["zero", "periodic"] = "zero"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.cells) not in (1, 2):
            raise UserError(f"cells needs one or two numbers, not {list(self.cells)}")
        if self.size > MAX_TOTAL_CELLS:
            raise UserError(f"the grid has {self.size:,} cells; the limit is {MAX_TOTAL_CELLS:,}")

    @cached_property
    def rank(self) -> int:
        return len(self.cells)

    @cached_property
    def size(self) -> int:
        return math.prod(self.cells)

    @cached_property
    def periodic(self) -> bool:
        return self.boundary == "periodic"

    @cached_property
    def field_shape(self) -> tuple[int, ...]:
        """The shape of one case's state or force."""
        return self.cells if self.rank == 1 else (*self.cells, self.rank)
