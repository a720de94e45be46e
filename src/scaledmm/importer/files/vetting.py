"""Refuses a serialised graph that holds anything which PyTorch would run as Python.

PyTorch evaluates a graph's sizes and guards, pastes its names into generated source, resolves its targets to any
callable, and imports the modules that its trees of arguments name. So each string must have the form that export gives
it, and a string in a field that is not known here must be a plain name.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import json
import re
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._export.serde import schema
from torch._export.serde.union import _Union
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as torch_functions


class UntrustedError(Exception):
    """Says what the file holds."""


_SYMBOL = re.compile(r"[a-z]+\d+")
_DECIMAL = re.compile(r"[-+.\de]+")
_SYMPY_CONSTANTS = frozenset({"true", "false", "oo", "zoo", "nan", "int_oo"})
_SYMPY_FUNCTIONS = frozenset(
    """Symbol Integer Rational Float Add Mul Pow Mod Max Min Abs floor ceiling Piecewise ExprCondPair And Or Not
    Eq Ne Lt Le Gt Ge Equality Unequality StrictLessThan LessThan StrictGreaterThan GreaterThan""".split()  # noqa: SIM905
).union(name for name, value in vars(torch_functions).items() if isinstance(value, sympy.FunctionClass))
_ARITHMETIC = ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp, ast.Tuple
_OPERATORS = ast.operator, ast.unaryop, ast.cmpop, ast.boolop, ast.expr_context
_INPUT = re.compile(
    r"\bL(\[(\d+|'[^'\[\]]*')\]|\.[A-Za-z]\w*\b(?!\())+(\.(size|stride)\(\)\[\d+\]|\.storage_offset\(\))?"
)
_GUARD_FUNCTIONS = re.compile(r"math\.[a-z]\w*|torch\._?sym_[a-z0-9]+|abs|float|int|max|min|round")
_PYTHON_TARGETS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|not_|[lr]shift)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_[a-z]+|torch\._functorch\.predispatch\.[a-z_]+"
    r"|torch\.ops\.higher_order\.(cond|switch|map_impl|(associative_)?scan|while_loop|flex_attention|out_dtype"
    r"|invoke_subgraph|hints_wrapper|with_effects|auto_functionalized(_v2)?|wrap_with_(autocast|set_grad_enabled))"
)
_OP = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)")
_TAKING_TEXT = frozenset({"aten", "export", "profiler", "scaledmm", "torchao"})  # elsewhere, text may be a path
_ON_FILES = frozenset({"aten::from_file", "aten::save"})
_FACTORIES = frozenset({"dict", "float", "int", "list", "set", "str", "tuple"})  # of a defaultdict


def check(record: Any) -> None:
    """`record` is a dataclass of PyTorch's schema, whose reader does not check the types of its fields."""
    kind: Any = type(record)
    names = [record.type] if isinstance(record, _Union) else [field.name for field in dataclasses.fields(record)]
    for name in map(str, names):
        _check_field(getattr(record, name), _annotations(kind)[name], kind.__name__, name)
    if isinstance(record, schema.Graph):
        for argument in record.inputs:
            if argument.type == "as_string":
                _require(is_quotable(argument.as_string), "the input", argument.as_string)


def check_example(example: Any) -> None:
    """Guards are written with the paths of the example's leaves."""
    _require(isinstance(example, tuple), "example inputs of type", type(example).__name__)
    for path, _ in pytree.tree_leaves_with_path(example):
        _require(is_quotable(pytree.keystr(path).replace("'", "")), "the input", pytree.keystr(path))


def is_quotable(text: str) -> bool:
    """Whether it stays text between quotes of either kind."""
    return text.isprintable() and not set(text) & set("'\"\\")


@functools.cache
def _annotations(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind, vars(schema))


def _check_field(value: Any, annotation: Any, owner: str, name: str) -> None:
    parts = typing.get_args(annotation)
    if value is None and type(None) in parts:
        return
    if type(None) in parts:
        _check_field(value, parts[0], owner, name)
    elif typing.get_origin(annotation) is list and isinstance(value, list):
        for item in value:
            _check_field(item, parts[0], owner, name)
    elif typing.get_origin(annotation) is dict and isinstance(value, dict):
        for item in value.values():
            _check_field(item, parts[1], owner, name)
    elif dataclasses.is_dataclass(value):
        check(value)
    elif annotation is str and isinstance(value, str):
        is_harmless = _FORMS.get(f"{owner}.{name}") or _FORMS.get(name, _is_name)
        _require(is_harmless(value), f"the {name.removeprefix('as_').replace('_', ' ')}", value)
    else:
        _require(isinstance(value, int | float) and annotation is not str, f"in place of {owner}.{name}", value)


def _require(condition: bool, what: str, value: object) -> None:
    if not condition:
        raise UntrustedError(f"{what} {value!r:.200}")


def _is_name(text: str) -> bool:
    return not text or text.isidentifier()


def _is_text(text: str) -> bool:
    """For what PyTorch only keeps, or writes with `repr`."""
    return True


def is_attribute_path(text: str) -> bool:
    return is_quotable(text) and not any(part.startswith("__") and part.endswith("__") for part in text.split("."))


@functools.lru_cache(maxsize=4096)
def _is_size(text: str) -> bool:
    def is_allowed(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str() as spelled)], keywords):
                form = _SYMBOL if kind == "Symbol" else _DECIMAL
                return bool(form.fullmatch(spelled)) and all(is_allowed(each.value) for each in keywords)
            case ast.Call(ast.Name(name), arguments, []):
                return name in _SYMPY_FUNCTIONS and all(map(is_allowed, arguments))
            case ast.Name(name):
                return name in _SYMPY_CONSTANTS or bool(_SYMBOL.fullmatch(name))
        return _is_arithmetic(node, is_allowed)

    return _parses_as(text, is_allowed)


def _is_guard(text: str) -> bool:
    def is_allowed(node: ast.AST) -> bool:
        match node:
            case ast.Call(function, arguments, []):
                return bool(_GUARD_FUNCTIONS.fullmatch(ast.unparse(function))) and all(map(is_allowed, arguments))
            case ast.Name("inf" | "nan") | ast.Attribute(ast.Name("math"), "inf" | "nan"):
                return True
        return _is_arithmetic(node, is_allowed)

    return is_quotable(text.replace("'", "")) and _parses_as(_INPUT.sub("(0)", text), is_allowed)


def _is_arithmetic(node: ast.AST, is_allowed: Callable[[ast.AST], bool]) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    operands = [child for child in ast.iter_child_nodes(node) if not isinstance(child, _OPERATORS)]
    return isinstance(node, _ARITHMETIC) and all(map(is_allowed, operands))


def _parses_as(text: str, is_allowed: Callable[[ast.AST], bool]) -> bool:
    """On one line and with no comment, it means the same wherever it is pasted."""
    try:
        return text.isprintable() and "#" not in text and is_allowed(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


def _is_target(text: str) -> bool:
    if _PYTHON_TARGETS.fullmatch(text):
        return True
    if not (names := _OP.fullmatch(text)):
        return False
    op = functools.reduce(lambda owner, name: getattr(owner, name, None), names.groups(), typing.cast(Any, torch.ops))
    if op is None:
        raise LookupError(f"the op {text} is not registered")
    if not isinstance(op, torch._ops.OpOverload) or op._schema.name in _ON_FILES:
        return False
    return op.namespace in _TAKING_TEXT or not any("str" in str(each.type) for each in op._schema.arguments)


def _is_result_tree(text: str) -> bool:
    return all(map(_needs_no_import, _objects(json.loads(text))))


def _is_argument_tree(text: str) -> bool:
    """The names of keyword arguments become those of variables."""
    if not _is_result_tree(text):
        return False
    parts = pytree.treespec_loads(text).children()
    return all(isinstance(key, str) and key.isidentifier() for part in parts[1:] for key in part.context or ())


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every object in a tree's JSON. A node's context is JSON again."""
    if isinstance(value, dict):
        yield value
        if isinstance(context := value.get("context"), str) and context.lstrip().startswith(("[", "{")):
            yield from _objects(json.loads(context))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _needs_no_import(described: dict[str, Any]) -> bool:
    if "__enum__" in described:
        module, _, path = described["fqn"].partition(":")
        found: Any = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return isinstance(found, enum.EnumType)
    if "default_factory_module" in described:
        return described["default_factory_module"] == "builtins" and described["default_factory_name"] in _FACTORIES
    return True


_FORMS: dict[str, Callable[[str], bool]] = {
    "expr_str": _is_size,
    "guards_code": _is_guard,
    "target": _is_target,
    "as_operator": _is_target,
    "in_spec": _is_argument_tree,
    "out_spec": _is_result_tree,
    "ConstantValue.as_string": is_quotable,
    **dict.fromkeys(("as_string", "as_strings", "metadata", "torch_version"), _is_text),
    **dict.fromkeys(
        ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "class_fqn", "fqn", "path_name"),
        is_attribute_path,
    ),
}
