"""Steers IREE around the fused forms that it compiles wrongly.

- A gather from a slice ignores the slice's strides.
- With dynamic sizes, a strided slice of a widening or a constant does not compile, nor does a broadcast of a slice
  with a dynamic start.
- A reduction whose terms are not loaded from memory, such as a constant's, counts one term for each vector.
- An op that reads a reduction's result along two axes, as `n[:, None] + n` does, gets only its own tile of it.
- A GPU pads a reduction to whole blocks, and the padding gathers too, from beyond the tensor's end.
- On a GPU, a gather that a reduction and another op share, as in a softmax, does not compile.
- On Vulkan, a reduction of a widened tensor keeps 64 whole rows of it in shared memory, and does not compile.
"""

from __future__ import annotations

from scaledmm.core import views
from scaledmm.core.options import Options
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_public, operands, producer, replace, results, wrap_result
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import family, integer, is_none, shape_of
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import I8
from scaledmm.ir.values import Value, as_value, create, emit, segments, select
from scaledmm.ir.views import is_view, readers, viewed
from scaledmm.lowering.torch.pointwise import axis_of

_GENERIC, _REGION = "linalg.generic", "flow.dispatch.region"
_IN_MEMORY = ("util.global.load", "flow.dispatch", _REGION, "func.call", "iree_linalg_ext.scatter", tensors.BARRIER)
_SELECTIONS = views.PERMUTATIONS | {"slice", "select", "expand"}
_PRODUCTS = ("mm", "bmm", "addmm", "linear", "convolution")


def isolate_slices(program: Program) -> None:
    loads = _Loads()
    for operation in program.operations("torch.aten.slice.Tensor", "torch.aten.select.int"):
        x, dim, start, *rest = operands(operation)
        if rest and integer(rest[-1]) != 1 and None in shape_of(x):
            with before(operation):
                operation.operands[0] = _materialised(x, may_be_constant=not loads.reach(x)).raw
        axis, first = axis_of(dim, x), 0 if is_none(start) else integer(start)
        starts_anywhere = first is None or (first < 0 and shape_of(x)[axis] is None)
        if starts_anywhere and shape_of(Value(operation.result))[axis:].count(None) > 1:
            wrap_result(operation, _materialised)
    _isolate_gathered(program)


def _materialised(tensor: Value, may_be_constant: bool = False) -> Value:
    """IREE would still repeat a constant's fill in each of its readers."""
    source = to_builtin(tensor)
    return from_builtin(tensors.materialised(tensors.copied(source) if may_be_constant else source), tensor.raw.type)


def _isolate_gathered(program: Program) -> None:
    barriers: dict[tuple[mlir.Operation, mlir.Value], Value] = {}
    for extract in program.operations("tensor.extract"):
        source, kernel = operands(extract)[0], _kernel_around(extract)
        if kernel is None or not source.type.shape or _is_whole(source) or _is_within(source, kernel):
            continue
        if (kernel, source.raw) not in barriers:
            with before(kernel):
                barriers[kernel, source.raw] = tensors.materialised(source)
        extract.operands[0] = barriers[kernel, source.raw].raw


def _kernel_around(operation: mlir.Operation) -> mlir.Operation | None:
    kernel = None
    while (operation := operation.parent) is not None:
        kernel = operation if operation.name in (_GENERIC, _REGION) else kernel
    return kernel


def _is_whole(tensor: Value) -> bool:
    """Whether it is certainly no slice: it is a weight, or a loop carries it."""
    first = viewed(tensor)
    if source := producer(first):
        return source.name == "util.global.load" or source.name.startswith("scf.")
    return first.raw.owner.owner.operation.name != "func.func"


def _is_within(tensor: Value, kernel: mlir.Operation) -> bool:
    source = producer(tensor)
    around = None if source is None else _kernel_around(source)
    return around is not None and around == kernel


def isolate_totals(program: Program, options: Options) -> None:
    """Follows each reduction's result through views and elementwise ops, noting the steps that may move its axes."""
    routes: dict[mlir.Value, dict[mlir.Operation, tuple[object, ...]]] = {}
    crossed: dict[mlir.Operation, None] = {}
    for operation in program.operations():
        if _reduces(operation):
            routes[operation.results[0]] = {operation: ()}
        elif any(operand in routes for operand in operation.operands):
            found: dict[mlir.Operation, tuple[object, ...]] = {}
            for operand, step in _steps(operation):
                for total, route in routes.get(operand, {}).items():
                    if found.setdefault(total, route + step) != route + step:
                        crossed[total] = None
            routes.update(dict.fromkeys(operation.results if found else (), found))
    if options.target.backend == "vulkan":
        for reduction in [op for op in _plain_reductions(program) if _is_widened(operands(op)[0])]:
            with before(reduction):
                reduction.operands[0] = tensors.materialised(operands(reduction)[0]).raw
            crossed[reduction] = None
    for total in crossed:
        wrap_result(total, _materialised)


def _is_widened(tensor: Value, depth: int = 8) -> bool:
    """Whether elementwise ops make it from a tensor of the same shape with narrower elements."""
    source = producer(viewed(tensor), _GENERIC)
    if source is None or _reduced_loops(source) or not depth:
        return False
    *inputs, output = operands(source)
    whole = [each for each in inputs if each.type.shape == output.type.shape]
    return any(each.type.bits < output.type.bits or _is_widened(each, depth - 1) for each in whole)


def _steps(operation: mlir.Operation) -> list[tuple[mlir.Value, tuple[object, ...]]]:
    """The operands that IREE can fuse through it, each with what it does to their axes."""
    if operation.name == _GENERIC:
        *maps, own = map(str, operation.attributes["indexing_maps"])
        return [(x, () if used == own else (used,)) for x, used in zip(operation.operands, maps, strict=False)]
    if operation.name.startswith("torch_c."):
        return [(operation.operands[0], ())]
    if is_view(operation) or family(operation) in _SELECTIONS:
        return [(operation.operands[0], (repr(TorchCall.of(operation)), str(operation.results[0].type)))]
    return []


def clamp_gathers(program: Program, options: Options) -> None:
    """In each reduction, and in all that IREE may fuse into one."""
    if options.target.backend == "cpu":
        return
    fused: set[mlir.Operation] = set()
    for operation in reversed(program.operations()):
        fuses = operation.name.startswith((_GENERIC, "torch.aten.")) or is_view(operation)
        users = (use.owner.operation for result in operation.results for use in result.uses)
        if _reduces(operation) or (fuses and not fused.isdisjoint(users)):
            fused.add(operation)
    for extract in (each for each in program.operations("tensor.extract") if each.parent in fused):
        source, *indices = operands(extract)
        for axis, index in enumerate(indices):
            with before(extract.parent):
                last = as_value(tensors.dim(source, axis) - 1)
            with before(extract):
                extract.operands[1 + axis] = emit("arith.minui", [index, last], index.type).raw


def vary_terms(program: Program, options: Options) -> None:
    loads = _Loads()
    for reduction in [op for op in _plain_reductions(program) if not loads.reach(operands(op)[0])]:
        terms = viewed(operands(reduction)[0])
        source = producer(terms, _GENERIC)
        if options.target.backend != "cpu" and source is not None and len(set(readers(terms))) > 1:
            wrap_result(source, tensors.materialised)
            continue
        with before(reduction):
            _read_flags(reduction)


def _plain_reductions(program: Program) -> list[mlir.Operation]:
    """Those of one tensor, outside kernels."""
    generics = program.operations(_GENERIC)
    return [op for op in generics if len(op.operands) == 2 and _reduced_loops(op) and _kernel_around(op) is None]


def _read_flags(reduction: mlir.Operation) -> None:
    """Each term also reads a flag that is always set, from a vector in memory. What computes the terms stays fused."""
    (source, start), (of_source, of_start) = operands(reduction), reduction.attributes["indexing_maps"]
    sizes = {each.position: size for each, size in zip(of_source.value.results, tensors.sizes(source), strict=True)}
    loops = [loop for loop in _reduced_loops(reduction) if sizes[loop] != 1]
    if len(loops) != 1:  # flags along one of several would keep IREE from merging them, and from tiling the terms
        reduction.operands[0] = tensors.materialised(source).raw
        return
    (loop,) = loops
    flags = tensors.materialised(tensors.full([sizes[loop]], 1, I8))
    of_flags = mlir.AffineMapAttr.get(mlir.AffineMap.get(of_source.value.n_dims, 0, [mlir.AffineDimExpr.get(loop)]))
    attributes = {"iterator_types": reduction.attributes["iterator_types"], "operandSegmentSizes": segments(2, 1)}
    maps = [of_source, of_flags, of_start]
    flagged = create(_GENERIC, [source, flags, start], [start.type], regions=1, indexing_maps=maps, **attributes)
    body = reduction.regions[0].blocks[0]
    body.append_to(flagged.regions[0])
    term, flag = body.arguments
    flag.replace_all_uses_with(body.add_argument(flag.type, reduction.location))
    flag.set_type(I8.build())
    with mlir.InsertionPoint.at_block_begin(body):
        chosen = select(Value(flag).ne(0), Value(term), 0).raw
    term.replace_all_uses_except(chosen, chosen.owner.operation)
    replace(reduction, results(flagged))


def _reduces(operation: mlir.Operation) -> bool:
    return family(operation) in _PRODUCTS or (operation.name == _GENERIC and bool(_reduced_loops(operation)))


def _reduced_loops(generic: mlir.Operation) -> list[int]:
    return [loop for loop, kind in enumerate(generic.attributes["iterator_types"]) if "reduction" in str(kind)]


class _Loads:
    """Finds the tensors whose elements depend on a vector from memory, whatever IREE folds. In doubt, one does not."""

    def __init__(self) -> None:
        self._known: dict[mlir.Value, bool] = {}

    def reach(self, tensor: Value, depth: int = 16) -> bool:
        if tensor.raw not in self._known:
            shape = shape_of(tensor) if TorchTensor.of(tensor.raw.type) else tensor.type.shape
            self._known[tensor.raw] = bool(depth and set(shape) - {1}) and self._reach(tensor, depth - 1)
        return self._known[tensor.raw]

    def _reach(self, tensor: Value, depth: int) -> bool:
        source = producer(tensor)
        if source is None:
            function = tensor.raw.owner.owner.operation
            return function.name == "func.func" and is_public(function)
        if is_view(source) or family(source) in _SELECTIONS:
            return self.reach(operands(source)[0], depth)
        if source.name != _GENERIC:
            return source.name in _IN_MEMORY
        return bool(_reduced_loops(source)) or self._through_body(source, depth)

    def _through_body(self, generic: mlir.Operation, depth: int) -> bool:
        """Only from floats, since arithmetic on integers can fold to a constant, as x - x does."""
        block = generic.regions[0].blocks[0]
        inputs = zip(operands(generic)[:-1], block.arguments, strict=False)
        loaded = {element for tensor, element in inputs if tensor.type.is_float and self.reach(tensor, depth)}
        *steps, last = (each.operation for each in block.operations)
        for step in steps:
            found = [operand in loaded for operand in step.operands]
            if step.name == "arith.select":
                compares = found[0] and producer(operands(step)[0], "arith.cmpf", "arith.cmpi")
                found = [any(found[1:]) if compares else all(found[1:])]
            if any(found):
                loaded.update(step.results)
        return last.operands[0] in loaded
