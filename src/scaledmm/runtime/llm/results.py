"""What generating gives: a stream of tokens or of text, or the record of a batch."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from scaledmm.runtime.llm.continuation import Continuation
from scaledmm.runtime.llm.requests import FinishReason
from scaledmm.runtime.llm.scheduler import Scheduler

if TYPE_CHECKING:
    from scaledmm.runtime.llm.text.detokenizer import Detokenizer

_Item = TypeVar("_Item")
_MOST_UNREAD = 16  # tokens. It bounds what a stream that was left costs the calls after it


@dataclass(frozen=True)
class Generated:
    """The tensors are torch's or NumPy's, as the prompt was. Padding has a log-probability of 0."""

    sequences: Any  # [batch, tokens]
    finish_reasons: list[FinishReason | None]
    logprobs: Any  # [batch, new tokens]
    top_logprobs: list[list[dict[int, float]]]  # for each row's new tokens, by token id, the likeliest first


class Stream(Iterator[_Item]):
    """It starts when it is first read, and ends when it is closed or dropped."""

    def __init__(self, request: Continuation, items: Generator[_Item, None, None]) -> None:
        self._request, self._items = request, items
        request.most_unread = _MOST_UNREAD

    def __next__(self) -> _Item:
        return next(self._items)

    def close(self) -> None:
        self._items.close()
        if self.finish_reason is None:  # also if it had ended ahead of its reader
            self._request.finish_reason = "cancelled"

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the text ended, once it has."""
        reason = self._request.finish_reason
        return reason if reason == "cancelled" or self._request.read == len(self._request.tokens) else None

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        ids: list[int] = self._request.tokens[: self._request.read].tolist()
        return ids

    @property
    def logprobs(self) -> list[float]:
        """Of those tokens, if `top_logprobs` was given."""
        return [each.chosen for each in self._request.logprobs[: self._request.read]]

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        return [each.top for each in self._request.logprobs[: self._request.read]]


def tokens(scheduler: Scheduler, request: Continuation) -> Generator[int, None, None]:
    with scheduler.submitted([request]):
        yield from read(scheduler, request)


def read(scheduler: Scheduler, request: Continuation) -> Iterator[int]:
    """The tokens of a request that has been submitted."""
    while True:
        scheduler.run_until(request.has_news)
        if (token := request.next_token()) is None:
            return
        yield token


def text(request: Continuation, tokens: Iterator[int], detokenizer: Detokenizer) -> Generator[str, None, None]:
    """Without the stop token."""
    for token in tokens:
        if token not in request.generation.stop_tokens and (piece := detokenizer.push(token)):
            yield piece
    if piece := detokenizer.flush():
        yield piece
