"""What the dialects share: choosing layers by name."""

from __future__ import annotations

import re
from collections.abc import Callable

from scaledmm.checkpoints.schemes import Scheme
from scaledmm.core.fields import Fields

SchemeOf = Callable[[str], Scheme | None]  # from a linear's name; None if it is not quantised


def matches(pattern: str, name: str, config: Fields, key: str) -> bool:
    """Whether a regular expression from the field `key` matches the start of `name`."""
    try:
        return re.match(pattern, name) is not None
    except (re.error, OverflowError, RecursionError) as error:
        raise config.invalid(key, f"holds a bad regular expression: {error}") from None
