"""The two forms of a generated reply: one document, or a stream of events."""

from __future__ import annotations

import abc
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, ClassVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from scaledmm.serving.choices import Choice, Decoding, Piece, Pieces, usage
from scaledmm.serving.failures import Refusal, json_response
from scaledmm.serving.protocol import Generating

Document = dict[str, Any]


class Reply(abc.ABC):
    """Making one checks the request and tokenises it, which takes a while."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generating, choices: Sequence[Choice], prompt_tokens: int) -> None:
        self._is_streamed, self._streams_usage = body.stream, body.stream_options.include_usage
        self._choices, self._prompt_tokens = choices, prompt_tokens

    @abc.abstractmethod
    def chunks(self, choice: Choice, piece: Piece) -> list[Document]:
        """The piece, as the entries of a stream's `choices`."""

    @abc.abstractmethod
    def joined(self, chunks: list[Document]) -> Document:
        """All of a choice's chunks, as its entry of a whole reply's."""

    async def response(self, decoding: Decoding, model: str) -> Response:
        head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        pieces = decoding.pieces(self._choices, self._prompt_tokens)
        if self._is_streamed:
            return _EventStream(self._events({**head, "object": self.chunk_object}, pieces))
        chunks: list[list[Document]] = [[] for _ in self._choices]
        async with contextlib.aclosing(pieces):
            async for choice, news in pieces:
                chunks[choice.index] += (chunk for piece in news for chunk in self.chunks(choice, piece))
        choices, counts = list(map(self.joined, chunks)), usage(self._choices, self._prompt_tokens)
        return json_response({**head, "object": self.whole_object, "choices": choices, "usage": counts})

    async def _events(self, head: Document, pieces: Pieces) -> AsyncGenerator[str, None]:
        try:
            async with contextlib.aclosing(pieces):
                async for choice, news in pieces:
                    if chunks := [chunk for piece in news for chunk in self.chunks(choice, piece)]:
                        yield "".join(_event({**head, "choices": [chunk]}) for chunk in chunks)
            if self._streams_usage:
                yield _event({**head, "choices": [], "usage": usage(self._choices, self._prompt_tokens)})
        except Exception as error:
            yield _event(Refusal.of(error).document)
        yield "data: [DONE]\n\n"


def _event(document: Document) -> str:
    return f"data: {json.dumps(document, allow_nan=False)}\n\n"


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=unbuffered, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette would leave the events open if it were cancelled while it sends."""
        async with contextlib.aclosing(self._events):
            await self.stream_response(send)
