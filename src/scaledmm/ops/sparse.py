"""The descriptions of the two ops of sparse attention. One scores what a sequence holds, and one fetches a choice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import F32, I64, DType
from scaledmm.ops.cached import PLACES, Windowed, slots_for
from scaledmm.ops.description import Argument


@dataclass(frozen=True)
class Entries(Windowed):
    """Each `stride` tokens of a sequence have one entry, which the last of them gives. The cache rounds it.

    A token sees the entries that are complete with it. Only entries of single tokens may have a window.
    """

    stride: int
    cache_dtype: DType

    @property
    def slots(self) -> int:
        return entry_slots(self.context, self.window, self.stride)

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rows", "context", "window", "stride")} | {
            "cache": self.cache_dtype.name
        }


@dataclass(frozen=True)
class Recall(Entries):
    """Gives each token the entries whose numbers it wants, group by group, and zeros for those that it does not see."""

    groups: int
    width: int
    count: int

    @property
    def arguments(self) -> dict[str, Argument]:
        wanted = Argument(I64, (None, self.groups, self.count))
        return {"entry": Argument(F32, (None, self.groups, self.width)), "wanted": wanted, **PLACES}


@dataclass(frozen=True)
class IndexScores(Entries):
    """An entry's score is the sum, over a group's heads, of `weight * relu(query @ entry)`, or -inf if it is unseen."""

    groups: int
    heads: int
    width: int

    @property
    def entries(self) -> int:
        return self.context // self.stride

    @property
    def arguments(self) -> dict[str, Argument]:
        return {
            "entry": Argument(F32, (None, self.width)),
            "query": Argument(F32, (None, self.groups, self.heads, self.width)),
            "weights": Argument(F32, (None, self.groups, self.heads)),
            **PLACES,
        }


def entry_slots(context: int, window: int, stride: int) -> int:
    """With a stride, the tokens that complete no entry write to one more slot, which nothing reads."""
    return slots_for(context, window) if stride == 1 else context // stride + 1
