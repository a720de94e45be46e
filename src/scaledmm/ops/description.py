"""What the description of every op in the registry offers to the stages after it."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from scaledmm.formats.dtypes import DType


@dataclass(frozen=True)
class Argument:
    """A tensor as a kernel receives it. None is a size that only the call knows."""

    dtype: DType
    shape: tuple[int | None, ...]


class Description(abc.ABC):
    """A frozen dataclass of all that a kernel depends on. Equal descriptions share one function."""

    @property
    @abc.abstractmethod
    def arguments(self) -> Mapping[Any, Argument]:
        """The op's operands in order, by their roles."""

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]:
        """The columns of its row in `inspect`, as JSON data."""

    @property
    def is_empty(self) -> bool:
        """Whether a static size is 0, which only the portable kernel has to expect."""
        return False

    @property
    def piece(self) -> Description:
        """What one call of a kernel computes. Where that is not the whole op, binding calls the kernel in a loop."""
        return self

    @property
    def meaning(self) -> Self:
        """Without the facts that only guide a kernel. Descriptions of one meaning share a TOSA function."""
        return self

    def without_quantiser(self) -> Self:
        """The op that is left once its activations have been quantised by a pass of their own."""
        return self
