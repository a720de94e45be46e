"""Forms of a function for small calls. The runtime chooses among them by a call's shapes, so that no op has to."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from scaledmm.core.options import Options
from scaledmm.core.signature import MAIN, UNCHECKED, Function, Purpose
from scaledmm.formats import dtypes
from scaledmm.importer.dialect.entry_point import read_signatures
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, function_of, operands, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, create
from scaledmm.kernels.gpu import greedy
from scaledmm.kernels.kernel import Inline, Rows
from scaledmm.kernels.selection import choose
from scaledmm.ops import registry
from scaledmm.ops.description import Description
from scaledmm.targets.gpu import BY_NAME

_ROWS = {"any call": Rows.MANY, "few rows": Rows.FEW, "few tokens": Rows.FEW, "one token": Rows.ONE}


def expected_rows(program: Program, function: str) -> Rows:
    """A private function may be given any number."""
    return _ROWS[program.functions[function].made_for] if function in program.functions else Rows.MANY


def add_few_rows_entry(program: Program, options: Options) -> None:
    """Where a kernel has another form for few rows, and only a call tells how many there are."""
    read_signatures(program)
    dynamic: dict[Description, set[str]] = defaultdict(set)  # the functions that use each
    for operation in dialect.described_operations(program):
        description = dialect.description_of(operation)
        if any(None in argument.shape for argument in description.arguments.values()):
            dynamic[description].add(function_of(operation))
    for name in _originals(program):
        kernels = (choose(description, options).kernel for description, users in dynamic.items() if name in users)
        if any(isinstance(kernel.build, Inline) and kernel.build.for_few_rows for kernel in kernels):
            _add_form(program, name, "few rows", "few_rows")


def add_decode_entry(program: Program, options: Options) -> None:
    """For a language model's next token, where every dynamic size is 1. IREE records its dispatches only once.

    It checks no value, since that makes the host wait for the device. Its caller has, and indices are still clamped.
    The same goes for the form for few rows of a function with a cache, which computes the next tokens of a batch.
    """
    if not options.decode_entry:
        return
    read_signatures(program)
    attentions = program.operations(registry.CACHED_ATTENTION.ir_name)
    encoders = {function_of(each) for each in attentions if not dialect.description_of(each).reads}
    decoders = [name for name in _originals(program) if name not in encoders]
    forms = dict(_add_form(program, name, "one token", "decode") for name in decoders)
    for name in set(map(function_of, program.operations(*(op.ir_name for op in registry.CACHED)))):
        if name in program.functions and program.functions[name].made_for == "few rows":
            program.functions[name] = dataclasses.replace(program.functions[name], made_for="few tokens")
    unchecked = _unchecked(program)
    for check in program.operations("cf.assert", "util.optimization_barrier"):  # the barriers belong to checks
        if function_of(check) in unchecked:
            replace(check, operands(check)[: len(check.results)])
    for form in forms.values():
        block = form.regions[0].blocks[0]
        for argument in block.arguments:
            _make_static(block, argument)
        control.set_types(form, inputs=block.arguments.types)


def choose_tokens(program: Program, options: Options) -> None:
    """On a GPU, those forms also give the likeliest tokens, so that greedy decoding need not download the logits."""
    if options.target.backend not in ("cuda", "rocm"):
        return
    for name in _unchecked(program):
        function, form = program.functions[name], program.definitions()[name]
        logits, *others = function.signature.outputs
        if others or logits.dtype is not dtypes.F32 or len(logits.shape) != 2 or not isinstance(logits.shape[1], int):
            continue
        end = control.terminator(form.regions[0].blocks[0])
        with before(end):
            tokens = greedy.likeliest(to_builtin(operands(end)[0]), BY_NAME[options.target.name])
            type = TorchTensor(tokens.type.shape, "si32").build()
            create("func.return", [*operands(end), from_builtin(tokens, type)])
        end.erase()
        control.set_types(form, results=[*control.type_of(form).results, type])
        program.functions[name] = dataclasses.replace(function, chooses=True)


def _unchecked(program: Program) -> list[str]:
    return [name for name, function in program.functions.items() if function.made_for in UNCHECKED]


def _originals(program: Program) -> list[str]:
    return [name for name, function in program.functions.items() if function.form_of is None]


def _add_form(program: Program, name: str, made_for: Purpose, suffix: str) -> tuple[str, mlir.Operation]:
    defined, symbol = program.definitions(), suffix if name == MAIN else f"{name}_{suffix}"
    while symbol in defined:
        symbol += "_"
    copy = defined[name].clone(ip=mlir.InsertionPoint(defined[name])).operation
    copy.attributes["sym_name"] = mlir.StringAttr.get(symbol)
    program.functions[symbol] = Function(program.functions[name].signature, made_for, name)
    return symbol, copy


def _make_static(block: mlir.Block, argument: mlir.Value) -> None:
    """The cast is one of builtin tensors. torch-mlir would fold its own into some users, and then fail on them."""
    type = TorchTensor.of(argument.type)
    if type is None or type.shape is None or None not in type.shape:
        return
    uses = [(use.owner, use.operand_number) for use in argument.uses]
    with mlir.InsertionPoint.at_block_begin(block):
        argument.set_type(TorchTensor(tuple(1 if size is None else size for size in type.shape), type.element).build())
        static = to_builtin(Value(argument))
        dynamic = from_builtin(tensors.cast(static, tensor(type.shape, static.type.element)), type.build())
    for user, number in uses:
        user.operands[number] = dynamic.raw
