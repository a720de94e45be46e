"""From traces to the Torch dialect, through torch-mlir's FX importer. No weight enters the IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch.fx import Graph, Node
from torch_mlir.extras.fx_importer import ContextCache, FxImporter

from scaledmm import patches
from scaledmm.core.signature import Function
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic, InputError, Origin, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.importer import decompositions, rewriting
from scaledmm.importer.dialect.call_sites import ARGUMENTS, EXAMPLE_SHAPES, V1_SWIZZLE
from scaledmm.importer.dialect.regions import nest_regions
from scaledmm.importer.fusion import swizzle
from scaledmm.importer.graphs import sharing
from scaledmm.importer.graphs.editing import example, hint, is_scaled_mm, named_arguments
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Constant, Trace
from scaledmm.ir import control, dialect
from scaledmm.ir.bindings import mlir, new_context
from scaledmm.ir.program import Program, before, erase_dead, function_of, location
from scaledmm.ir.torch_ops import STRICT_SHAPES, tensor_type
from scaledmm.ir.values import Value, attribute, create, emit

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_program(
    traces: Mapping[str, Trace], is_core: decompositions.IsCore = decompositions.is_known_to_torch_mlir
) -> Program:
    """A function for each trace, which stays as it is. Each op that is not core is decomposed, or noted as refused."""
    traces, names = {name: trace.copy() for name, trace in traces.items()}, dict[str, str]()
    sharing.share_state(traces.values())
    program = Program(mlir.Module.create(mlir.Location.unknown(new_context())))
    for name, trace in traces.items():
        caches = sharing.caches(trace)
        stateful = trace.signature.stateful or bool(caches)
        program.functions[name] = Function(dataclasses.replace(trace.signature, stateful=stateful))
        program.refusals += rewriting.run(rewriting.IMPORT, trace, is_core=is_core)
        sharing.name_apart(trace, name, names)
        with program.editing():
            function = _import(program, trace.graph, name)
            nest_regions(program)
            function.attributes[STRICT_SHAPES] = mlir.UnitAttr.get()
            _name_constants(program, function, trace, caches)
            _record_what_the_ir_hides(program, name, trace.graph)
            erase_dead(program)
    return program


class _Locations(ContextCache):
    """Locates each operation by layer and source line, and remembers the last, in case the importer fails on it."""

    node: Node | None = None

    def get_node_location(self, node: Node) -> mlir.Location:
        self.node = node
        return location(origin_of(node))


def _import(program: Program, graph: Graph, name: str) -> mlir.Operation:
    importer = FxImporter(module=program.module)
    locations = _Locations(mlir.Context.current)
    try:
        with patches.importer_locating_by(importer, locations):
            return importer.import_stateless_graph(graph, func_name=name).operation
    except Exception as error:
        if program.refusals:
            raise UnsupportedProgramError(*program.refusals) from error
        node = locations.node
        cause = str(error).partition("{")[0].strip(" ,\n")
        message = f"torch-mlir cannot import {node.target if node else 'the program'}: {type(error).__name__}: {cause}"
        raise UnsupportedProgramError(Diagnostic(origin_of(node) if node else Origin(), message)) from error


def _name_constants(program: Program, function: mlir.Operation, trace: Trace, caches: set[Node]) -> None:
    """Replaces the arguments that stand for constants, and the results that stand for state, by named accesses."""
    block = function.regions[0].blocks[0]
    placeholders, changed = trace.graph.find_nodes(op="placeholder"), trace.changed
    for index, node in reversed(list(enumerate(placeholders))):
        if node in trace.constants:
            name, argument = trace.constants[node].name, block.arguments[index]
            with mlir.InsertionPoint.at_block_begin(block):
                value = emit(
                    dialect.STATE_LOAD if node in trace.state else dialect.WEIGHT, [], argument.type, name=name
                )
            argument.replace_all_uses_with(value.raw)
            block.erase_argument(index)
    _declare(program, trace, {*placeholders, *changed}, caches)
    terminator = block.operations[len(block.operations) - 1].operation
    results = [Value(result) for result in terminator.operands]
    count = len(results) - len(changed)
    with before(terminator):
        for node, value in zip(changed, results[count:], strict=True):
            create(dialect.STATE_STORE, [value], name=trace.constants[node].name)
        create("func.return", results[:count])
    terminator.erase()
    control.set_types(function, block.arguments.types, [result.raw.type for result in results[:count]])


def _declare(program: Program, trace: Trace, used: set[Node], caches: set[Node]) -> None:
    """Adds the weights and the state that a function uses to those of the program."""
    declared, first = set(dialect.declared_state(program)), program.at_top("func.func")[0]
    for node, constant in ((node, constant) for node, constant in trace.constants.items() if node in used):
        weight = _weight(node, constant)
        if node not in caches:
            program.weights[constant.name] = weight
        if node in trace.state and constant.name not in declared:
            with mlir.InsertionPoint(first):
                create(dialect.STATE, name=constant.name, type=tensor_type(weight.shape, weight.dtype))
            declared.add(constant.name)


def _weight(node: Node, constant: Constant) -> Weight:
    value = example(node)
    dtype = dtypes.BY_NAME.get(dtypes.name_of(value.dtype))
    if dtype is None:
        raise UnsupportedProgramError(f"the weight {constant.name!r} is of {value.dtype}, which is not supported")

    def load() -> Array:
        tensor = constant.load()
        if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
            raise InputError(f"the weight {constant.name!r} has no data; load the model's weights before exporting it")
        return tensor.detach().view(_SAME_SIZE_INTEGER[tensor.element_size()]).cpu().numpy().view(dtype.numpy)

    return Weight(dtype, tuple(value.shape), load)


def _record_what_the_ir_hides(program: Program, function: str, graph: Graph) -> None:
    """The older op names its recipe by its scales' shapes, and the verifier checks those. The IR hides dynamic ones.

    It also hides a swizzle that was folded, or that torch.compile runs elsewhere.
    """
    nodes = [node for node in graph.nodes if is_scaled_mm(node)]
    operations = [operation for operation in program.operations(*ARGUMENTS) if function_of(operation) == function]
    for node, operation in zip(nodes, operations, strict=True):
        if node.meta.get(swizzle.SWIZZLED):
            operation.attributes[V1_SWIZZLE] = attribute(SWIZZLE_32_4_4.swizzle)
        arguments = named_arguments(node)
        given = [arguments[name] for name in ("self", "mat2", "scale_a", "scale_b")]
        if [] in given:
            continue
        shapes = [example(item[0] if isinstance(item, list) else item).shape for item in given]
        examples = [list(map(hint, shape)) for shape in shapes]
        dynamic = any(not isinstance(size, int) for shape in shapes for size in shape)
        if dynamic and all(size is not None for shape in examples for size in shape):
            operation.attributes[EXAMPLE_SHAPES] = attribute(examples)
