"""Checks indices that come from data, such as an embedding's. IREE would read or write out of bounds, silently.

Each index is clamped, so that no access is out of bounds, and a bad one is noted on the device. Reading that note makes
the host wait for the device, so one reading serves all the operations before it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from scaledmm.core import dtypes
from scaledmm.errors import Diagnostic
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import require
from scaledmm.ir.program import Program, before, operands, origin
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import LIST, dtype_of, family, items, literal, shape_of, size_of
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import I32, I64
from scaledmm.ir.values import Value, as_value, emit, select

_FINE = 2**31 - 1  # the note while no index is bad


@dataclass(frozen=True)
class _Indexing:
    """How an operation indexes its first operand."""

    indices: int  # the operand that holds them: a tensor, or a list with one for each axis
    axis: int | None = None  # the operand that names the axis; without one, the first axis
    wraps: bool = False  # whether eager counts a negative index from the end
    writes: bool = False


_OPERATIONS = {
    **dict.fromkeys(["embedding", "embedding_bag", "_embedding_bag"], _Indexing(1)),
    **dict.fromkeys(["gather", "index_select"], _Indexing(2, axis=1)),
    **dict.fromkeys(["index", "_unsafe_index"], _Indexing(1, wraps=True)),
    **dict.fromkeys(["index_put", "_index_put_impl", "_unsafe_index_put"], _Indexing(1, wraps=True, writes=True)),
    **dict.fromkeys(
        ["scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"], _Indexing(2, axis=1, writes=True)
    ),
}


@dataclass(frozen=True)
class _Use:
    """One tensor of indices into one axis."""

    operation: mlir.Operation
    position: int  # in the operation's list of indices
    index: Value
    axis: int

    @property
    def form(self) -> _Indexing:
        return _OPERATIONS[family(self.operation)]

    @property
    def size(self) -> int | None:
        return (shape_of(operands(self.operation)[0]) or (1,))[self.axis]

    def message(self) -> str:
        size = "" if self.size is None else f" of size {self.size}"
        negative = "" if self.form.wraps else ", or is negative"
        text = f"an index of {family(self.operation)} is out of range for axis {self.axis}{size}{negative}"
        return str(Diagnostic(origin(self.operation), f"{text}; check the inputs' values"))


def check_indices(program: Program) -> None:
    uses = [use for operation in program.operations() for use in _uses(operation) if not _is_safe(program, use)]
    stateful = bool(program.operations(dialect.STATE_STORE))
    for _, group in itertools.groupby(uses, lambda use: use.operation.block):
        checks, in_block = _Checks(), list(group)
        for use in in_block:
            with before(use.operation):
                clamped = checks.clamped(use)
                # IREE updates state in place, so a bad index must be found before it is written through.
                if use is in_block[-1] or (stateful and use.form.writes):
                    checks.report()
                elif not use.size:
                    _require_something_to_index(use)
                _substitute(use, clamped)


def _uses(operation: mlir.Operation) -> Iterator[_Use]:
    form = _OPERATIONS.get(family(operation))
    if form is None or dtype_of(source := operands(operation)[0]) is None:
        return
    axis = 0 if form.axis is None else literal(operands(operation)[form.axis])
    if axis is None:
        return
    axis = int(axis) % max(1, len(shape_of(source)))
    for position, index in enumerate(items(operands(operation)[form.indices])):
        if dtype_of(index) in (dtypes.I32, dtypes.I64):
            yield _Use(operation, position, index, axis)
        axis += len(shape_of(index)) if dtype_of(index) in (dtypes.BOOL, dtypes.U8) else 1  # a mask spans its rank


def _is_safe(program: Program, use: _Use) -> bool:
    """Whether there are no indices, or they are constants in range."""
    if 0 in shape_of(use.index):
        return True
    weight = program.weights.get(dialect.weight_name(use.index) or "")
    if weight is None or use.size is None:
        return False
    values = weight.load()
    return bool(values.min() >= 0 and values.max() < use.size)


class _Checks:
    """The checks of one block."""

    def __init__(self) -> None:
        self._clamped: dict[object, Value] = {}
        self._messages: list[str] = []
        self._fault: Value | None = None  # 0-d: the number of the first message that applies, counting from 1

    def clamped(self, use: _Use) -> Value:
        """The indices, counted from the start and in range. A KV cache uses the same ones in every layer."""
        key = (use.index.raw, use.size, use.form.wraps) if use.size is not None else id(use)
        if key not in self._clamped:
            index, size = to_builtin(use.index), _size(use)

            def from_start(given: Value) -> Value:
                wide = given.to(I64, signed=True)
                return select(wide < 0, wide + size, wide) if use.form.wraps else wide

            def clamp(given: Value) -> Value:
                return from_start(given).min(size - 1).max(0).to(index.type.element)

            def note(given: Value, earlier: Value) -> Value:
                wanted = from_start(given)
                return earlier.min(select((wanted < 0) | (wanted >= size), as_value(len(self._messages), I32), _FINE))

            self._messages.append(use.message())
            fault = tensors.full((), _FINE, I32) if self._fault is None else self._fault
            self._fault = tensors.generic([(index, AXES[: len(index.type.shape)])], (fault, ""), note)
            self._clamped[key] = from_builtin(
                tensors.elementwise([index], index.type.element, clamp), use.index.raw.type
            )
        return self._clamped[key]

    def report(self) -> None:
        if self._fault is not None:
            fault = tensors.extract(self._fault)
            for number, message in enumerate(self._messages, 1):
                require(fault.ne(number), message)
        self._messages, self._fault = [], None


def _size(use: _Use) -> Value:
    return size_of(operands(use.operation)[0], use.axis) if use.size is None else as_value(use.size, I64)


def _require_something_to_index(use: _Use) -> None:
    """No clamp makes an index into an empty axis safe. This check needs only sizes."""
    unused = [size.eq(0) for size in tensors.dynamic(tensors.sizes(to_builtin(use.index)))]
    require(functools.reduce(operator.or_, unused, _size(use) > 0), use.message())


def _substitute(use: _Use, index: Value) -> None:
    given = operands(use.operation)[use.form.indices]
    if dtype_of(given) is None:
        others = items(given)
        index = emit(LIST, [*others[: use.position], index, *others[use.position + 1 :]], given.raw.type)
    use.operation.operands[use.form.indices] = index.raw
