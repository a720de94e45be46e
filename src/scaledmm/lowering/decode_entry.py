"""A second entry point, for calls in which every dynamic size is 1, such as a language model's next token.

IREE records the dispatches of a function with dynamic sizes again on each call, on one thread, before any of them
starts. Those of a static function it records once.
"""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, emit
from scaledmm.runtime.artifact.manifest import DECODE_ENTRY


def add_decode_entry(program: Program, options: Options) -> None:
    if not options.decode_entry:
        return
    main = program.functions()["main"]
    decode = main.clone(ip=mlir.InsertionPoint(main)).operation
    decode.attributes["sym_name"] = mlir.StringAttr.get(DECODE_ENTRY)
    block = decode.regions[0].blocks[0]
    for argument in block.arguments:
        type = TorchTensor.of(argument.type)
        if type is not None and type.shape is not None and None in type.shape:
            with mlir.InsertionPoint.at_block_begin(block):
                dynamic = emit("torch.tensor_static_info_cast", [Value(argument)], argument.type).raw
            argument.replace_all_uses_except(dynamic, dynamic.owner.operation)
            argument.set_type(
                TorchTensor(tuple(1 if size is None else size for size in type.shape), type.element).build()
            )
    control.set_types(decode, inputs=block.arguments.types)
