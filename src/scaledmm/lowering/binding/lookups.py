"""Stores a tied weight once. A lookup in a matrix that is also a matmul's B reads the copy that the kernel reads."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from scaledmm.core.options import Options
from scaledmm.formats.layouts import PLAIN
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, producer, replace
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value
from scaledmm.ir.views import viewed
from scaledmm.kernels.selection import choose
from scaledmm.lowering.binding.matmul import packed
from scaledmm.ops.matmul import Role

_Lookups = dict[str, list[mlir.Operation]]  # the reads of one element of a matrix, by the name of that weight
_MOST_BYTES_ON_A_GPU = 2**31  # IREE's kernels index with 32 bits there


def tie_lookups(program: Program, options: Options) -> None:
    lookups: _Lookups = defaultdict(list)
    for read in program.operations("tensor.extract"):
        table = operands(read)[0]
        weight = program.weights.get(name := dialect.weight_name(viewed(table)) or "")
        if weight and len(weight.shape) == 2 and weight.shape == table.type.shape:
            lookups[name].append(read)
    for operation in program.operations(dialect.MATMUL) if lookups else ():
        _tie(program, options, operation, lookups)


def _tie(program: Program, options: Options, operation: mlir.Operation, lookups: _Lookups) -> None:
    matmul, given = dialect.description_of(operation), dialect.arguments_of(operation)
    b = dialect.weight_name(given[Role.B]) or ""
    if not matmul.b.constant or matmul.is_empty or b not in program.weights:
        return
    # What is folded from a weight keeps its name before a slash, so no other weight has to be loaded and compared.
    relatives = [name for name in lookups if name.partition("/")[0] == b.partition("/")[0]]
    rows = _take_reads(program, lookups, relatives, b, program.weights[b].shape)
    if not rows:
        return
    scale, packing = matmul.b.scale, choose(matmul, options).kernel.packing
    scales, scale_rows = "", []
    if scale and scale.layout == PLAIN and scale.block_rows == 1:
        scales = str(dialect.weight_name(given[Role.B_SCALE]))
        scale_rows = _take_reads(program, lookups, list(lookups), scales, scale.grid(matmul.n, matmul.k))
    if packing is None:
        _read_unpacked(program, rows, b)
        _read_unpacked(program, scale_rows, scales)
    elif options.target.backend == "cpu" or packing.nbytes < _MOST_BYTES_ON_A_GPU:
        weight = functools.partial(packed, program, matmul, given, packing)
        for reads, offset in (rows, packing.element_at), (scale_rows, packing.scale_at):
            if offset and reads:
                _read_packed(reads, weight, functools.partial(_bits_at, offset, reads[0].result.type.width))
        if packing.restored:
            _read_packed(rows, weight, packing.restored)


def _take_reads(
    program: Program, lookups: _Lookups, names: Sequence[str], original: str, shape: tuple[object, ...]
) -> list[mlir.Operation]:
    """Those of each of these weights that has the bits of `original`, as a matrix of this shape."""
    source = program.weights[original]

    def is_copy(name: str) -> bool:
        weight = program.weights[name]
        if weight.shape != shape or weight.nbytes != source.nbytes:
            return False
        bits = f"u{np.dtype(weight.dtype.numpy).itemsize}"
        return name == original or np.array_equal(weight.load().view(bits).ravel(), source.load().view(bits).ravel())

    return [read for name in names if is_copy(name) for read in lookups.pop(name)]


def _read_unpacked(program: Program, reads: Sequence[mlir.Operation], name: str) -> None:
    for read in reads:
        (table, row, column), weight = operands(read), program.weights[name]
        with before(_weight_of(read)):
            stored = tensors.reshape(dialect.weight(name, tensor(weight.shape, weight.dtype)), tensors.sizes(table))
        with before(read):
            replace(read, [tensors.extract(stored, row, column).bitcast(table.type.element)])


def _read_packed(
    reads: Sequence[mlir.Operation], weight: Callable[[], Value], bits: Callable[[Value, Value, Value], Value]
) -> None:
    for read in reads:
        table, row, column = operands(read)
        with before(_weight_of(read)):
            stored = weight()
        with before(read):
            replace(read, [bits(stored, row, column).bitcast(table.type.element)])


def _bits_at(offset: Callable[[Value, Value], Value], bits: int, stored: Value, row: Value, column: Value) -> Value:
    start, word = offset(row, column), Type(f"i{bits}")
    first, *rest = (tensors.extract(stored, start + i).to(word) << 8 * i for i in range(bits // 8))
    return sum(rest, first)


def _weight_of(read: mlir.Operation) -> mlir.Operation:
    """It lies outside the loop that the read is in."""
    found = producer(viewed(operands(read)[0]))
    assert found is not None
    return found
