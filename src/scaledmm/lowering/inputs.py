"""Keeps a call from writing to its caller's tensors."""

from __future__ import annotations

from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, is_used
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.values import Value, emit


def protect_inputs(program: Program) -> None:
    """IREE updates an input in place if a scatter or a slice assignment is its only user.

    So each input gets a second user, which does nothing. IREE then copies an input only where it is written to.
    """
    for function in program.definitions(public=True).values():
        block = function.regions[0].blocks[0]
        with mlir.InsertionPoint.at_block_begin(block):
            for argument in block.arguments:
                has_builtin_form = not str(argument.type).startswith("!torch.tensor")
                if is_used(argument) and has_builtin_form:
                    tensor = to_builtin(Value(argument))
                    emit("util.optimization_barrier", [tensor], tensor.type)
