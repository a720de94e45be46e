"""Holds a module to the TOSA specification, for a target with just the extensions that it needs."""

from __future__ import annotations

import re

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.exporter import blame
from scaledmm.ir import tosa, tosa_faults, variables
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program

SUGGESTION = "--matmuls-only writes just the matmuls' functions"

# Each extension, and what shows the need for it among the operations' names and types.
_EXTENSIONS = {
    "bf16": "xbf16",
    **{dtype.extension: f"x{dtype.tosa}>" for dtype in tosa.ORDINARY_FP8},
    "int64": "xi64",
    "mxfp": r"_block_scaled|x(f4|f6|f8E8M0|!tosa\.mxint8)",
    "mxfp_conv": "conv2d_block_scaled",
    "shape": r"tosa\.dim|(?<!const)_shape",
    "controlflow": "cond_if|while_loop",
    "variable": r"tosa\.variable",
    "mx_common": r"!tosa\.block_scaled",
    **{dtype.mx_extension: re.escape(f":{dtype.tosa}") for dtype in tosa.MX_ELEMENTS},
}


def refusal(*faults: Diagnostic) -> UnsupportedProgramError:
    advice = "Write these parts with other ops or with static sizes, or keep them out of the exported module"
    return UnsupportedProgramError(
        *blame.by_op(*faults), f"The whole program cannot be written as TOSA. {advice}; {SUGGESTION}"
    )


def _keeps_bytes(program: Program) -> bool:
    return any(variables.type_of(each).scalar == "i8" for each in program.at_top(variables.DECLARE))


def attach_target_and_validate(program: Program) -> None:
    operations = tosa.operations(program)
    types = {str(value.type) for operation in operations for value in (*operation.operands, *operation.results)}
    words = " ".join({operation.name for operation in operations} | types).replace("tensor<", "tensor<x")  # for 0-d
    extensions = ",".join(name for name, sign in _EXTENSIONS.items() if re.search(sign, words))
    profiles = "pro_int,pro_fp" if re.search(r"xi(16|32|64)>", words) or _keeps_bytes(program) else "pro_fp"
    target = f"specification_version=1.1.draft profiles={profiles}" + (extensions and f" extensions={extensions}")
    try:
        run_passes(program.module, f"tosa-attach-target{{{target}}}", "tosa-validate{strict-op-spec-alignment}")
    except mlir.MLIRError as error:
        raise refusal(*tosa_faults.faults(error)) from None
