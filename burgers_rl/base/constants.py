"""Arrays that never change, in whichever dtype and on whichever device they are needed."""

import numpy as np
import torch
from torch import Tensor

from burgers_rl.base.tracing import is_tracing


class Constant:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._copies: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        key = other.dtype, other.device
        if key not in self._copies:
            if is_tracing():  # the tensor would belong to the transform, and must not outlive it
                return torch.tensor(self.array, dtype=key[0], device=key[1])
            with torch.inference_mode(False):  # or it could never take part in a gradient
                self._copies[key] = torch.tensor(self.array, dtype=key[0], device=key[1])
        return self._copies[key]
