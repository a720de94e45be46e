"""Quantisers that no matmul has absorbed."""

from __future__ import annotations

from scaledmm.formats.rules import RULES
from scaledmm.ir import tensors
from scaledmm.ir.program import Program, before, replace
from scaledmm.ir.torch_ops import OPAQUE
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.kernels.quantise.tensors import quantise
from scaledmm.lowering.describing.quantised import read_quantise


def lower_quantisers(program: Program) -> None:
    for operation in program.operations(OPAQUE):
        call = read_quantise(operation)
        if call is None:
            continue
        rule = RULES[call.quantiser.rule]
        with before(operation):
            x = to_builtin(call.x)
            calibration = None if call.calibration is None else tensors.reshape(to_builtin(call.calibration), [1])
            elements, scales = quantise(x, call.quantiser, calibration)
            scales = tensors.reshape(scales, rule.scale.grid(tensors.dim(x, 0), x.type.shape[1] or 0))
            pairs = zip((elements, scales), operation.results, strict=True)
            replace(operation, [from_builtin(value, result.type) for value, result in pairs])
