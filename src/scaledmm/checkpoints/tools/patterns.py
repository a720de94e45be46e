"""What the dialects share: choosing layers by name."""

from __future__ import annotations

import re

from scaledmm.core.fields import Fields

# In a model with a vision tower, transformers stores these modules under other names than they have in memory.
_NAMES_IN_MEMORY = {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"}


def spellings(name: str) -> list[str]:
    """What a config may call the module that is stored under this name."""
    others = [new + name.removeprefix(old) for old, new in _NAMES_IN_MEMORY.items() if name.startswith(old)]
    return [name, *others]


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] in ("lm_head", "head")


def matches(pattern: str, name: str, config: Fields, key: str) -> bool:
    """Whether a regular expression from the field `key` matches the start of `name`."""
    try:
        return re.match(pattern, name) is not None
    except (re.error, OverflowError, RecursionError) as error:
        raise config.invalid(key, f"holds a bad regular expression: {error}") from None


def is_listed(name: str, config: Fields, key: str) -> bool:
    """As transformers reads `modules_to_not_convert`: an entry is the end of the name, or a pattern for a parent."""
    return any(
        spelling.endswith(pattern) or matches(rf"(?:{pattern})(?:$|\.|(?<=\.))", spelling, config, key)
        for pattern in config.items(key, str, default=[])
        for spelling in spellings(name)
    )
