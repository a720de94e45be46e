"""The description of an op that normalises each row of a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class Normalisation(Description):
    """A row is the last axis. Only a softmax may have rows of a dynamic length."""

    kind: Literal["layer_norm", "softmax"]
    dtype: DType
    result: DType
    shape: Shape
    epsilon: float = 0.0
    weight: DType | None = None
    bias: DType | None = None

    @property
    def arguments(self) -> dict[str, Argument]:
        affine = {
            name: Argument(dtype, self.shape[-1:]) for name in ("weight", "bias") if (dtype := getattr(self, name))
        }
        return {"input": Argument(self.dtype, self.shape), **affine}

    def summary(self) -> dict[str, Any]:
        return {"kind": self.kind, "length": self.shape[-1]}
