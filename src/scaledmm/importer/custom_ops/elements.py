"""The argument by which an operator is told that a weight's bytes are of a type that torch lacks."""

from __future__ import annotations

from torch import Tensor

from scaledmm.errors import InvalidProgramError
from scaledmm.formats import dtypes
from scaledmm.reference import floats

_NAMED = {name: row for name, row in dtypes.BY_NAME.items() if row.scalar_type is None}


def check_element(element: str | None, weight: Tensor, scales: Tensor | None, k: int) -> None:
    """`k` is how many values a row of the weight must hold."""
    if element is None:
        return
    if element not in _NAMED:
        raise InvalidProgramError(f"the element is {element!r}; it must be None or one of {', '.join(_NAMED)}")
    row = _NAMED[element]
    if dtypes.name_of(weight.dtype) != row.torch_name or scales is None:
        raise InvalidProgramError(f"a weight of {element} must be a tensor of {row.torch_name}, and have scales")
    if floats.count(weight, element) != k or row.stored_size(k) != weight.shape[-1]:
        raise InvalidProgramError(f"a row of the weight has {weight.shape[-1]} bytes, which are not {k} of {element}")
