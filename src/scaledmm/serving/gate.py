"""What every request goes through: access, limits, errors, and a watch for a client that goes away."""

from __future__ import annotations

import asyncio
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scaledmm.serving import limits
from scaledmm.serving.access import Access
from scaledmm.serving.failures import Refusal
from scaledmm.serving.metrics import Metrics

HEALTH = "/health"
_CLIENT_LEFT = 499  # nginx's status for it


class Gate:
    """ASGI middleware. It leaves the body in the request's state."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._access.check(scope, needs_key=scope["path"].removeprefix(scope.get("root_path", "")) != HEALTH)
            await (self._admit if scope["method"] == "POST" else self._app)(scope, receive, send_and_note)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = Refusal.of(error)
            if status is None:
                await refusal.response()(scope, receive, send_and_note)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.note_request(route, status or _CLIENT_LEFT, time.perf_counter() - start)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admitted >= limits.REQUESTS:
            raise Refusal(f"{limits.REQUESTS} requests are waiting already; try again soon", 429, code="queue_full")
        self._admitted += 1
        try:
            scope["state"] = {**scope.get("state", {}), "body": await _body(scope, receive)}
            await self._answer_until_the_client_leaves(scope, receive, send)
        finally:
            self._admitted -= 1

    async def _answer_until_the_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_answered = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        # After the body, all that a server receives is the end of the exchange.
        answering = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, send_and_note))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (is_answered or answering.done()):
                raise ClientDisconnect
            await answering
        finally:
            answering.cancel()
            leaving.cancel()


async def _body(scope: Scope, receive: Receive) -> bytes:
    too_large = Refusal(f"a request may have at most {limits.BODY_BYTES >> 20} MiB; send less at a time", 413)
    if int(Headers(scope=scope).get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in Request(scope, receive).stream():
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"the request's body did not arrive within {limits.BODY_SECONDS} seconds", 408) from None
    return bytes(body)
