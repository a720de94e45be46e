"""What the ops of a language model share that remember the earlier tokens of each sequence."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.dtypes import I64
from scaledmm.ops.description import Argument, Description

MOST_TOKENS = 512  # in one call. It bounds the memory of a long prompt, and the slots that a window needs
# Of each token. A call's sequences ascend, and the tokens of each are at consecutive positions.
PLACES = {"positions": Argument(I64, (None,)), "sequences": Argument(I64, (None,))}
ATTENDING = ("scaledmm.attend", "scaledmm.attend_with_biases", "scaledmm.store_source", "scaledmm.cross_attend")
# By operator, the parameters that are its cache.
CACHES = {
    **dict.fromkeys(ATTENDING, ("keys", "values")),
    "scaledmm.causal_convolution": ("history",),
    "scaledmm.delta_rule": ("matrices",),
    "scaledmm.recall": ("entries",),
    "scaledmm.index_scores": ("entries",),
}


@dataclass(frozen=True)
class Cached(Description):
    """Its kernel lays out the cache as `Kernel.state`, which holds any bits until they are written."""

    rows: int  # how many sequences the cache holds
    context: int  # the most tokens in one sequence

    @property
    def stores(self) -> bool:
        return True

    @property
    def reads(self) -> bool:
        return True

    @property
    def for_layout(self) -> Cached:
        """Ops may share a cache only if they agree on this."""
        return self

    @property
    def rewind(self) -> int:
        """How many of its last tokens a sequence can take back, and still continue."""
        return 0


@dataclass(frozen=True)
class Windowed(Cached):
    """A token reads the last `window` positions, its own included. Position p lies in slot `p % slots`."""

    window: int

    @property
    def slots(self) -> int:
        return slots_for(self.context, self.window)

    @property
    def rewind(self) -> int:
        return rewind_for(self.context, self.window)


def slots_for(context: int, window: int) -> int:
    """A call stores all its tokens before the first of them reads its window."""
    return min(context, window - 1 + MOST_TOKENS)


def rewind_for(context: int, window: int) -> int:
    return context if slots_for(context, window) == context else MOST_TOKENS
