"""Torch dialect tensors and literals, which the bindings expose only as text and generic operations."""

from __future__ import annotations

import re
from dataclasses import dataclass

from scaledmm.formats.dtypes import BY_MLIR, DType
from scaledmm.ir.bindings import mlir, remembered
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, emit

_TENSOR = re.compile(r"!torch\.v?tensor(?:<(?:\*|\[(?P<shape>[^\]]*)\]),\s*(?P<element>[^>,]+).*>)?")


@dataclass(frozen=True)
class TorchTensor:
    """A `!torch.vtensor` type. A shape of None is unranked, and the element `unk` is unknown."""

    shape: tuple[int | None, ...] | None
    element: str

    @classmethod
    @remembered
    def of(cls, type: mlir.Type) -> TorchTensor | None:
        """None if `type` is no Torch tensor."""
        match = _TENSOR.fullmatch(str(type))
        if match is None:
            return None
        sizes = match["shape"]
        shape = None if sizes is None else tuple(None if s == "?" else int(s) for s in sizes.split(",") if s)
        return cls(shape, match["element"] or "unk")

    @property
    def dtype(self) -> DType | None:
        return BY_MLIR.get(self.element)

    def build(self) -> mlir.Type:
        sizes = "*" if self.shape is None else f"[{','.join('?' if s is None else str(s) for s in self.shape)}]"
        return mlir.Type.parse(f"!torch.vtensor<{sizes},{self.element}>")


def to_builtin(value: Value) -> Value:
    """A ranked Torch tensor as a builtin one of its storage type. Builtin tensors pass through."""
    type = TorchTensor.of(value.raw.type)
    if type is None:
        return value
    assert type.shape is not None and type.dtype is not None
    return emit("torch_c.to_builtin_tensor", [value], tensor(type.shape, type.dtype))


def from_builtin(value: Value, type: mlir.Type) -> Value:
    """The inverse of `to_builtin`, to a type of the same shape."""
    return value if TorchTensor.of(type) is None else emit("torch_c.from_builtin_tensor", [value], type)
