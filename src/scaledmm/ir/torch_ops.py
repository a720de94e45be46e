"""Reading and building operations of the Torch dialect."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import is_used, operands, producer
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import I64
from scaledmm.ir.values import Value, emit

OPAQUE = "torch.operator"  # stands for any operation that torch-mlir does not know
VIEW = "torch.aten.view.dtype"
LIST = "torch.prim.ListConstruct"
IF, LOOP, TRUTH = "torch.prim.If", "torch.prim.Loop", "torch.aten.Bool.Tensor"
ENDLESS = 2**63 - 1  # the trips of a loop that only its condition ends
STRICT_SHAPES = "torch.assume_strict_symbolic_shapes"  # on a function whose sizes are checked before it is called
CASTS = (
    "torch.aten._to_copy",
    "torch.aten.to.dtype",
    "torch.aten.to.dtype_layout",
    "torch.aten.to.device",
    "torch.aten.to.other",
    "torch.aten.type_as",
    "torch.prims.convert_element_type",
)


def dtype_of(value: Value) -> DType | None:
    """None unless `value` is a ranked Torch tensor of a known type."""
    type = TorchTensor.of(value.raw.type)
    return None if type is None or type.shape is None else type.dtype


def shape_of(value: Value) -> Shape:
    type = TorchTensor.of(value.raw.type)
    assert type is not None and type.shape is not None
    return type.shape


def tensor_type(shape: Shape, dtype: DType) -> mlir.Type:
    return TorchTensor(shape, dtype.mlir).build()


def name_of(operation: mlir.Operation) -> str:
    """Such as `aten.add.Tensor`, whether or not torch-mlir knows the operation."""
    name = operation.attributes["name"].value if operation.name == OPAQUE else operation.name
    return str(name).removeprefix("torch.")


def items(value: Value) -> list[Value]:
    """The items of a list, or else the value itself."""
    built = producer(value, LIST)
    return [value] if built is None else operands(built)


def tensor_operands(operation: mlir.Operation) -> list[Value]:
    return [item for operand in operands(operation) for item in items(operand) if dtype_of(item)]


def literal(value: Value) -> int | float | None:
    """The number that a Torch scalar is known to be."""
    defined = producer(value, "torch.constant.int", "torch.constant.float", "torch.constant.bool")
    return None if defined is None else defined.attributes["value"].value


def integer(value: Value) -> int | None:
    """As `literal`, for an integer or a boolean."""
    number = literal(value)
    return int(number) if isinstance(number, int) else None


def text(value: Value) -> str | None:
    defined = producer(value, "torch.constant.str")
    return None if defined is None else str(defined.attributes["value"].value)


def is_none(value: Value) -> bool:
    return str(value.raw.type) == "!torch.none"


def family(operation: mlir.Operation) -> str:
    """Such as `add` for `aten.add.Tensor`, and the whole name outside ATen."""
    namespace, _, rest = name_of(operation).partition(".")
    return rest.partition(".")[0] if namespace in ("aten", "prims") else operation.name


def torch_int(number: int) -> Value:
    return emit("torch.constant.int", [], mlir.Type.parse("!torch.int"), value=number)


def torch_list(element: str, values: Sequence[Value]) -> Value:
    return emit(LIST, values, mlir.Type.parse(f"!torch.list<{element}>"))


def size_of(tensor: Value, axis: int) -> Value:
    """A size of a Torch tensor, as an i64."""
    number = torch_int(axis)
    return emit("torch_c.to_i64", [emit("torch.aten.size.int", [tensor, number], number.raw.type)], I64)


def is_while_loop(loop: mlir.Operation) -> bool:
    """Whether only its condition ends this `torch.prim.Loop`, and nothing reads its counter."""
    return integer(operands(loop)[0]) == ENDLESS and not is_used(loop.regions[0].blocks[0].arguments[0])
