"""The operations that scaledmm adds between its stages. They take Torch tensors or builtin ones.

`scaledmm.weight {name}` is a constant of `Program.weights`.
`scaledmm.matmul {description}` is a verified call. Its operands are those of `Matmul.arguments`, in order, except
that scales and the bias may have any shape.
`scaledmm.state.load {name}` and `scaledmm.state.store {name}` read and write a tensor that lasts between calls,
and starts as the weight of that name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from scaledmm import dtypes
from scaledmm.description import Matmul, Operand, Quantiser, Role, Scale
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.values import AnyType, Value, attribute, emit
from scaledmm.layouts import LAYOUTS, Layout

WEIGHT = "scaledmm.weight"
MATMUL = "scaledmm.matmul"
STATE_LOAD = "scaledmm.state.load"
STATE_STORE = "scaledmm.state.store"
DESCRIPTION = "scaledmm.description"
# The operators that scaledmm registers with PyTorch. They arrive as a `torch.operator` of this name.
QUANTISE, WEIGHT_ONLY, ATTEND = "scaledmm.quantise", "scaledmm.linear", "scaledmm.attend"


def weight(name: str, type: AnyType) -> Value:
    return emit(WEIGHT, [], type, name=name)


def weight_name(value: Value) -> str | None:
    """None if `value` is not a weight."""
    operation = producer(value, WEIGHT)
    return None if operation is None else str(operation.attributes["name"].value)


def matmul(description: Matmul, arguments: Mapping[Role, Value], result: AnyType) -> Value:
    return emit(MATMUL, [arguments[role] for role in description.arguments], result, **tag(description))


def matmul_arguments(operation: mlir.Operation) -> dict[Role, Value]:
    return dict(zip(description_of(operation).arguments, operands(operation), strict=True))


def tag(description: Matmul) -> dict[str, mlir.Attribute]:
    """The attribute that marks an operation or a function as this matmul."""
    return {DESCRIPTION: attribute(_plain(description))}


def description_of(operation: mlir.Operation) -> Matmul:
    found = _python(operation.attributes[DESCRIPTION])
    return Matmul(
        _operand(found["a"]),
        _operand(found["b"]),
        found.get("m"),
        found.get("n"),
        found["k"],
        dtypes.BY_NAME[found["result"]],
        dtypes.BY_NAME[found["bias"]] if "bias" in found else None,
        "fast_accum" in found,
    )


def _operand(found: dict[str, Any]) -> Operand:
    scale, quantiser = found.get("scale"), found.get("quantiser")
    return Operand(
        dtypes.BY_NAME[found["element"]],
        scale
        and Scale(
            dtypes.BY_NAME[scale["dtype"]], scale.get("block_rows"), scale.get("block_k"), LAYOUTS[scale["layout"]]
        ),
        "global_scale" in found,
        "constant" in found,
        quantiser and Quantiser(quantiser["rule"], dtypes.BY_NAME[quantiser["source"]], "calibrated" in quantiser),
    )


def _plain(value: Any) -> Any:
    """Table rows go by name, and what is None or False is left out."""
    if isinstance(value, (dtypes.DType, Layout)):
        return value.name
    if not is_dataclass(value):
        return value
    items = ((field.name, getattr(value, field.name)) for field in fields(value))
    return {name: _plain(item) for name, item in items if item is not None and item is not False}


def _python(found: mlir.Attribute) -> Any:
    return {item.name: _python(item.attr) for item in found} if isinstance(found, mlir.DictAttr) else found.value
