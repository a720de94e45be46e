"""Takes each `!tosa.block_scaled` tensor apart into its two planes, the elements and the scales."""

from __future__ import annotations

import re

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.ir import blobs, control, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, origin, producer, replace
from scaledmm.ir.types import I8, Type, tensor
from scaledmm.ir.values import Value, create, emit

# The bindings cannot hold a literal that is written type first, so constants of TOSA's own types are read as text.
_TYPE_FIRST = re.compile(r"values = dense<tensor<.*?> : (?P<body>.*)>}>", re.DOTALL)
_TYPE_LAST = re.compile(r"values = dense<(?P<body>.*?)> : tensor<", re.DOTALL)
_SCALES = re.compile(r"!tosa\.block_scaled<[^{}>]*, \{(?P<scales>[^}]*)\}>")

# Each op on block-scaled tensors, and the one that does the same to their planes.
_ON_PLANES = {"tosa.reshape": "tosa.reshape_block_scaled", "tosa.row_gather": "tosa.row_gather_block_scaled"}


def planes(value: Value) -> list[Value]:
    """After `split_producers`: the elements and the scales of a block-scaled tensor, or any other tensor alone."""
    if tosa.block_element(value.type) is None:
        return [value]
    joining = producer(value, tosa.RETYPE)
    if joining is None:
        raise _refusal(producer(value) or value.raw.owner.owner.operation)
    return operands(joining)


def split_producers(program: Program) -> None:
    """Makes the planes of each block-scaled tensor, and joins them for its users."""
    for function in program.operations("func.func"):
        if len(function.regions[0].blocks):
            _split_arguments(function.regions[0].blocks[0])
    for operation in program.operations("tosa.const", "tosa.cast", "tosa.identity", *_ON_PLANES):
        type = Type.of(operation.result.type)
        with before(operation):
            if tosa.block_element(type):
                replace(operation, [emit(tosa.RETYPE, _made_planes(operation, type), type)])
            elif (
                operation.name == "tosa.const" and tosa.dtype_of(type) == dtypes.MXINT8 and not blobs.key_in(operation)
            ):
                replace(operation, [_elements_of(_text(operation), type)])


def split_users(program: Program) -> None:
    for operation in program.operations("tosa.cast", "func.return"):
        given = operands(operation)
        if not any(tosa.block_element(value.type) for value in given):
            continue
        found = [plane for value in given for plane in planes(value)]
        with before(operation):
            if operation.name == "tosa.cast":
                replace(operation, [_cast_from(found, Type.of(operation.result.type))])
            else:
                create("func.return", found)
                _set_signature(operation.parent, results=[value.raw.type for value in found])
                operation.erase()
    tosa.erase_dead(program)
    for operation in program.operations():
        if any(tosa.block_element(value.type) for value in operands(operation)):
            raise _refusal(operation)


def _cast_from(planes: list[Value], type: Type) -> Value:
    """float32 holds every value that a narrower type can round to, so the result is rounded once."""
    values = tosa.cast_from_block_scaled(*planes)
    return values if values.type == type else emit("tosa.cast", [values], type)


def _refusal(operation: mlir.Operation) -> UnsupportedProgramError:
    reason = f"{operation.name} has no lowering on block-scaled tensors; cast them to f32 first"
    return UnsupportedProgramError(Diagnostic(origin(operation), reason))


def _plane_types(type: Type) -> list[Type]:
    dtype = tosa.block_element(type)
    return [type] if dtype is None else [type.holding(tosa.element(dtype)), tosa.scales_type(type)]


def _split_arguments(block: mlir.Block) -> None:
    old = [Value(argument) for argument in block.arguments]
    if not any(tosa.block_element(argument.type) for argument in old):
        return
    with mlir.InsertionPoint.at_block_begin(block):
        for argument in old:
            new = [
                Value(block.add_argument(type.build(), argument.raw.location)) for type in _plane_types(argument.type)
            ]
            argument.raw.replace_all_uses_with((emit(tosa.RETYPE, new, argument.type) if new[1:] else new[0]).raw)
    for _ in old:
        block.erase_argument(0)
    _set_signature(block.owner.operation, inputs=[argument.type for argument in block.arguments])


def _set_signature(
    function: mlir.Operation, inputs: list[mlir.Type] | None = None, results: list[mlir.Type] | None = None
) -> None:
    control.set_types(function, inputs, results)
    if (listed := "arg_attrs" if inputs else "res_attrs") in function.attributes:
        del function.attributes[listed]


def _made_planes(operation: mlir.Operation, type: Type) -> list[Value]:
    types = _plane_types(type)
    if operation.name == "tosa.const":
        text = _text(operation)
        scales = _SCALES.search(text)
        if scales is None:
            raise UnsupportedProgramError(Diagnostic(origin(operation), "this block-scaled constant lists no scales"))
        flat = _const(f"[{scales['scales']}]", tensor((scales["scales"].count(",") + 1,), types[1].element))
        sizes = [size or 0 for size in types[1].shape]
        return [_elements_of(text, types[0]), tosa.reshape(flat, sizes)]
    source, *rest = operands(operation)
    if operation.name == "tosa.identity":
        return planes(source)
    if operation.name == "tosa.cast" and tosa.block_element(source.type):
        source = tosa.cast_from_block_scaled(*planes(source))
    elif operation.name == "tosa.cast" and tosa.dtype_of(source.type) in (dtypes.F16, *tosa.ORDINARY_FP8):
        source = tosa.cast(source, dtypes.F32)
    name = _ON_PLANES.get(operation.name, "tosa.cast_to_block_scaled")
    return [Value(result) for result in create(name, [*planes(source), *rest], types, **tosa.block_size()).results]


def _text(operation: mlir.Operation) -> str:
    return str(operation.get_asm(print_generic_op_form=True, use_local_scope=True))


def _elements_of(text: str, type: Type) -> Value:
    match = _TYPE_FIRST.search(text) or _TYPE_LAST.search(text)
    if match is None:
        raise UnsupportedProgramError(f"a constant of {type} must be written as dense<...>")
    body = re.sub(r" : \w+", "", match["body"])
    if tosa.dtype_of(type) == dtypes.MXINT8:
        body = body.replace('"', "") if body.startswith("[") else body  # older builds write each byte as a string
        return tosa.retyped(_const(body, type.holding(I8)), type)
    return _const(body, type)


def _const(body: str, type: Type) -> Value:
    return emit("tosa.const", [], type, values=mlir.Attribute.parse(f"dense<{body}> : {type}"))
