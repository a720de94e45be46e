"""The Torch operations around the matmuls, as TOSA. torch-mlir's conversion fails on many, and gets others wrong."""

from __future__ import annotations

from scaledmm.errors import Diagnostic
from scaledmm.exporter import blame, lean, rows
from scaledmm.exporter.bridge import builtin_type
from scaledmm.exporter.rows.products import is_tosas_pool
from scaledmm.exporter.validation import refusal
from scaledmm.ir import control, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, erase_dead, operands, origin, replace, results
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import STRICT_SHAPES, dtype_of, name_of
from scaledmm.lowering.torch.table import row_of

_BRIDGES = ("torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor")
_PLUMBING = ("torch.constant.", "torch.prim.ListConstruct", *_BRIDGES, "tosa.", "func.", "builtin.module", "scaledmm.")
_LOOPS = ("aten.searchsorted.Tensor",)  # rows that TOSA gets by their decomposition
_CHECKS = ("cf.assert", "runtime.assert", "aten._assert_scalar", "bind_symbolic_shape")


def is_converted(call: TorchCall) -> bool:
    """Whether the call stays as it is. Any other is decomposed before the import, as for a compile."""
    return is_tosas_pool(call) or (call.name not in _LOOPS and row_of(call) is not None)


def convert_torch_ops(program: Program) -> None:
    """Afterwards the module holds TOSA, with its calls and its weights."""
    if is_tosa(program):
        return
    for check in program.operations():
        if name_of(check) in _CHECKS:
            check.erase()
    erase_dead(program)
    blame.mark(program)
    faults = rows.convert(program)
    tosa.erase_dead(program)
    erase_dead(program)
    if faults := faults or _left(program):
        raise refusal(*faults)
    _use_builtin_types(program)
    lean.shorten_moves(program)


def is_tosa(program: Program) -> bool:
    names = (operation.name for operation in program.operations())
    has_torch_types = any("!torch." in str(control.type_of(each)) for each in program.definitions().values())
    return not has_torch_types and all(name.startswith(("tosa.", "func.", "builtin.module")) for name in names)


def _left(program: Program) -> list[Diagnostic]:
    """An op on Python numbers is named only if none on tensors is, since it may be left for the sake of that one."""
    left = [operation for operation in program.operations() if not operation.name.startswith(_PLUMBING)]
    left = [operation for operation in left if any(map(dtype_of, results(operation)))] or left
    return [Diagnostic(origin(op), "" if blame.unmarked(origin(op))[1] else f"{op.name} has no TOSA") for op in left]


def _use_builtin_types(program: Program) -> None:
    for bridge in program.operations(*_BRIDGES):
        replace(bridge, operands(bridge))
    for operation in program.operations():
        blocks = [block for region in operation.regions for block in region.blocks]
        for value in (*operation.results, *(argument for block in blocks for argument in block.arguments)):
            if str(value.type).startswith("!torch."):
                value.set_type(builtin_type(value, operation).build())
        if operation.name == "func.func" and blocks:  # its body has come before it
            _declare_types(operation, blocks[0])


def _declare_types(function: mlir.Operation, block: mlir.Block) -> None:
    returned = block.operations[len(block.operations) - 1].operands
    control.set_types(function, block.arguments.types, [value.type for value in returned])
    if STRICT_SHAPES in function.attributes:
        del function.attributes[STRICT_SHAPES]
