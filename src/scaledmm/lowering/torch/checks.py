"""Checks the values on which eager raises: indices, which IREE would follow out of bounds, and integer divisors.

Each index is clamped, so that no access is out of bounds, and a bad value is noted on the device. Reading that note
makes the host wait for the device, so one reading serves all the operations before it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic
from scaledmm.formats import dtypes
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import require
from scaledmm.ir.program import Program, before, operands, origin, producer, results
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import LIST, dtype_of, family, items, literal, shape_of, size_of
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import I32, I64
from scaledmm.ir.values import Value, as_value, emit, select
from scaledmm.ir.views import viewed
from scaledmm.lowering.torch.pointwise import number

_FINE = 2**31 - 1  # the note while no value is bad
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


@dataclass(frozen=True)
class _Indexing:
    """How an operation indexes its first operand."""

    indices: int  # the operand that holds them: a tensor, or a list with one for each axis
    axis: int | None = None  # the operand that names the axis; without one, the first axis
    wraps: bool = False  # whether eager counts a negative index from the end
    writes: bool = False
    checked: bool = True  # if not, a decomposition has made the indices, and they are only clamped


_OPERATIONS = {
    **dict.fromkeys(["embedding", "embedding_bag", "_embedding_bag"], _Indexing(1)),
    **dict.fromkeys(["gather", "index_select"], _Indexing(2, axis=1)),
    "index": _Indexing(1, wraps=True),
    "_unsafe_index": _Indexing(1, wraps=True, checked=False),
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


def check_values(program: Program, options: Options) -> None:
    stateful = bool(program.operations(dialect.STATE_STORE))
    work = [(op, [use for use in _uses(op) if not _is_safe(program, use)]) for op in program.operations()]
    work = [(operation, uses) for operation, uses in work if uses or _may_divide_by_zero(program, operation)]
    for _, group in itertools.groupby(work, lambda item: item[0].block):
        checks, in_block = _Checks(options.target.backend != "cpu"), list(group)
        for operation, uses in in_block:
            with before(operation):
                if not uses:
                    checks.note_zeros(operation)
                for use in uses:
                    _substitute(use, checks.clamped(use))
                    if not use.size:
                        _require_something_to_index(use)
                # IREE updates state in place, so a bad index must be found before it is written through.
                if operation is in_block[-1][0] or (stateful and uses and uses[0].form.writes):
                    checks.report()


def _may_divide_by_zero(program: Program, operation: mlir.Operation) -> bool:
    dtype = dtype_of(results(operation)[0]) if family(operation) in _DIVISIONS else None
    if dtype is None or dtype.encoding or 0 in shape_of(results(operation)[0]):
        return False
    divisor = operands(operation)[1]
    divisor = operands(wrap)[0] if (wrap := producer(divisor, "torch.prim.NumToTensor.Scalar")) else divisor
    weight = program.weights.get(dialect.weight_name(divisor) or "")
    return not (literal(divisor) if weight is None else weight.load().all())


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

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._clamped: dict[object, Value] = {}
        self._messages: list[str] = []
        self._fault: Value | None = None  # 0-d: the number of the first message that applies, counting from 1

    def clamped(self, use: _Use) -> Value:
        """The indices, counted from the start and in range. A KV cache uses the same ones in every layer."""
        key = (use.index.raw, use.size, use.form.wraps, use.form.checked) if use.size is not None else id(use)
        if key not in self._clamped:
            index, size = to_builtin(use.index), _size(use)

            def from_start(given: Value) -> Value:
                wide = given.to(I64, signed=True)
                return select(wide < 0, wide + size, wide) if use.form.wraps else wide

            def clamp(given: Value) -> Value:
                return from_start(given).min(size - 1).max(0).to(index.type.element)

            if use.form.checked:
                self._note(index, lambda given: (from_start(given) < 0) | (from_start(given) >= size), use.message())
            self._clamped[key] = from_builtin(
                tensors.elementwise([index], index.type.element, clamp), use.index.raw.type
            )
        return self._clamped[key]

    def note_zeros(self, division: mlir.Operation) -> None:
        divisor = operands(division)[1]
        cause = f"{family(division)} divides an integer by zero; check the inputs' values"
        message = str(Diagnostic(origin(division), cause))
        if dtype_of(divisor):
            self._note(to_builtin(divisor), lambda given: given.eq(0), message)
        else:
            require(number(divisor)[0].ne(0), message)

    def _note(self, values: Value, is_bad: Callable[[Value], Value], message: str) -> None:
        def step(given: Value, earlier: Value) -> Value:
            return earlier.min(select(is_bad(given), as_value(len(self._messages), I32), _FINE))

        if self._on_gpu and None in values.type.shape and producer(viewed(values)):
            # IREE would compute them in the same kernel, in shared memory that no dynamic size fits.
            hidden = emit("util.optimization_barrier", [values], values.type)
            values = tensors.known_as(hidden, tensors.sizes(values))
        elif None in values.type.shape:
            values = tensors.materialised(values)  # or on a CPU's stack
        self._messages.append(message)
        fault = tensors.full((), _FINE, I32) if self._fault is None else self._fault
        self._fault = tensors.generic([(values, AXES[: len(values.type.shape)])], (fault, ""), step)

    def report(self) -> None:
        if self._fault is not None:
            fault = tensors.extract(self._fault)
            for place, message in enumerate(self._messages, 1):
                require(fault.ne(place), message)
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
