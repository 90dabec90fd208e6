"""What the schemes' CPU kernels share."""

import numpy as np

from burgers_rl.base.compilation import make_kernel_decorator

Array = np.ndarray
# float32 constants keep float32 arithmetic from widening, and are exact in float64 too.
ZERO, QUARTER, HALF, ONE = (np.float32(x) for x in (0, 0.25, 0.5, 1))

compiled = make_kernel_decorator()
# Only kernels call these, and a wrapper for Python would double the time that they take to compile.
inlined = make_kernel_decorator(inline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
