"""The description of a product of two stacks of high-precision matrices, neither of which is a weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import DType
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class BatchedMatmul(Description):
    """`torch.bmm`. A size is None if it is dynamic."""

    dtype: DType
    batch: int | None
    m: int | None
    n: int | None
    k: int | None

    @property
    def arguments(self) -> dict[str, Argument]:
        return {
            "a": Argument(self.dtype, (self.batch, self.m, self.k)),
            "b": Argument(self.dtype, (self.batch, self.k, self.n)),
        }

    def summary(self) -> dict[str, Any]:
        return {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}
