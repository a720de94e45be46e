"""A second entry point, for calls in which every dynamic size is 1, such as a language model's next token.

IREE records the dispatches of a function with dynamic sizes again on each call, on one thread, before any of them
starts. Those of a static function it records once.
"""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value


def add_decode_entry(program: Program, options: Options) -> None:
    if not options.decode_entry:
        return
    main = program.functions()["main"]
    decode = main.clone(ip=mlir.InsertionPoint(main)).operation
    program.decode_entry = "decode"
    decode.attributes["sym_name"] = mlir.StringAttr.get(program.decode_entry)
    block = decode.regions[0].blocks[0]
    for argument in block.arguments:
        type = TorchTensor.of(argument.type)
        if type is not None and type.shape is not None and None in type.shape:
            _make_static(block, argument, type)
    control.set_types(decode, inputs=block.arguments.types)


def _make_static(block: mlir.Block, argument: mlir.Value, type: TorchTensor) -> None:
    """The cast is one of builtin tensors. torch-mlir would fold its own into some users, and then fail on them."""
    assert type.shape is not None
    uses = [(use.owner, use.operand_number) for use in argument.uses]
    with mlir.InsertionPoint.at_block_begin(block):
        argument.set_type(TorchTensor(tuple(1 if size is None else size for size in type.shape), type.element).build())
        static = to_builtin(Value(argument))
        dynamic = from_builtin(tensors.cast(static, tensor(type.shape, static.type.element)), type.build())
    for user, number in uses:
        user.operands[number] = dynamic.raw
