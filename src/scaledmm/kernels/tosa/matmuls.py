"""The TOSA of one matmul, with its quantisers, marked so that it can be read back as that matmul."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from scaledmm.ir import tosa_checksums
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa import body, boundary, interface, quantisers
from scaledmm.kernels.tosa.functions import Tosa
from scaledmm.ops.matmul import QUANTISED_SIDES, Matmul, Role

EMPTY = "this call is empty, and TOSA has no empty tensors"


def fault(matmul: Matmul) -> str | None:
    if matmul.dynamic_k:
        return "only a run tells how much of K this call sums, which TOSA cannot say"
    return EMPTY if matmul.is_empty else None


def quantised(matmul: Matmul, given: Mapping[Role, Value], successor: bool) -> tuple[Matmul, dict[Role, Value]]:
    """Emits the quantisers. Returns the expressible matmul that is left, and its arguments."""
    left, arguments = interface.expressible(matmul), dict(given)
    for elements, scales, calibration in QUANTISED_SIDES:
        if quantiser := matmul.operand(elements).quantiser:
            made = quantisers.quantise(quantiser, given[elements], arguments.pop(calibration, None), successor)
            arguments |= zip((elements, scales), made, strict=False)
            operand = replace(left.operand(elements), element=quantisers.stored_element(quantiser))
            left = replace(left, a=operand) if elements.of_a else replace(left, b=operand)
    return left, arguments


def build(matmul: Matmul, given: Mapping[Role, Value], successor: bool) -> Value:
    computed, arguments = quantised(matmul, given, successor)
    result, described = body.build(computed, arguments, successor), interface.expressible(matmul)
    # The description no longer has a fnuz type, so such a quantiser stays outside the mark. So does B's.
    if (quantiser := matmul.a.quantiser) and described.a.element == matmul.a.element and not matmul.b.quantiser:
        described, arguments = described.with_quantiser(quantiser), dict(given)
    tosa_checksums.add_checksum(result, tosa_checksums.Checksummed(described, arguments, ""))
    return result


TOSA = Tosa(fault, interface.parameters, build, boundary.enter)
