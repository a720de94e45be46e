"""Builtin types as plain values, which need no MLIR context."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.formats.dtypes import DType
from scaledmm.ir.bindings import mlir, remembered


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector or tensor of scalars. None is a dynamic size."""

    scalar: str
    shape: tuple[int | None, ...] = ()
    container: str = ""

    @classmethod
    @remembered
    def of(cls, type: mlir.Type) -> Type:
        if isinstance(type, (mlir.VectorType, mlir.RankedTensorType)):
            shape = tuple(None if size < 0 else size for size in type.shape)
            return cls(str(type.element_type), shape, "vector" if isinstance(type, mlir.VectorType) else "tensor")
        return cls(str(type))

    @property
    def element(self) -> Type:
        return Type(self.scalar) if self.container else self

    @property
    def is_float(self) -> bool:
        return self.scalar.startswith(("f", "bf"))

    @property
    def bits(self) -> int:
        """The width of one element."""
        return 64 if self.scalar == "index" else int(self.scalar.lstrip("bfisu").partition("E")[0])

    def holding(self, element: Type) -> Type:
        """The type of the same shape with another element."""
        return replace(self, scalar=element.scalar)

    @remembered
    def build(self) -> mlir.Type:
        return mlir.Type.parse(str(self))

    def __str__(self) -> str:
        sizes = "".join("?x" if size is None else f"{size}x" for size in self.shape)
        return f"{self.container}<{sizes}{self.scalar}>" if self.container else self.scalar


INDEX, I1, I8, I16, I32, I64 = map(Type, ("index", "i1", "i8", "i16", "i32", "i64"))
F16, BF16, F32, F64 = map(Type, ("f16", "bf16", "f32", "f64"))


def vector(lanes: int, element: Type) -> Type:
    return Type(element.scalar, (lanes,), "vector")


def tensor(shape: tuple[int | None, ...], element: Type | DType) -> Type:
    """A tensor type. A DType stands for the element that stores it, so a low-precision float gives bytes."""
    return Type(element.storage if isinstance(element, DType) else element.scalar, tuple(shape), "tensor")
