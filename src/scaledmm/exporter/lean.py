"""Takes out of TOSA what does no work, or does it again.

Upstream's `canonicalize` is not used, because its folds change results: it takes a product with 0 for 0, even of a NaN.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from scaledmm.exporter import constants
from scaledmm.exporter.rows import layout
from scaledmm.exporter.validation import refusal
from scaledmm.ir import cache_checksums, control, dialect, tosa, tosa_checksums, tosa_faults
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.literals import LiteralReader
from scaledmm.ir.program import Program, before, erase_dead, operands, producer, replace
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, attribute, create, emit

_GROUP = "scaledmm.group"  # upstream's `cse` merges only ops with equal attributes


def shorten_moves(program: Program) -> None:
    """A chain of reshapes or of transposes becomes one, and a constant takes the shape that it is used in."""
    sealed = tosa_checksums.sealed_functions(program)
    steps: dict[Callable[..., Value | None], str] = {
        _size_of_reshape: "tosa.dim",
        _one_transpose: "tosa.transpose",
        _one_reshape: "tosa.reshape",
        _reshaped_constant: "tosa.reshape",
    }
    for step, name in steps.items():
        for operation in (each for each in program.operations(name) if each.parent not in sealed):
            with before(operation):
                if (value := step(operation, operands(operation)[0])) is not None:
                    replace(operation, [value])
        tosa.erase_dead(program)
    erase_dead(program)


def _size_of_reshape(operation: mlir.Operation, x: Value) -> Value | None:
    """So that a size alone does not keep a reshape."""
    reshape = producer(x, "tosa.reshape")
    if reshape is None:
        return None
    listed = producer(shape := operands(reshape)[1], "tosa.concat_shape")
    sizes = [shape] if listed is None else operands(listed)
    if len(sizes) != len(x.type.shape):
        return None
    size = sizes[operation.attributes["axis"].value]
    return None if producer(size, "tosa.const_shape") else size


def _one_transpose(operation: mlir.Operation, x: Value) -> Value | None:
    if (earlier := producer(x, "tosa.transpose")) is None:
        return None
    order = [earlier.attributes["perms"][axis] for axis in operation.attributes["perms"]]
    return layout.permuted(operands(earlier)[0], order)


def _one_reshape(operation: mlir.Operation, x: Value) -> Value | None:
    if (earlier := producer(x, "tosa.reshape")) is not None:
        x = operands(earlier)[0]
        operation.operands[0] = x.raw
    return x if x.raw.type == operation.result.type and x.type.shape.count(None) < 2 else None


def _reshaped_constant(operation: mlir.Operation, x: Value) -> Value | None:
    """No elements come to stand twice."""
    type, source = Type.of(operation.result.type), producer(x, "tosa.const", dialect.WEIGHT)
    if source is None or None in type.shape or (dtype := tosa.dtype_of(type)) is None:
        return None
    values = source.attributes.get("values")
    if isinstance(values, mlir.DenseElementsAttr) and values.is_splat:
        return emit(
            "tosa.const", [], type, values=mlir.DenseElementsAttr.get_splat(type.build(), values.get_splat_value())
        )
    if len(list(x.raw.uses)) > 1 or type.scalar == "i1":
        return None
    if values is None:
        return dialect.weight(source.attributes["name"].value, type)
    return constants.const(LiteralReader(control.enclosing_module()).read(values, dtype), type)


def merge_equal_ops(program: Program) -> None:
    """By upstream's `cse`. A matmul may then share ops with another, so its checksum is made again."""
    held = []
    for root in tosa.operations(program):
        if mark := tosa_checksums.CHECKSUM in root.attributes and tosa_checksums.read_checksummed(root):
            with mlir.InsertionPoint.after(root):  # this op follows each value that is replaced
                held.append((mark, create("scaledmm.arguments", [Value(root.result), *mark.arguments.values()])))
    cached = [cache_checksums.read_mark(op) for op in tosa.operations(program) if cache_checksums.MARK in op.attributes]
    marks: list[tosa_checksums.Checksummed | cache_checksums.Marked] = [
        *(mark for mark, _ in held),
        *filter(None, cached),
    ]
    _set_groups(program, {value.raw for mark in marks for value in mark.arguments.values()})
    try:
        run_passes(program.module, "cse")
    except mlir.MLIRError as error:
        raise refusal(*tosa_faults.faults(error)) from None
    for operation in tosa.operations(program):
        del operation.attributes[_GROUP]
    for mark, holder in held:
        result, *given = operands(holder)
        tosa_checksums.add_checksum(
            result, dataclasses.replace(mark, arguments=dict(zip(mark.arguments, given, strict=True)))
        )
        holder.erase()


def _set_groups(program: Program, arguments: set[mlir.Value]) -> None:
    """TOSA's regions may use no value from outside. And a checksum leaves out a matmul's arguments, so none of them
    may come to stand for a constant of its quantiser too: an edit of that would go unnoticed.
    """
    blocks: dict[mlir.Block, int] = {}
    for operation in tosa.operations(program):
        is_argument = any(result in arguments for result in operation.results)
        operation.attributes[_GROUP] = attribute([blocks.setdefault(operation.block, len(blocks)), is_argument])
