"""Moves what is between the marks of a branch or a loop into a `torch.prim.If` or a `torch.prim.Loop`."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.importer.custom_ops import regions
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, producer, results
from scaledmm.ir.torch_ops import ENDLESS, IF, LOOP, OPAQUE, TRUTH, integer, items, name_of, text, torch_int
from scaledmm.ir.values import Value, create, emit


def nest_regions(program: Program) -> None:
    """An inner one ends first."""
    marks = [operation for operation in program.operations(OPAQUE) if name_of(operation) == regions.NAME]
    for end in [mark for mark in marks if _role(mark) == regions.END]:
        if _role(earlier := _earlier(end)) == regions.ELSE:
            _nest_if(_earlier(earlier), earlier, end)
        else:
            _nest_loop(earlier, end)


def _nest_if(start: mlir.Operation, middle: mlir.Operation, end: mlir.Operation) -> None:
    wanted = _numbered(end, regions.RESULT)
    types = [mark.result.type for _, mark in wanted]
    with before(start):
        given = _given(start)
        made = create(IF, [_truth(given[0]) if given else operands(start)[3]], types, regions=2)
    for region, first, last in zip(made.regions, (start, middle), (middle, end), strict=True):
        with _moved(first, last, mlir.Block.create_at_start(region)), made.location:
            create(f"{IF}.yield", _typed([_given(last)[1 + index] for index, _ in wanted], types))
    for (_, mark), value in zip(wanted, results(made), strict=True):
        _replace(mark, value)
    for mark in end, middle, start:
        _replace(mark)


def _nest_loop(start: mlir.Operation, end: mlir.Operation) -> None:
    condition, *first = _given(start)
    types = [value.raw.type for value in first]
    with before(start):
        trips = torch_int(ENDLESS)
        made = create(LOOP, [trips, _truth(condition), *first], types, regions=1)
    body = mlir.Block.create_at_start(made.regions[0], [trips.raw.type, *types], [made.location] * (1 + len(types)))
    for index, mark in _numbered(start, regions.CARRIED):
        _replace(mark, Value(body.arguments[1 + index]))
    with _moved(start, end, body), made.location:
        _, condition, *following = _given(end)
        create(f"{LOOP}.condition", [_truth(condition), *_typed(following, types)])
    for index, mark in _numbered(end, regions.RESULT):
        with before(mark):
            (value,) = _typed([results(made)[index]], [mark.result.type])
        _replace(mark, value)
    for mark in end, start:
        _replace(mark)


def _moved(first: mlir.Operation, last: mlir.Operation, block: mlir.Block) -> mlir.InsertionPoint:
    """Moves what is between two marks, except the lists of their operands. Returns the end of `block`."""
    operations = [each.operation for each in first.block.operations]
    for operation in operations[operations.index(first) + 1 : operations.index(last)]:
        if operation != producer(operands(last)[1]):
            block.append(operation)
    return mlir.InsertionPoint(block)


def _role(mark: mlir.Operation) -> str | None:
    return text(operands(mark)[0])


def _given(mark: mlir.Operation) -> list[Value]:
    return items(operands(mark)[1])


def _earlier(mark: mlir.Operation) -> mlir.Operation:
    return _given(mark)[0].raw.owner.operation


def _numbered(mark: mlir.Operation, role: str) -> list[tuple[int, mlir.Operation]]:
    """The marks of this role that take `mark`, each with its index."""
    users = [use.owner.operation for listed in mark.result.uses for use in listed.owner.result.uses]
    return [(integer(operands(user)[2]) or 0, user) for user in users if _role(user) == role]


def _replace(mark: mlir.Operation, value: Value | None = None) -> None:
    """Its list goes too, since that may hold the values of a region."""
    listed = mark.operands[1].owner.operation
    if value is not None:
        mark.result.replace_all_uses_with(value.raw)
    mark.erase()
    listed.erase()


def _truth(condition: Value) -> Value:
    return emit(TRUTH, [condition], mlir.Type.parse("!torch.bool"))


def _typed(values: Sequence[Value], types: Sequence[mlir.Type]) -> list[Value]:
    """The results of two branches may have different sizes."""
    pairs = zip(values, types, strict=True)
    return [x if x.raw.type == type else emit("torch.tensor_static_info_cast", [x], type) for x, type in pairs]
