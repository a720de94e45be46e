"""One use of a PyTorch operator as plain data, which reads the same from an FX node and from the Torch dialect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer, results
from scaledmm.ir.torch_ops import LIST, is_none, literal, name_of, text
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType | None  # None for one that scaledmm lacks, or that a file leaves unknown


@dataclass(frozen=True)
class TorchCall:
    """An argument is a TensorType, a Python constant or a list of these.

    A number that only a call knows is `float` if it is one, and else `...`.
    """

    name: str  # such as `aten.add.Tensor`; a default overload has no suffix
    arguments: list[Any]
    results: list[Any]

    @classmethod
    def of(cls, operation: mlir.Operation) -> TorchCall:
        return cls(name_of(operation), list(map(_plain, operands(operation))), list(map(_plain, results(operation))))

    @property
    def inputs(self) -> list[TensorType]:
        items = (item for given in self.arguments for item in (given if isinstance(given, list) else [given]))
        return [item for item in items if isinstance(item, TensorType)]

    @property
    def tensors(self) -> list[TensorType]:
        return [*self.inputs, *(result for result in self.results if isinstance(result, TensorType))]


def _plain(value: Value) -> Any:
    if (type := TorchTensor.of(value.raw.type)) is not None:
        return TensorType((), None) if type.shape is None else TensorType(type.shape, type.dtype)
    if (built := producer(value, LIST)) is not None:
        return list(map(_plain, operands(built)))
    if (words := text(value)) is not None:
        return words
    number = literal(value)
    if number is not None or is_none(value):
        return number
    return float if str(value.raw.type) == "!torch.float" else ...
