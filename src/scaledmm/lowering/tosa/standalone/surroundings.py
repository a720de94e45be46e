"""The Torch operations around the matmuls, through torch-mlir's conversion to TOSA."""

from __future__ import annotations

import importlib.util
import re
import subprocess
from pathlib import Path

from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program, before, operands, origin
from scaledmm.ir.types import Type
from scaledmm.lowering.tosa.body import saturated
from scaledmm.lowering.tosa.standalone.validation import refusal

_CONVERT = "convert-torch-to-tosa{require-full-tosa-conversion=false}"
# An op is decomposed only if it has no conversion of its own.
_PIPELINE = f"builtin.module(func.func(canonicalize,{_CONVERT},torch-decompose-complex-ops,canonicalize,{_CONVERT},canonicalize,cse))"
_FINISH = ("torch-func-backend-type-conversion", "func.func(canonicalize,torch-finalizing-backend-type-conversion)")
_PLUMBING = ("torch.constant.", "torch.prim.", "torch_c.", "tosa.", "func.", "builtin.module", "scaledmm.")
_ERROR = re.compile(r"^(?:(?P<file>[^:\n]+):(?P<line>\d+):\d+: )?error: (?P<message>.*)", re.MULTILINE)


def convert(program: Program) -> None:
    """Afterwards the module holds TOSA, and the operations of scaledmm that it had on builtin tensors."""
    program.module = _converted(program)
    left = [operation for operation in program.operations() if not operation.name.startswith(_PLUMBING)]
    if left:
        raise refusal(*(Diagnostic(origin(op), f"torch-mlir has no TOSA for {_name(op)} here") for op in left))
    try:
        run_passes(program.module, *_FINISH)
    except mlir.MLIRError as error:
        faults = (Diagnostic(origin(item), item.message.splitlines()[0][:200]) for item in error.error_diagnostics)
        raise refusal(*faults) from None


def saturate_casts(program: Program) -> None:
    """torch-mlir makes PyTorch's cast to E4M3, which saturates, into TOSA's, which does not."""
    for operation in program.operations("tosa.cast"):
        (source,), dtype = operands(operation), tosa.dtype_of(Type.of(operation.result.type))
        if dtype is not None and source.type.is_float and source.type.bits > 8:
            with before(operation):
                operation.operands[0] = saturated(source, dtype).raw


def _name(operation: mlir.Operation) -> str:
    name = operation.attributes["name"].value if operation.name == "torch.operator" else operation.name
    return str(name).removeprefix("torch.")


def _converted(program: Program) -> mlir.Module:
    """In a child process, because the conversion aborts on some inputs."""
    package = importlib.util.find_spec("torch_mlir._mlir_libs")
    assert package is not None and package.origin is not None
    flags = ["--allow-unregistered-dialect", "--mlir-print-op-generic", "--mlir-print-debuginfo"]
    command = [str(Path(package.origin).with_name("torch-mlir-opt")), *flags, f"--pass-pipeline={_PIPELINE}"]
    text = program.text(generic=True, locations=True)
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if done.returncode == 0:
        return mlir.Module.parse(done.stdout)
    error = _ERROR.search(done.stderr)
    where = Origin(file=error["file"], line=int(error["line"])) if error and error["file"] else Origin()
    outcome = f"failed: {error['message'][:200]}" if error else "crashed"
    raise refusal(Diagnostic(where, f"torch-mlir's conversion to TOSA {outcome}"))
