"""The operations around the matmuls, rewritten so that IREE compiles them and gives eager's results."""

from __future__ import annotations

from scaledmm.ir.program import Program
from scaledmm.lowering.surroundings.casts import lower_casts
from scaledmm.lowering.surroundings.elementwise import lower_elementwise
from scaledmm.lowering.surroundings.extremes import lower_extremes
from scaledmm.lowering.surroundings.quantisers import lower_quantisers
from scaledmm.lowering.surroundings.reshapes import lower_reshapes
from scaledmm.lowering.surroundings.storage import refuse_float64, refuse_what_is_left, store_as_bytes
from scaledmm.lowering.surroundings.subnormals import mark_quantisation
from scaledmm.lowering.surroundings.widening import widen
from scaledmm.options import Options


def legalise(program: Program, options: Options) -> None:
    """Afterwards no Torch tensor holds a narrow float, and no operation is opaque."""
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
