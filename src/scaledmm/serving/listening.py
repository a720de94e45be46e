"""Runs the app on a socket, until a signal ends it."""

from __future__ import annotations

import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from scaledmm.errors import InputError
from scaledmm.serving import limits
from scaledmm.serving.access import address_of


def bound(host: str, port: int, has_key: bool) -> socket.socket:
    """It does not listen yet. So a port that is taken shows before a compile, and nobody waits on it meanwhile."""
    if not 0 <= port < 1 << 16:
        raise InputError(f"the port is {port}; it must be from 0 to 65535")
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not has_key and not getattr(address_of(str(address[0])), "is_loopback", False):
            raise InputError(f"other machines can reach {address[0]}, so it needs an API key; set SCALEDMM_API_KEY")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # a client that stopped reading would hold its request, and a shutdown, for ever
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.UNREAD_SECONDS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot listen on {host}, port {port}: {reason}; choose another --host or --port") from None
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """At SIGTERM or Ctrl-C it takes no new request, and lets those that it has finish."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, ws="none")
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again at the end, which would not exit with 0
    uvicorn.Server(config).run([listener])
