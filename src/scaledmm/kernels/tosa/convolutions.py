"""Which quantised convolutions `tosa.conv2d_block_scaled` can say."""

from __future__ import annotations

from scaledmm.formats.dtypes import MXINT8
from scaledmm.formats.rules import Method, rule_of
from scaledmm.ops.convolution import QuantisedConvolution


def is_one_op(convolution: QuantisedConvolution) -> bool:
    """Both operands are of one MX type, and the image is rounded by TOSA's own cast. The op lacks MXINT8."""
    a, b = convolution.matmul.a, convolution.matmul.b
    if not (a.quantiser and rule_of(a.quantiser).method is Method.MX_FITTING and convolution.rounds_pixels):
        return False
    is_alike = (a.element.in_tosa, a.scale, False) == (b.element.in_tosa, b.scale, b.global_scale)
    return is_alike and b.constant and a.element != MXINT8
