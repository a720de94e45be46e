"""What the dialects share: choosing layers by name."""

from __future__ import annotations

import re

from scaledmm.core.fields import Fields


def matches(pattern: str, name: str, config: Fields, key: str) -> bool:
    """Whether a regular expression from the field `key` matches the start of `name`."""
    try:
        return re.match(pattern, name) is not None
    except (re.error, OverflowError, RecursionError) as error:
        raise config.invalid(key, f"holds a bad regular expression: {error}") from None


def is_listed(name: str, config: Fields, key: str) -> bool:
    """As transformers reads `modules_to_not_convert`: an entry is the end of the name, or a pattern for a parent."""
    return any(
        name.endswith(pattern) or matches(rf"(?:{pattern})(?:$|\.|(?<=\.))", name, config, key)
        for pattern in config.items(key, str, default=[])
    )
