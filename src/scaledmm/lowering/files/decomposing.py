"""Sends an op of a Torch dialect file the way that an exported one goes, and puts what comes of it in its place."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from scaledmm.core.signature import MAIN, Signature
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.importer import fx
from scaledmm.importer.graphs.editing import Inserter, aten
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.tosa.inlining import inline
from scaledmm.ir import control, dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_used, operands, origin, results
from scaledmm.ir.torch_calls import TensorType, TorchCall
from scaledmm.ir.torch_ops import LIST, dtype_of, name_of, shape_of, size_of, text
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, attribute, emit
from scaledmm.lowering.files import calls, sizes
from scaledmm.lowering.files.calls import Call, Traced
from scaledmm.lowering.torch.pointwise import number


class Decomposer:
    """Equal calls are traced once. The insertion point must be just before the op."""

    def __init__(self, program: Program, keeps: Callable[[TorchCall], object]) -> None:
        self._program, self._keeps = program, keeps
        self._traces: dict[str, Traced] = {}
        self._modules: dict[str, Program] = {}

    def check(self, operation: mlir.Operation) -> None:
        """Holds the sizes of an op that stays to PyTorch's rules."""
        call, inputs = calls.call_of(operation)
        traced = self._traced(_on_float32(call))
        symbols = _guarded(call, traced, inputs)
        found = traced.node.meta["val"].shape
        _refuse_other_shape(operation, found, operation.result.type)
        for size, declared in zip(found, shape_of(Value(operation.result)), strict=True):
            if declared is not None and not isinstance(size, int):
                sizes.require(sizes.evaluated(size.node.expr, symbols).eq(declared))

    def decompose(self, operation: mlir.Operation) -> None:
        call, inputs = calls.call_of(operation)
        traced, used = self._traced(call), [result for result in results(operation) if is_used(result.raw)]
        if (key := repr((call, [(each.raw.result_number, each.raw.type) for each in used]))) not in self._modules:
            self._modules[key] = self._imported(operation, traced)
        function = self._modules[key].definitions()[MAIN]
        if len(types := control.type_of(function).inputs) != len(inputs):
            raise UnsupportedProgramError(
                f"{call.name} cannot take a number that only a call knows; make it a constant"
            )
        _guarded(call, traced, inputs)
        made, values = inline(function, list(map(sizes.as_declared, inputs, types)), operation)
        for each in made:
            _adopt(each, operation)
        if used and _is_list(used[0]):
            values = [emit(LIST, values, used[0].raw.type)]
        for result, value in zip(used, values, strict=True):
            result.raw.replace_all_uses_with(sizes.as_declared(value, result.raw.type).raw)
        operation.erase()

    def _traced(self, call: Call) -> Traced:
        if (key := repr(call)) not in self._traces:
            self._traces[key] = calls.traced(call)
        return self._traces[key]

    def _imported(self, operation: mlir.Operation, traced: Traced) -> Program:
        """A module whose `@main` takes the call's inputs, and returns the results that the file uses."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        graph.graph_copy(traced.graph, copies)
        output = graph.output(())
        insert = Inserter(output)
        output.args = (tuple(_outputs(operation, copies[traced.node], insert)),)
        for placeholder in graph.find_nodes(op="placeholder"):
            if isinstance(placeholder.meta["val"], torch.SymInt):  # PyTorch took it for a size
                holds = insert.traced(aten.ge.int, (placeholder, 0), {}, True)
                insert.traced(
                    aten._assert_scalar.default,
                    (holds, f"{name_of(operation)} takes no negative number here"),
                    {},
                    None,
                )
        imported = fx.to_program({MAIN: Trace(None, graph, {}, {}, Signature.flat([], []))}, self._keeps)
        if imported.refusals:
            raise UnsupportedProgramError(*imported.refusals)
        copy = Program(mlir.Module.parse(imported.text(generic=True)))  # into the file's context
        for weight in copy.operations(dialect.WEIGHT):
            name = weight.attributes["name"].value
            weight.attributes["name"] = attribute(unique := f"decomposition_{len(self._modules)}/{name}")
            self._program.weights[unique] = imported.weights[name]
        return copy


def _on_float32(call: Call) -> Call:
    """PyTorch lacks some ops for low-precision floats, whose sizes follow the same rules."""

    def widened(each: Any) -> Any:
        if isinstance(each.type, TensorType) and each.type.dtype and each.type.dtype.encoding:
            return dataclasses.replace(each, type=TensorType(each.type.shape, dtypes.F32))
        return each

    return dataclasses.replace(call, inputs=tuple(map(widened, call.inputs)))


def _guarded(call: Call, traced: Traced, inputs: Sequence[Value]) -> dict[Any, Value]:
    """Has each call check what the trace took for granted. Returns the value of each symbol."""
    values = [number(inputs[index])[0] if axis is None else size_of(inputs[index], axis) for index, axis in call.places]
    symbols = dict(zip(traced.symbols, values, strict=True))
    for guard in traced.guards:
        sizes.require(sizes.evaluated(guard, symbols))
    return symbols


def _is_list(value: Value) -> bool:
    return str(value.raw.type).startswith("!torch.list")


def _outputs(operation: mlir.Operation, node: Node, insert: Inserter) -> Iterator[Node]:
    value = node.meta["val"]
    for index, result in enumerate(results(operation)):
        if not is_used(result.raw):
            continue
        if _is_list(result):
            yield from (insert(operator.getitem, node, place) for place in range(len(value)))
            continue
        output = insert(operator.getitem, node, index) if isinstance(value, (list, tuple)) else node
        if isinstance(found := output.meta["val"], torch.Tensor):
            _refuse_other_shape(operation, found.shape, result.raw.type)
            # Devices differ in the types of some results, such as a norm's statistics.
            if (dtype := dtype_of(result)) is not None and dtype.name != dtypes.name_of(found.dtype):
                output = insert(aten._to_copy.default, output, dtype=getattr(torch, dtype.name))
        yield output


def _refuse_other_shape(operation: mlir.Operation, found: Sequence[Any], type: mlir.Type) -> None:
    declared = TorchTensor.of(type)
    shape = tuple(size if isinstance(size, int) else None for size in found)
    wanted = shape if declared is None or declared.shape is None else declared.shape
    if len(wanted) != len(shape) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(shape, wanted, strict=True)
    ):
        spelled = ",".join("?" if size is None else str(size) for size in shape)
        raise UnsupportedProgramError(
            f"in PyTorch this {name_of(operation)} gives the sizes [{spelled}], and not a {type}"
        )


def _adopt(made: mlir.Operation, original: mlir.Operation) -> None:
    """A fault of any part names the line of the op in the file."""
    made.location = original.location
    if name_of(made) == "aten._assert_scalar":
        message = operands(made)[1]
        with before(made):
            located = str(Diagnostic(origin(original), text(message) or ""))
            made.operands[1] = emit("torch.constant.str", [], message.raw.type, value=located).raw
