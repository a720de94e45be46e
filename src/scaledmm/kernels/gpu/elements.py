"""Which element types GPU kernels decode, judged by their records alone, and those records as Triton takes them."""

from __future__ import annotations

import math

from scaledmm.formats.dtypes import BF16, E8M0, F16, HIGH_PRECISION, DType, Specials
from scaledmm.formats.operands import Operand
from scaledmm.kernels.kernel import NoKernel


def refusal(*operands: Operand) -> NoKernel | None:
    """Kernels count on a decoded value being exact in either 16-bit type, with bfloat16's range to spare for scales."""
    scales = [x.scale.dtype for x in operands if x.scale and x.scale.dtype != E8M0]
    for dtype in (*(x.element for x in operands), *scales):
        if dtype not in HIGH_PRECISION and (reason := _obstacle(dtype)):
            return NoKernel(f"no decoder takes {dtype} to a 16-bit matrix unit, as {reason}")
    return None


def _obstacle(dtype: DType) -> str | None:
    encoding = dtype.encoding if dtype.low_precision else None
    if not (dtype.step or (encoding and encoding.magnitude_bits < dtype.bits and encoding.bias >= 0)):
        return "it is neither a signed byte nor a small float with a sign and a bias of 0 or more"
    fills_its_bits = encoding and (encoding.magnitude_bits, encoding.specials) == (dtype.bits - 1, Specials.NONE)
    if dtype.bits != 8 and not (dtype.bits in (4, 6) and fills_its_bits):
        return "it is packed, and is not a float of 4 or 6 bits whose every code is a number"
    if math.frexp(dtype.least)[0] != 0.5 or dtype.least < F16.least or dtype.largest > F16.largest:
        return f"{F16} and {BF16} do not both hold all its values"
    return None


def fields(dtype: DType) -> dict[str, object] | None:
    """The FORMAT that `triton/sources/decoding.py` takes. A high-precision type needs none."""
    if dtype in HIGH_PRECISION:
        return None
    if (encoding := dtype.encoding) is None:
        return {"step": dtype.step}
    return {
        "name": f"e{encoding.exponent_bits}m{encoding.mantissa_bits}",  # for a unit that applies scales
        "step": None,
        "magnitude_bits": encoding.magnitude_bits,
        "mantissa_bits": encoding.mantissa_bits,
        "bias": encoding.bias,
        "specials": encoding.specials.name,
        "is_exponent": dtype == E8M0,
        "is_cut_float16": (encoding.exponent_bits, encoding.bias, encoding.specials) == (5, 15, Specials.IEEE),
    }
