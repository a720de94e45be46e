"""Copies of `@main` for small calls. The runtime chooses among them by a call's shapes, so that no op has to."""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Inline, Rows
from scaledmm.kernels.selection import choose

MAIN, FEW_ROWS, DECODE = NAMES = "main", "few_rows", "decode"


def of(operation: mlir.Operation) -> str:
    """The entry point that an operation is in. A private function counts as part of `@main`."""
    while operation.name != "func.func":
        operation = operation.parent
    return name if (name := control.symbol_of(operation)) in NAMES else MAIN


def expected_rows(entry: str) -> Rows:
    return {MAIN: Rows.MANY, FEW_ROWS: Rows.FEW, DECODE: Rows.ONE}[entry]


def add_few_rows_entry(program: Program, options: Options) -> None:
    """Where a kernel has another form for few rows, and only a call tells how many there are."""
    described = {dialect.description_of(operation) for operation in dialect.described_operations(program)}
    dynamic = (each for each in described if any(None in argument.shape for argument in each.arguments.values()))
    if any(isinstance(choose(description, options).kernel.build, Inline) for description in dynamic):
        _copy_of_main(program, FEW_ROWS)


def add_decode_entry(program: Program, options: Options) -> None:
    """For a language model's next token, where every dynamic size is 1. IREE records its dispatches only once.

    It checks no value, since that makes the host wait for the device. Its caller has, and indices are still clamped.
    """
    if not options.decode_entry:
        return
    decode = _copy_of_main(program, DECODE)
    for check in program.operations("cf.assert", "util.optimization_barrier"):  # the barriers belong to checks
        if of(check) == DECODE:
            replace(check, operands(check)[: len(check.results)])
    block = decode.regions[0].blocks[0]
    for argument in block.arguments:
        type = TorchTensor.of(argument.type)
        if type is not None and type.shape is not None and None in type.shape:
            _make_static(block, argument, type)
    control.set_types(decode, inputs=block.arguments.types)


def _copy_of_main(program: Program, name: str) -> mlir.Operation:
    main = program.functions()[MAIN]
    copy = main.clone(ip=mlir.InsertionPoint(main)).operation
    copy.attributes["sym_name"] = mlir.StringAttr.get(name)
    program.entry_points[name] = name
    return copy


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
