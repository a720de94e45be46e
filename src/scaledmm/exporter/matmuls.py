"""The TOSA of one matmul, with its quantiser if it has one, marked so that it can be read back as that matmul."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from scaledmm.exporter import quantisers
from scaledmm.formats.dtypes import F32
from scaledmm.ir import tosa, tosa_checksums
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.portable.matmul import body, interface
from scaledmm.ops.matmul import Matmul, Role


def without_constants(matmul: Matmul) -> Matmul:
    """Neither constness nor fast accumulation changes the TOSA."""
    return replace(matmul, a=replace(matmul.a, constant=False), b=replace(matmul.b, constant=False), fast_accum=False)


def parameters(matmul: Matmul, successor: bool) -> dict[Role, Type]:
    inner = interface.expressible(matmul)
    found = interface.parameters(inner, successor)
    if quantiser := matmul.a.quantiser:
        found.pop(Role.A_SCALE, None)
        found[Role.A] = tensor((1, inner.m, inner.k), tosa.element(quantiser.source))
        found |= {Role.A_CALIBRATION: tensor((1, 1, 1), F32)} if quantiser.calibrated else {}
    return found


def checksummed_body(matmul: Matmul, given: Mapping[Role, Value], successor: bool, layer: str) -> Value:
    described = computed = without_constants(interface.expressible(matmul))
    marked = operands = dict(given)
    if quantiser := matmul.a.quantiser:
        made = quantisers.quantise(quantiser, given[Role.A], given.get(Role.A_CALIBRATION), successor)
        operands = {role: value for role, value in given.items() if role is not Role.A_CALIBRATION}
        operands |= zip((Role.A, Role.A_SCALE), made, strict=False)
        computed = replace(described, a=replace(described.a, element=quantisers.stored_element(quantiser)))
        if described.a.element == matmul.a.element:
            described = replace(described, a=replace(described.a, quantiser=quantiser))
        else:  # a fnuz type, which the description no longer has
            marked = operands
    result = body.build(computed, operands, successor)
    tosa_checksums.add_checksum(result, tosa_checksums.Checksummed(described, marked, layer))
    return result
