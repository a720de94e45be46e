"""What a user chooses about a checkpoint's program, beside its target."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import HIGH_PRECISION, I8
from scaledmm.quantisation.conversions import CONVERSIONS

_MOST_ROWS = 512


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the checkpoint."""

    quantize: str | None = None
    dtype: str | None = None
    context: int | None = None
    rows: int | None = None
    activations: str | None = None
    head: str | None = None

    @classmethod
    def of(
        cls,
        quantize: object = None,
        dtype: object = None,
        context: object = None,
        rows: object = None,
        activations: object = None,
        head: object = None,
    ) -> Choices:
        """From values as a user gives them."""
        if quantize is not None and not (isinstance(quantize, str) and quantize.lower() in CONVERSIONS):
            raise InputError(f"quantize is {quantize!r}; it must be one of {', '.join(CONVERSIONS)}")
        name, names = dtypes.name_of(dtype), [type.name for type in HIGH_PRECISION]
        if name not in (*names, "None", "auto"):
            raise InputError(f"dtype is {dtype!r}; it must be one of {', '.join(names)}")
        counts = _count("context", context, 2, 1 << 24), _count("rows", rows, 1, _MOST_ROWS)
        widths = _int8("activations", activations), _int8("head", head)
        return cls(quantize and quantize.lower(), name if name in names else None, *counts, *widths)


def _int8(name: str, value: object) -> str | None:
    if value is not None and dtypes.name_of(value).lower() != I8.name:
        raise InputError(f"{name} is {value!r}; it must be 'int8', or be left out")
    return None if value is None else I8.name


def _count(name: str, value: Any, least: int, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}; it must be an integer from {least} to {most}")
    return int(value)
