"""Holds the ops of an MLIR file to the tables of ops, as an exported program's are held."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, origin
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import LIST, OPAQUE, STRICT_SHAPES, name_of
from scaledmm.lowering.describing import layers
from scaledmm.lowering.files import plumbing, sizes
from scaledmm.lowering.torch.table import row_of
from scaledmm.lowering.tosa import table
from scaledmm.ops import registry

if TYPE_CHECKING:
    from scaledmm.lowering.files.decomposing import Decomposer

# These compute nothing themselves.
_STRUCTURE = (
    *("builtin.module", "func.func", "func.call", "func.return", "scaledmm.", "torch.constant.", LIST),
    *("torch.vtensor.literal", "torch.prim.NumToTensor.Scalar", "torch.prim.If", "torch.prim.Loop"),
    *("torch.runtime.assert", sizes.CAST, "torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor"),
)
_OPERATORS = (OPAQUE, "torch.aten.", "torch.prims.", "torch.prim.max", "torch.prim.min", "torch.prim.abs")


def compiles(call: TorchCall, options: Options) -> object:
    """Whether a compile takes a call as it is."""
    return row_of(call) or layers.tuned(call, options)


def admit_ops(program: Program, options: Options) -> None:
    admit(program, lambda call: compiles(call, options))


def admit(program: Program, keeps: Callable[[TorchCall], object]) -> None:
    """Each Torch op is decomposed until `keeps` holds for it. What cannot be compiled is noted among the refusals."""
    for function in program.operations("func.func"):
        if STRICT_SHAPES in function.attributes:  # a file's signature does not say which sizes are equal
            del function.attributes[STRICT_SHAPES]

    @functools.cache
    def decomposer() -> Decomposer:
        from scaledmm.lowering.files.decomposing import Decomposer  # imports torch, which TOSA can do without

        return Decomposer(program, keeps)

    faults = []
    for operation in program.operations()[:-1]:  # the last is the module
        where = origin(operation)
        try:
            with before(operation):
                _admit(operation, keeps, decomposer)
        except UnsupportedProgramError as error:
            faults += [Diagnostic(where, fault.message) for fault in error._diagnostics]
    plumbing.erase_unused(program)
    faults += [Diagnostic(origin(op), cause) for op in program.operations() if (cause := _torch_fault(op))]
    program.refusals += dict.fromkeys(faults)


def _admit(
    operation: mlir.Operation, keeps: Callable[[TorchCall], object], decomposer: Callable[[], Decomposer]
) -> None:
    if plumbing.folded(operation):
        return
    if faults := list(_faults_outside_torch(operation)):
        raise UnsupportedProgramError(*faults)
    if not operation.name.startswith(_OPERATORS) or _is_mutable(operation):
        return
    name, call = name_of(operation), TorchCall.of(operation)
    if name in registry.BY_TORCH_OP or name.startswith("scaledmm."):  # these have verifiers of their own
        return
    if not keeps(call):
        decomposer().decompose(operation)
    elif sizes.are_trusted(operation, call):
        decomposer().check(operation)
    else:
        sizes.check(operation)


def _is_mutable(operation: mlir.Operation) -> bool:
    return any("!torch.tensor" in str(value.type) for value in (*operation.operands, *operation.results))


def _faults_outside_torch(operation: mlir.Operation) -> Iterator[str]:
    """An op in the body of a refused one is not named too."""
    name = operation.name
    if name.startswith("tosa."):
        yield from table.faults(operation)
    elif not name.startswith(("torch.", *_STRUCTURE)) and operation.parent.name.startswith(("tosa.", *_STRUCTURE)):
        yield f"{name} is of neither the Torch dialect nor TOSA; write it in one of them, or give the file to IREE"


def _torch_fault(operation: mlir.Operation) -> str | None:
    """Of an op that nothing has folded away."""
    name = name_of(operation)
    if _is_mutable(operation) and name not in registry.BY_TORCH_OP:
        return f"{name} has a !torch.tensor, which may change in place; make the program functional before importing it"
    if operation.name.startswith("torch.") and not operation.name.startswith(_OPERATORS + _STRUCTURE):
        return f"{name} is not an op that scaledmm compiles; write it with other ops"
    return None
