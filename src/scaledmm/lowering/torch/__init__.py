"""The operations around the matmuls, rewritten so that IREE compiles them and gives eager's results."""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.ir.program import Program
from scaledmm.lowering.torch.casts import lower_casts
from scaledmm.lowering.torch.elementwise import lower_elementwise
from scaledmm.lowering.torch.extremes import lower_extremes
from scaledmm.lowering.torch.quantisers import lower_quantisers
from scaledmm.lowering.torch.reshapes import lower_reshapes
from scaledmm.lowering.torch.storage import refuse_float64, refuse_what_is_left, store_as_bytes
from scaledmm.lowering.torch.subnormals import mark_quantisation
from scaledmm.lowering.torch.widening import widen


def legalise(program: Program, options: Options) -> None:
    """Afterwards no Torch tensor holds a low-precision float, and no operation is opaque."""
    if options.target.backend == "vulkan":
        refuse_float64(program)
    lower_quantisers(program)
    mark_quantisation(program)
    lower_extremes(program)
    lower_elementwise(program)
    widen(program)
    lower_casts(program)
    lower_reshapes(program)
    refuse_what_is_left(program)
    store_as_bytes(program)
