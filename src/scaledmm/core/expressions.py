"""Expressions of sizes, such as `512 * ((s0 + 127) // 128)`: Python's syntax, but never run by Python's `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

Values = Mapping[str, int]
_Evaluator = Callable[[Values], Any]

_MAX_LENGTH = 4096
_MAX_BITS = 4096
_SYMBOL = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?![\w.(])")
_KEYWORDS = frozenset({"and", "or", "not", "if", "else", "True", "False"})


def _power(base: int, exponent: int) -> int:
    if abs(exponent) * int(base).bit_length() > _MAX_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "max": max,
    "min": min,
    "round": round,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
}


def evaluate(expression: int | str, values: Values) -> Any:
    """Raises ValueError if the expression is malformed, or has no value for these symbols."""
    if isinstance(expression, int):
        return expression
    try:
        return parse(expression)(values)
    except (ArithmeticError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{expression} has no value: {error}") from None


def symbols(expression: int | str) -> set[str]:
    return set() if isinstance(expression, int) else set(_SYMBOL.findall(expression)) - _KEYWORDS


def renamed(expression: int | str, names: Mapping[str, str]) -> str:
    return _SYMBOL.sub(lambda match: names.get(match[0], match[0]), str(expression))


@functools.lru_cache(maxsize=4096)
def parse(expression: str) -> _Evaluator:
    """Raises ValueError for anything but arithmetic, comparisons and logic on numbers and symbols."""
    if len(expression) > _MAX_LENGTH:
        raise ValueError(f"an expression of sizes is longer than {_MAX_LENGTH} characters")
    try:
        return _evaluator(ast.parse(expression, mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"{expression!r} is not an expression of sizes") from None


def _evaluator(node: ast.expr) -> _Evaluator:
    match node:
        case ast.Constant(value=int() | float() as number):
            return lambda values: number
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op, operand):
            return _applied(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _applied(_OPERATORS[type(op)], left, right)
        case ast.Call(function, arguments, []):
            return _applied(_FUNCTIONS[ast.unparse(function)], *arguments)
        case ast.BoolOp(op, terms):
            combine, parts = _OPERATORS[type(op)], [_evaluator(term) for term in terms]
            return lambda values: combine(part(values) for part in parts)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = map(_evaluator, (test, body, orelse))
            return lambda values: then(values) if condition(values) else otherwise(values)
    raise SyntaxError


def _applied(function: Callable[..., Any], *operands: ast.expr) -> _Evaluator:
    parts = [_evaluator(operand) for operand in operands]
    if len(parts) == 2:  # most are, and this is three times as fast
        left, right = parts
        return lambda values: function(left(values), right(values))
    return lambda values: function(*[part(values) for part in parts])
