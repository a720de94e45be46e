"""Errors in the protocol's form. None of them is logged with its message, which could quote a prompt."""

from __future__ import annotations

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from scaledmm.errors import Error, InputError

_log = logging.getLogger("scaledmm.serving")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.document = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(str(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a request failed with %s\n%s", type(error).__name__, frames)
        return cls(str(error) if isinstance(error, Error) else "an internal error; the server's log shows where", 500)

    def response(self) -> Response:
        return json_response(self.document, self.status, _HEADERS.get(self.status))


def json_response(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half of a surrogate pair."""
    return Response(json.dumps(document, allow_nan=False), status, headers, "application/json")
