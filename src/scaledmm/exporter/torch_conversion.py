"""The Torch operations around the matmuls, through torch-mlir's conversion to TOSA."""

from __future__ import annotations

import importlib.util
import math
import re
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.core import dtypes, views
from scaledmm.errors import Diagnostic, Origin
from scaledmm.exporter.validation import refusal
from scaledmm.ir import tosa, tosa_faults
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, replace
from scaledmm.ir.torch_ops import CASTS, name_of, of_families
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.portable.matmul.body import rounded

_CONVERT = "convert-torch-to-tosa{require-full-tosa-conversion=false}"
# An op is decomposed only if it has no conversion of its own.
_PASSES = ("canonicalize", _CONVERT, "torch-decompose-complex-ops", "canonicalize", _CONVERT, "canonicalize", "cse")
_PIPELINE = f"builtin.module(func.func({','.join(_PASSES)}))"
_FINISH = ("torch-func-backend-type-conversion", "func.func(canonicalize,torch-finalizing-backend-type-conversion)")
_PLUMBING = ("torch.constant.", "torch.prim.", "torch_c.", "tosa.", "func.", "builtin.module", "scaledmm.")
_NO_TOSA = "torch-mlir has no TOSA for {} here"
_ERROR = re.compile(r"^(?P<place>.*?)error: (?P<message>.*)", re.MULTILINE)
_ILLEGAL = re.compile(r"failed to legalize operation 'torch\.(?P<name>[\w.]+)'")


def builtin_type(value: mlir.Value, operation: mlir.Operation) -> Type:
    """The type that a Torch tensor has after the conversion."""
    found = TorchTensor.of(value.type)
    if found is None or found.shape is None or found.dtype is None:
        raise refusal(Diagnostic(origin(operation), f"{value.type} lacks a rank or a dtype"))
    return tensor(found.shape, Type(found.element.removeprefix("s")))


def to_tosa(value: Value, operation: mlir.Operation) -> Value:
    return emit("torch_c.to_builtin_tensor", [value], builtin_type(value.raw, operation))


def replace_by_tosa(operation: mlir.Operation, value: Value) -> None:
    replace(operation, [emit("torch_c.from_builtin_tensor", [value], operation.result.type)])


def convert(program: Program) -> None:
    """Afterwards the module holds TOSA, and the operations of scaledmm that it had on builtin tensors."""
    _convert_float_casts(program)
    _convert_dynamic_reshapes(program)
    erase_dead(program)
    program.module = _converted(program)
    left = [operation for operation in program.operations() if not operation.name.startswith(_PLUMBING)]
    if left:
        raise refusal(*(Diagnostic(origin(op), _NO_TOSA.format(name_of(op))) for op in left))
    try:
        run_passes(program.module, *_FINISH)
    except mlir.MLIRError as error:
        raise refusal(*tosa_faults.faults(error)) from None


def _convert_float_casts(program: Program) -> None:
    """torch-mlir fails on them at a dynamic size, and forgets that PyTorch's cast to E4M3 saturates."""
    for operation in program.operations(*CASTS):
        source = operands(operation)[0]
        given, wanted = (tosa.dtype_of(builtin_type(value, operation)) for value in (source.raw, operation.result))
        if wanted is not None and given != wanted and {given, wanted} <= {*dtypes.HIGH_PRECISION, *tosa.ORDINARY_FP8}:
            with before(operation):
                wide = tosa.cast(to_tosa(source, operation), dtypes.F32)
                replace_by_tosa(operation, rounded(wide, wanted))


def _convert_dynamic_reshapes(program: Program) -> None:
    """Those that keep their one dynamic size. torch-mlir fails on them, or writes a -1, which TOSA forbids."""
    for operation in of_families(program, views.RESHAPES):
        source = operands(operation)[0]
        shapes = [builtin_type(value, operation).shape for value in (source.raw, operation.result)]
        statics = {math.prod(filter(None, shape)) for shape in shapes}
        if (
            operation.name != "torch.aten.view.dtype"
            and len(statics) == 1
            and all(shape.count(None) == 1 for shape in shapes)
        ):
            with before(operation):
                value = to_tosa(source, operation)
                varying = tosa.size(value, shapes[0].index(None))
                replace_by_tosa(operation, tosa.reshape(value, [size or varying for size in shapes[1]]))


def _converted(program: Program) -> mlir.Module:
    """In a child process, because the conversion aborts on some inputs."""
    package = importlib.util.find_spec("torch_mlir._mlir_libs")
    assert package is not None and package.origin is not None
    flags = ["--allow-unregistered-dialect", "--mlir-print-op-generic", "--mlir-print-debuginfo"]
    command = [str(Path(package.origin).with_name("torch-mlir-opt")), *flags, f"--pass-pipeline={_PIPELINE}"]
    text = program.text(generic=True, locations=True)
    done = subprocesses.run(command, text=text)
    if done.returncode == 0:
        return mlir.Module.parse(done.stdout)
    raise refusal(_failure(done.stderr))


def _failure(log: str) -> Diagnostic:
    error = _ERROR.search(log)
    if error is None:
        return Diagnostic(Origin(), "torch-mlir's conversion to TOSA crashed")
    illegal = _ILLEGAL.search(error["message"])
    cause = _NO_TOSA.format(illegal["name"]) if illegal else f"torch-mlir's conversion failed: {error['message']}"
    return tosa_faults.fault(error["place"], cause)
