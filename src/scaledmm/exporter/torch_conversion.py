"""The Torch operations around the matmuls, as TOSA: by our own rules, or else by torch-mlir's conversion."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import Diagnostic, Origin
from scaledmm.exporter import blame, rows
from scaledmm.exporter.bridge import builtin_type, replace_by_tosa, to_tosa
from scaledmm.exporter.validation import refusal
from scaledmm.formats import dtypes
from scaledmm.ir import control, dialect, tosa, tosa_checksums, tosa_faults
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, replace, results
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import CASTS, argument_index, dtype_of, is_none, shape_of, tensor_operands, tensor_type
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, create, emit
from scaledmm.kernels.tosa.body import rounded
from scaledmm.lowering.torch.moves import only_moves
from scaledmm.lowering.torch.pointwise import retype
from scaledmm.lowering.torch.table import row_of

_CONVERT = "convert-torch-to-tosa{require-full-tosa-conversion=false}"
# An op is decomposed only if it has no conversion of its own.
_PASSES = ("canonicalize", _CONVERT, "torch-decompose-complex-ops", "canonicalize", _CONVERT, "canonicalize", "cse")
_PIPELINE = f"builtin.module(func.func({','.join(_PASSES)}))"
_FINISH = ("torch-func-backend-type-conversion", "func.func(canonicalize,torch-finalizing-backend-type-conversion)")
_PLUMBING = ("torch.constant.", "torch.prim.", "torch_c.", "tosa.", "func.", "builtin.module", "scaledmm.")
# TOSA has these as ops of its own, so they are not decomposed into the table's rows.
_POOLS = ("aten.max_pool2d", "aten.avg_pool2d")
_LOOPS = ("aten.searchsorted.Tensor",)  # rows that TOSA gets by their decomposition
_CHECKS = ("cf.assert", "torch.runtime.assert", "torch.aten._assert_scalar", "torch.bind_symbolic_shape")
_HALVES = (dtypes.BF16, dtypes.F16)
_FOLDED = ("arith.constant", "torch.vtensor.literal")  # what torch-mlir's folders make of TOSA's constants
_ERROR = re.compile(r"^(?P<place>.*?)error: (?P<message>.*)", re.MULTILINE)
_LOCATION = re.compile(r'loc\(".*')


def is_converted(call: TorchCall) -> bool:
    """Whether the call stays as it is. Any other is decomposed before the import, as for a compile."""
    return call.name in _POOLS or (call.name not in _LOOPS and row_of(call) is not None)


def convert_torch_ops(program: Program) -> None:
    """Afterwards the module holds TOSA, with its calls and its weights."""
    if is_tosa(program):
        return
    for check in program.operations(*_CHECKS):
        check.erase()
    erase_dead(program)
    _isolate_weights(program)
    functions = [_set_aside(function) for function in tosa_checksums.sealed_functions(program)]
    _convert(program)
    declarations = program.definitions()
    for function in functions:
        program.module.body.append(function)
        if (symbol := control.symbol_of(function)) in declarations:
            declarations[symbol].erase()


def is_tosa(program: Program) -> bool:
    return all(operation.name.startswith(("tosa.", "func.", "builtin.module")) for operation in program.operations())


def _isolate_weights(program: Program) -> None:
    """Gives the weights builtin types, so that the conversion lets them be, and never has to print them."""
    for operation in program.operations(dialect.WEIGHT):
        if TorchTensor.of(operation.result.type):
            with before(operation):
                type = builtin_type(operation.result, operation)
                replace_by_tosa(operation, dialect.weight(operation.attributes["name"].value, type))


def _set_aside(function: mlir.Operation) -> mlir.Operation:
    """Leaves a declaration, since the conversion would fold the steps that a quantiser takes for their rounding."""
    with before(function):
        kept = {name: function.attributes[name] for name in ("sym_name", "function_type", "sym_visibility")}
        create("func.func", regions=1, **kept)
    function.detach_from_parent()
    return function


def _convert(program: Program) -> None:
    blame.mark(program)
    rows.convert(program)
    _refuse_uint8(program)
    _compute_in_float32(program)
    _convert_float_casts(program)
    tosa.erase_dead(program)
    erase_dead(program)
    program.module = _converted(program)
    left = [operation for operation in program.operations() if not operation.name.startswith(_PLUMBING + _FOLDED)]
    if left:
        raise refusal(
            *(Diagnostic(origin(op), "" if blame.unmarked(origin(op))[1] else f"{op.name} has no TOSA") for op in left)
        )
    try:
        run_passes(program.module, *_FINISH)
    except mlir.MLIRError as error:
        raise refusal(*tosa_faults.faults(error)) from None
    for folded in program.operations("arith.constant"):
        with before(folded):
            replace(folded, [emit("tosa.const", [], folded.result.type, values=folded.attributes["value"])])


def _refuse_uint8(program: Program) -> None:
    """torch-mlir would take it for int8."""
    faults = [
        Diagnostic(origin(operation), "on uint8")
        for operation in program.operations()
        if operation.name.startswith(("torch.aten.", "torch.prims."))
        and not only_moves(operation)
        and dtypes.U8 in map(dtype_of, (*tensor_operands(operation), *results(operation)))
    ]
    if faults:
        raise refusal(*faults)


def _compute_in_float32(program: Program) -> None:
    """As eager does with 16-bit floats, each op rounds only its result. In TOSA, each step within it would round."""
    for operation in program.operations():
        if not operation.name.startswith("torch.aten.") or operation.name in CASTS or only_moves(operation):
            continue
        narrow = {index: value for index, value in enumerate(operands(operation)) if dtype_of(value) in _HALVES}
        named = argument_index(operation, "dtype")
        if not narrow or not (named is None or is_none(operands(operation)[named])):
            continue
        with before(operation):
            for index, value in narrow.items():
                operation.operands[index] = _cast(value, dtypes.F32, operation).raw
        for result in results(operation):
            if (dtype := dtype_of(result)) is not None and dtype in _HALVES:
                retype(result, dtypes.F32, functools.partial(_cast, dtype=dtype, operation=operation))


def _cast(value: Value, dtype: dtypes.DType, operation: mlir.Operation) -> Value:
    cast = tosa.cast(to_tosa(value, operation), dtype)
    return emit("torch_c.from_builtin_tensor", [cast], tensor_type(shape_of(value), dtype))


def _convert_float_casts(program: Program) -> None:
    """torch-mlir fails on them at a dynamic size, and forgets that PyTorch's cast to E4M3 saturates."""
    for operation in program.operations(*CASTS):
        source = operands(operation)[0]
        given, wanted = (tosa.dtype_of(builtin_type(value, operation)) for value in (source.raw, operation.result))
        if wanted is not None and given != wanted and {given, wanted} <= {*dtypes.HIGH_PRECISION, *tosa.ORDINARY_FP8}:
            with before(operation):
                wide = tosa.cast(to_tosa(source, operation), dtypes.F32)
                replace_by_tosa(operation, rounded(wide, wanted))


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
    place = _LOCATION.search(log, error.end())  # only the note that quotes the op has its layer
    return tosa_faults.fault(place[0] if place else error["place"], f"in torch-mlir: {error['message']}")
