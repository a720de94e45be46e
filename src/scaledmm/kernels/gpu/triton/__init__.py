"""The one way to put a Triton kernel in a module, for any op and for both vendors.

Write the kernel in `sources/`, and call `launch` where the op's kernel is being built.
"""

from scaledmm.kernels.gpu.triton.compiler import Source, refusal
from scaledmm.kernels.gpu.triton.embedding import Input, Output, first_that_fits, launch

__all__ = ["Input", "Output", "Source", "first_that_fits", "launch", "refusal"]
