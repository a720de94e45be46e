"""Reads how an exported program is called."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, SymIntArgument, TensorArgument
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from scaledmm.core.signature import RETURN_TYPES, TENSOR, Signature, Size, TensorSpec, Tree
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BY_NAME
from scaledmm.importer.exporting.constraints import constrained


def from_exported(exported: ExportedProgram, original: ExportedProgram | None = None) -> Signature:
    """Of a functional program. Decomposing a loaded program forgets its guards, so `original` supplies them."""
    nodes = {node.name: node for node in exported.graph.nodes}
    taken = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    effects = {spec.kind for spec in exported.graph_signature.output_specs}
    given = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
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
        stateful=bool({OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION} & effects),
    )
    examples = [nodes[spec.name].meta["val"].shape for spec in signature.inputs]
    return _with_example(constrained(signature, [exported, original or exported]), examples)


def tensor_spec(name: str, value: torch.Tensor) -> TensorSpec:
    """Of a real or fake tensor."""
    dtype = BY_NAME.get(dtypes.name_of(value.dtype))
    if dtype is None or value.layout != torch.strided:
        kind = value.dtype if dtype is None else value.layout
        raise UnsupportedProgramError(f"{name!r} is a {kind} tensor, which a compiled model cannot take or return")
    return TensorSpec(name, dtype, tuple(map(size_of, value.shape)))


def size_of(size: int | torch.SymInt) -> Size:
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
        return Tree("size", size_of(nodes[argument.name].meta["val"]))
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
    elif spec.type.__module__ == RETURN_TYPES:
        return _record(spec.type, spec.type.__match_args__, children)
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


def _with_example(signature: Signature, shapes: list[torch.Size]) -> Signature:
    hints = [[size.node.hint if isinstance(size, torch.SymInt) else size for size in shape] for shape in shapes]
    if all(isinstance(hint, int) for shape in hints for hint in shape):
        with contextlib.suppress(InputError):
            return dataclasses.replace(signature, example=signature.bind(hints))
    return signature
