"""What the dialects share: choosing layers by name."""

from __future__ import annotations

import re
from collections.abc import Callable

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
    return _compiled(pattern, config, key).match(name) is not None


def _compiled(pattern: str, config: Fields, key: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise config.invalid(key, f"holds a bad regular expression: {error}") from None


def listing(config: Fields, key: str) -> Callable[[str], bool]:
    """As transformers reads `modules_to_not_convert`: an entry is the end of the name, or a pattern for a parent.

    A list can be longer than the cache of `re`, and is asked about every expert, so it is compiled once.
    """
    entries = tuple(config.items(key, str, default=[]))
    parents = [_compiled(rf"(?:{entry})(?:$|\.|(?<=\.))", config, key) for entry in entries]
    return lambda name: any(
        spelling.endswith(entries) or any(parent.match(spelling) for parent in parents) for spelling in spellings(name)
    )
