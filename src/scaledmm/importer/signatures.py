"""Reads how a program is called, from an exported program or from the types of a parsed `@main`."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import math
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, SymIntArgument, TensorArgument
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from scaledmm import expressions
from scaledmm.dtypes import BY_MLIR, BY_NAME, MXINT8, DType
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import Type
from scaledmm.signature import TENSOR, Range, Signature, Size, TensorSpec, Tree

_SPECIALISED_BELOW = 2  # export traces as if sizes were at least this, yet eager accepts 0 and 1
_BUILTIN = {**BY_MLIR, **{f"i{bits}": BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)}, "!tosa.mxint8": MXINT8}
_LAYOUT_QUERIES = (".stride()", ".storage_offset()")  # inputs are made contiguous, so these guards say nothing


def from_exported(exported: ExportedProgram, original: ExportedProgram | None = None) -> Signature:
    """Of a functional program. Decomposing a loaded program forgets its guards, so `original` supplies them."""
    nodes = {node.name: node for node in exported.graph.nodes}
    taken = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    effects = {spec.kind: spec.target for spec in exported.graph_signature.output_specs}
    given = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    if OutputKind.USER_INPUT_MUTATION in effects:
        name = effects[OutputKind.USER_INPUT_MUTATION]
        raise UnsupportedProgramError(f"the program changes its input {name!r} in place; return a new tensor instead")
    leaves = iter([_input_leaf(argument) for argument in taken])
    args, kwargs = (_tree(spec, leaves) for spec in exported.call_spec.in_spec.children())
    names = _parameter_names(original or exported, len(args.children))
    tensors = [argument.name for argument in given if isinstance(argument, TensorArgument)]
    signature = Signature(
        inputs=tuple(tensor_spec(a.name, nodes[a.name].meta["val"]) for a in taken if isinstance(a, TensorArgument)),
        outputs=tuple(tensor_spec(f"output_{i}", nodes[name].meta["val"]) for i, name in enumerate(tensors)),
        arguments=Tree("dict", children=args.children + kwargs.children, keys=(*names, *kwargs.keys)),
        positional=len(names),
        result=_tree(exported.call_spec.out_spec, iter([_output_leaf(argument, nodes) for argument in given])),
        stateful=bool({OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION} & effects.keys()),
    )
    examples = [nodes[spec.name].meta["val"].shape for spec in signature.inputs]
    return _with_example(_constrained(signature, [exported, original or exported]), examples)


def tensor_spec(name: str, value: torch.Tensor) -> TensorSpec:
    """Of a real or fake tensor."""
    dtype = BY_NAME.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or value.layout != torch.strided:
        kind = value.dtype if dtype is None else value.layout
        raise UnsupportedProgramError(f"{name!r} is a {kind} tensor, which a compiled model cannot take or return")
    return TensorSpec(name, dtype, tuple(map(_size, value.shape)))


def from_function(program: Program) -> Signature:
    """Of a parsed module, whose inputs are named `input_0`, `input_1` and so on."""
    functions = {function.attributes["sym_name"].value: function for function in program.operations("func.func")}
    if "main" not in functions:
        raise InputError("the module has no function @main")
    type = functions["main"].attributes["function_type"].value
    return Signature.flat(
        [_spec_of_type(f"input_{i}", argument) for i, argument in enumerate(type.inputs)],
        [_spec_of_type(f"output_{i}", result) for i, result in enumerate(type.results)],
    )


def _spec_of_type(name: str, type: mlir.Type) -> TensorSpec:
    dtype: DType | None = None
    shape = None
    if isinstance(type, mlir.RankedTensorType):
        builtin = Type.of(type)
        dtype, shape = _BUILTIN.get(builtin.scalar), builtin.shape
        if dtype is not None and dtype.per_byte > 1:
            if not shape or (shape[-1] or 0) % dtype.per_byte:
                raise UnsupportedProgramError(
                    f"{name} is {type}; FP4 is passed in pairs, so its last size must be even"
                )
            shape = (*shape[:-1], shape[-1] and shape[-1] // dtype.per_byte)
    elif (tensor := TorchTensor.of(type)) is not None:
        dtype, shape = tensor.dtype, tensor.shape
    if dtype is None or shape is None:
        raise UnsupportedProgramError(f"{name} is {type}; @main must take and return tensors of known rank and dtype")
    return TensorSpec(name, dtype, shape)


def _size(size: int | torch.SymInt) -> Size:
    expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
    return int(expression) if expression.is_number else str(PythonPrinter().doprint(expression))


def _input_leaf(argument: Any) -> Tree:
    if isinstance(argument, TensorArgument):
        return TENSOR
    if isinstance(argument, ConstantArgument):
        return _constant(argument.value)
    raise UnsupportedProgramError(
        f"input {argument.name!r} is neither a tensor nor a constant; pass it as a tensor, or export it as static"
    )


def _output_leaf(argument: Any, nodes: dict[str, torch.fx.Node]) -> Tree:
    if isinstance(argument, TensorArgument):
        return TENSOR
    if isinstance(argument, ConstantArgument):
        return _constant(argument.value)
    if isinstance(argument, SymIntArgument):
        return Tree("size", _size(nodes[argument.name].meta["val"]))
    raise UnsupportedProgramError(f"result {argument.name!r} is not a tensor, a size or a constant; return a tensor")


def _constant(value: Any) -> Tree:
    if not isinstance(value, bool | int | float | str | None):
        raise UnsupportedProgramError(f"the program takes or returns {value!r}, which a compiled model cannot store")
    return Tree("constant", value)


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(_tree(child, leaves) for child in spec.children())
    if spec.type is tuple or spec.type is list:
        return Tree("tuple" if spec.type is tuple else "list", children=children)
    if spec.type in (dict, OrderedDict, defaultdict):
        keys = spec.context[1] if spec.type is defaultdict else spec.context
        if all(isinstance(key, int | str) for key in keys):
            return Tree("dict", children=children, keys=tuple(keys))
    elif spec.type is namedtuple:
        return _record(spec.context, spec.context._fields, children)
    elif dataclasses.is_dataclass(spec.type) and isinstance(spec.context, list | tuple):
        # torch lists a dataclass's fields beside those that are None; transformers lists just the fields.
        nested = len(spec.context) > 0 and isinstance(spec.context[0], list)
        return _record(spec.type, spec.context[0] if nested else spec.context, children)
    raise UnsupportedProgramError(
        f"the program takes or returns a {spec.type.__name__}; use tensors in tuples, lists, named tuples, "
        "dataclasses, or dicts whose keys are strings or integers"
    )


def _record(kind: Any, fields: Any, children: tuple[Tree, ...]) -> Tree:
    return Tree("record", f"{kind.__module__}:{kind.__qualname__}", children, tuple(fields))


def _parameter_names(exported: ExportedProgram, count: int) -> list[str]:
    call = exported.module_call_graph[0].signature if exported.module_call_graph else None
    names = list(call.forward_arg_names or ())[:count] if call else []
    return names if len(names) == count else [f"args_{i}" for i in range(count)]


def _constrained(signature: Signature, programs: list[ExportedProgram]) -> Signature:
    """Adds the ranges and guards, and refuses sizes that a call's shapes would not settle."""
    known = signature.sources().keys()
    sizes = [size for spec in signature.inputs for size in spec.shape]
    sizes += [leaf.value for leaf in signature.result.walk() if leaf.kind == "size" and isinstance(leaf.value, str)]
    for size in sizes:
        if size is not None and not expressions.symbols(size) <= known:
            raise UnsupportedProgramError(f"the size {size} does not follow from the shapes of the inputs")
    ranges = {str(s): _range(bounds) for s, bounds in programs[0].range_constraints.items() if str(s) in known}
    places = dict(_tensor_places(signature))
    guards = [_translated(guard, places) for program in programs for guard in program._guards_code]
    guards += [guard for guard in _assertions(programs[0]) if expressions.symbols(guard) <= known]
    for guard in guards:
        try:
            expressions.parse(guard)
        except ValueError:
            raise UnsupportedProgramError(f"the export holds only if {guard}, which a call cannot check") from None
    return dataclasses.replace(
        signature, ranges=ranges, guards=tuple(filter(expressions.symbols, dict.fromkeys(guards)))
    )


def _with_example(signature: Signature, shapes: list[torch.Size]) -> Signature:
    hints = [[size.node.hint if isinstance(size, torch.SymInt) else size for size in shape] for shape in shapes]
    if all(isinstance(hint, int) for shape in hints for hint in shape):
        with contextlib.suppress(InputError):
            return dataclasses.replace(signature, example=signature.bind(hints))
    return signature


def _range(bounds: Any) -> Range:
    lower, upper = float(bounds.lower), float(bounds.upper)
    return Range(
        int(bounds.lower) if lower > _SPECIALISED_BELOW else 0, None if math.isinf(upper) else int(bounds.upper)
    )


def _assertions(exported: ExportedProgram) -> Iterator[str]:
    """The conditions that export left in the graph, such as those of `torch._check`."""
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = node.args[0].meta.get("val") if isinstance(node.args[0], torch.fx.Node) else None
        if isinstance(condition, torch.SymBool):
            yield ast.unparse(ast.parse(PythonPrinter().doprint(condition.node.expr)))


def _tensor_places(signature: Signature) -> Iterator[tuple[str, TensorSpec]]:
    """Every spelling that export's guards may use for each input, such as `L['batch']['x']`."""

    def leaves(tree: Tree, paths: list[str]) -> Iterator[tuple[Tree, list[str]]]:
        if tree.kind in ("tensor", "constant"):
            yield tree, paths
        for index, child in enumerate(tree.children):
            key = tree.keys[index] if tree.keys else index
            steps = [f"[{key!r}]", *([f".{key}", f"[{index}]"] if tree.kind == "record" else [])]
            yield from leaves(child, [path + step for path in paths for step in steps])

    found: list[tuple[Tree, list[str]]] = []
    names = list(map(str, signature.arguments.keys))
    for index, (name, tree) in enumerate(zip(names, signature.arguments.children, strict=True)):
        roots = [f"L[{name!r}]"]
        variadic, _, number = name.rpartition("_")
        if index >= signature.positional:
            roots.append(f"L['kwargs'][{name!r}]")
        elif number.isdigit() and variadic not in names:
            roots.append(f"L[{variadic!r}][{number}]")
        found += leaves(tree, roots)
    tensors = [[*paths, f"L['flat_args'][{i}]"] for i, (leaf, paths) in enumerate(found) if leaf.kind == "tensor"]
    for spec, paths in zip(signature.inputs, tensors, strict=True):
        yield from ((path, spec) for path in paths)


def _translated(guard: str, places: dict[str, TensorSpec]) -> str:
    """A guard of export's, with each `L['x'].size()[0]` replaced by that size's expression."""

    class Sizes(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            match node:
                case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int() as axis)):
                    if spec := places.get(ast.unparse(tensor)):
                        return ast.parse(str(spec.shape[axis]), mode="eval").body
            return node

    if any(query in guard for query in _LAYOUT_QUERIES):
        return "True"
    return ast.unparse(Sizes().visit(ast.parse(guard, mode="eval")))
