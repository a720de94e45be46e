"""An op of the Torch dialect as a call of PyTorch's operator, on fake tensors with symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from scaledmm import patches
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_calls import TensorType
from scaledmm.ir.torch_ops import LIST, dtype_of, is_none, literal, name_of, shape_of, text
from scaledmm.ir.values import Value

_KINDS = {"!torch.int": int, "!torch.float": float, "!torch.bool": bool}
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {number: getattr(torch, dtype.name) for number, dtype in dtypes.BY_SCALAR_TYPE.items()},
    "Layout": {0: torch.strided},
    "MemoryFormat": dict.fromkeys(range(4), torch.contiguous_format),  # the dialect's tensors have no strides
}
# Arithmetic on Python's numbers, by its ATen names.
_ON_NUMBERS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs pow floordiv eq ne lt le gt ge".split()},  # noqa: SIM905
    **{"div": operator.truediv, "remainder": operator.mod, "ceil": math.ceil, "floor": math.floor},
    **{"Int": torch.sym_int, "Float": torch.sym_float, "max": torch.sym_max, "min": torch.sym_min},
    "sqrt": torch.sym_sqrt,
}
_EXAMPLE_SIZE = 840  # every number up to 8 divides it


@dataclass(frozen=True)
class Input:
    """Stands for an operand that only a call knows."""

    index: int
    type: TensorType | type


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Any, ...]  # constants, inputs, and lists of these
    inputs: tuple[Input, ...]

    @property
    def places(self) -> list[tuple[int, int | None]]:
        """The input and the axis of each dynamic size, and each input that is an integer."""
        found: list[tuple[int, int | None]] = [(each.index, None) for each in self.inputs if each.type is int]
        return found + [
            (index, axis) for index, shape in self.shapes for axis, size in enumerate(shape) if size is None
        ]

    @property
    def shapes(self) -> list[tuple[int, Sequence[int | None]]]:
        return [(each.index, each.type.shape) for each in self.inputs if isinstance(each.type, TensorType)]


@dataclass(frozen=True)
class Traced:
    graph: Graph  # a placeholder for each input, and the node
    node: Node
    symbols: list[Any]  # one for each of the call's places
    guards: list[Any]  # what PyTorch took for granted about those


def call_of(operation: mlir.Operation) -> tuple[Call, list[Value]]:
    """And the value of each input."""
    name, inputs = name_of(operation), dict[mlir.Value, Input]()

    def argument(value: Value) -> Any:
        if (built := producer(value, LIST)) is not None:
            return list(map(argument, operands(built)))
        if producer(value, "torch.constant.device") is not None:
            return torch.device("cpu")
        if (constant := literal(value) if text(value) is None else text(value)) is not None or is_none(value):
            return constant
        type = TensorType(shape_of(value), dtype_of(value)) if dtype_of(value) else _KINDS.get(str(value.raw.type))
        if type is None:
            raise UnsupportedProgramError(f"{name} cannot take a {value.raw.type} whose form only a call knows")
        return inputs.setdefault(value.raw, Input(len(inputs), type))

    arguments = tuple(map(argument, operands(operation)))
    return Call(name, arguments, tuple(inputs.values())), list(map(Value, inputs))


def traced(call: Call) -> Traced:
    """Which dynamic sizes must be equal is found by trying: PyTorch accepts only examples that fit."""
    target, failures, known = _target(call), [], _numbers(call)
    for examples in _examples(call):
        try:
            found = _traced(call, target, examples)
        except Exception as error:
            failures.append(str(error).partition("\n")[0][:200])
            continue
        fixed = [int(guard.rhs) for guard in found.guards if guard.is_Equality and guard.rhs.is_Integer]
        if any(size not in known and (size in examples or size > max([1, *known])) for size in fixed):
            break  # the trace holds only for its examples
        return found
    if call.places:
        cause = "cannot be compiled with these dynamic sizes; make the axes that it works on static"
        raise UnsupportedProgramError(f"{call.name} {cause}")
    raise UnsupportedProgramError(f"PyTorch refuses these arguments of {call.name} ({failures[0]})")


def _target(call: Call) -> Any:
    namespace, name, *overload = call.name.split(".")
    if not call.shapes and name in _ON_NUMBERS:
        return _ON_NUMBERS[name]
    packet = getattr(getattr(torch.ops, namespace), name, None)
    found = getattr(packet, "".join(overload).removesuffix("hacked_twin").rstrip("_") or "default", None)
    if not isinstance(found, torch._ops.OpOverload) or len(found._schema.arguments) < len(call.arguments):
        raise UnsupportedProgramError(f"{call.name} is not an op that scaledmm compiles; write it with other ops")
    if found._schema.is_mutable or "as_strided" in name:
        cause = "depends on how a tensor lies in memory, which a file does not say"
        raise UnsupportedProgramError(f"{call.name} {cause}; write it with other ops")
    return found


def _numbers(call: Call) -> list[int]:
    """The static sizes and the constant integers."""
    constants = tree_leaves(call.arguments)
    given = [*(size for _, shape in call.shapes for size in shape), *constants]
    return list(dict.fromkeys(abs(number) for number in given if type(number) is int and 1 < abs(number) < 2**24))


def _examples(call: Call) -> Iterator[list[int]]:
    """All different at first, so that PyTorch assumes no equality that it does not need."""
    large = _EXAMPLE_SIZE * (1 + max(_numbers(call), default=0) // _EXAMPLE_SIZE)
    yield [index + 2 if axis is None else large * (index + 1) for index, (_, axis) in enumerate(call.places)]
    for size in [large, *_numbers(call)] if call.places else ():
        yield [size] * len(call.places)


def _traced(call: Call, target: Any, examples: Sequence[int]) -> Traced:
    sizes, graph = ShapeEnv(duck_shape=False), Graph()
    symbols = [
        sizes.create_symbol(example, ConstantSource(f"size_{index}"), DimDynamic.DYNAMIC)
        for index, example in enumerate(examples)
    ]
    numbers: list[Any] = [
        sizes.create_symintnode(symbol, hint=example) for symbol, example in zip(symbols, examples, strict=True)
    ]
    mode = FakeTensorMode(shape_env=sizes)
    # The first run finds the sizes that can have only one value, and the second takes those for static.
    for _ in range(2 if numbers else 1):
        values, result = _run(call, target, mode, list(map(_settled, numbers)))
    inputs = [graph.placeholder(f"input_{each.index}") for each in call.inputs]
    node = graph.call_function(target, *_arguments(call, target, inputs))
    for each, value in zip([*inputs, node], [*values, result], strict=True):
        each.meta["val"] = value
    guards = [guard.expr for guard in sizes.guards if not _picks_no_shortcut(guard.expr)]
    # PyTorch takes a dynamic size to be at least 2, without a guard. So 1 and 0 are tried as static ones.
    settled, hints = [number.node.expr for number in numbers], dict(zip(symbols, examples, strict=True))
    for symbol in (each for each in symbols if each in settled):
        for small in 1, 0:
            point = {each: size.subs(hints | {symbol: small}) for each, size in zip(symbols, settled, strict=True)}
            if all(guard.subs(point) for guard in guards) and not _holds_at(point, call, target, mode, result):
                guards.append(sympy.Gt(symbol, small, evaluate=False))
    return Traced(graph, node, symbols, guards)


def _holds_at(point: dict[Any, Any], call: Call, target: Any, mode: FakeTensorMode, result: Any) -> bool:
    """Whether PyTorch accepts these sizes, and gives results of the traced sizes."""

    def sizes(results: Any) -> list[Any]:
        found: list[Any] = [size for each in tree_leaves(results) for size in getattr(each, "shape", ())]
        return [size if isinstance(size, int) else size.node.expr.subs(point) for size in found]

    try:
        pairs = list(
            zip(sizes(result), sizes(_run(call, target, mode, list(map(int, point.values())))[1]), strict=True)
        )
    except Exception:
        return False
    return all(size == other or not sympy.sympify(size).is_number for size, other in pairs)


def _run(call: Call, target: Any, mode: FakeTensorMode, numbers: Sequence[Any]) -> tuple[list[Any], Any]:
    """The fake inputs and the result, with one of `numbers` at each of the call's places."""
    given, sizes = dict(zip(call.places, numbers, strict=True)), mode.shape_env
    assert sizes is not None

    def fake(input: Input) -> Any:
        if isinstance(input.type, TensorType):
            shape: list[Any] = [given.get((input.index, axis), size) for axis, size in enumerate(input.type.shape)]
            return torch.empty(shape, dtype=getattr(torch, str(input.type.dtype)))
        if input.type is int:
            return given[input.index, None]
        return sizes.create_unbacked_symfloat() if input.type is float else sizes.create_unbacked_symbool()

    # A convolution would choose among these libraries by its sizes, and so add guards.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.nnpack.flags(enabled=False),
        torch.inference_mode(),
        mode,
        enable_python_dispatcher(),
        patches.export_failures_hidden(),
    ):
        inputs = list(map(fake, call.inputs))
        args, kwargs = _arguments(call, target, inputs)
        return inputs, target(*args, **kwargs)


def _settled(size: Any) -> Any:
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def _picks_no_shortcut(guard: Any) -> bool:
    """PyTorch asks whether two sizes are equal, or one is 1, to take a shortcut. The long way is right for them too."""
    return type(guard).__name__ == "Unequality" and "Mod" not in str(guard)


def _arguments(call: Call, target: Any, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given = tree_map_only(Input, lambda each: inputs[each.index], call.arguments)
    if not isinstance(target, torch._ops.OpOverload):
        return tuple(given), {}
    args, kwargs = [], {}
    for parameter, value in zip(target._schema.arguments, given, strict=False):
        cases = _ENUMERATIONS.get(str(parameter.real_type).removeprefix("Optional[").removesuffix("]"))
        if cases is not None and value is not None:
            value = cases[value]
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return tuple(args), kwargs
