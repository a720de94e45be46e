"""A matmul of an image's patches, as a convolution that reads the image itself."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core.options import PROGRAM, Options
from scaledmm.errors import Diagnostic, InvalidProgramError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, producer, replace
from scaledmm.ir.torch_calls import TensorType, TorchCall
from scaledmm.ir.torch_ops import OPAQUE, name_of
from scaledmm.ir.values import Value
from scaledmm.kernels.selection import is_tuned
from scaledmm.kernels.tosa import convolutions as in_tosa
from scaledmm.ops.convolution import Patches, QuantisedConvolution, Window
from scaledmm.ops.matmul import Role


@dataclass(frozen=True)
class PatchesCall:
    patches: Patches
    image: Value


def read_patches(operation: mlir.Operation | None) -> PatchesCall | None:
    """None if `operation` is something else."""
    if operation is None or name_of(operation) != dialect.PATCHES:
        return None
    call = TorchCall.of(operation)
    match call.arguments, call.results:
        case [TensorType(shape, dtype), *geometry, int(depth)], [TensorType(rows, result)] if (
            dtype == result
            and dtype in HIGH_PRECISION
            and len(shape) == len(geometry) == 4
            and all(isinstance(each, list) and list(map(type, each)) == [int, int] for each in geometry)
        ):
            patches = Patches(shape, tuple(map(Window, *geometry)), depth)
            if patches.is_valid and rows == (patches.rows, patches.k):
                return PatchesCall(patches, operands(operation)[0])
    takes = "floats [batch, height, width, channels], a size, stride, padding and dilation for both axes, and a depth"
    raise InvalidProgramError(Diagnostic(origin(operation), f"{dialect.PATCHES} takes {takes}"))


def _in_torch(value: Value) -> Value:
    bridge = producer(value, "torch_c.to_builtin_tensor")
    return value if bridge is None else operands(bridge)[0]


def absorb_patches(program: Program, options: Options) -> None:
    """Where a kernel, or the one op of emitted TOSA, can take the result. Other patches are copied."""
    found = [each for each in program.operations(OPAQUE) if read_patches(each)]
    for operation in program.operations(dialect.MATMUL) if found else ():
        matmul, arguments = dialect.description_of(operation), dialect.arguments_of(operation)
        if (call := read_patches(producer(_in_torch(arguments[Role.A])))) is None or not matmul.a.quantiser:
            continue
        convolution = QuantisedConvolution(matmul, call.patches)
        if options.goal == PROGRAM:
            takes = in_tosa.is_one_op(convolution) and not options.uses_matmul_t
        else:
            takes = not call.patches.are_pixels and is_tuned(convolution, options)
        if takes:
            with before(operation):
                made = dialect.described(convolution, arguments | {Role.A: call.image}, operation.result.type)
            replace(operation, [made])
    if found:
        erase_dead(program)
