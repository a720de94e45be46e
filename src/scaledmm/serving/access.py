"""Who may use the server."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from scaledmm.errors import InputError
from scaledmm.serving.failures import Refusal


class Access:
    def __init__(self, api_key: str | None, allowed_hosts: Iterable[str]) -> None:
        if api_key is not None and not (api_key and api_key.isascii() and api_key.split() == [api_key]):
            raise InputError("the API key must be ASCII text without spaces, and not empty")
        self._key = api_key
        self._hosts = {"localhost", *map(_name, [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)}

    def check(self, scope: Scope, needs_key: bool) -> None:
        """A web page can reach the loopback address too: from its own origin, or by a name that it points there."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        address = address_of(_name(host))
        if not (_name(host) in self._hosts - {""} or (address and (address.is_loopback or self._key))):
            message = f"this server does not answer to the host {host!r:.80}; start it with --allow-host for that name"
            raise Refusal(message, 403, code="host_not_allowed")
        if "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            raise Refusal("this server answers no page of another origin; call it from a program", 403)
        if self._key is None:
            client = address_of((scope.get("client") or [""])[0])
            if client and not client.is_loopback:
                raise Refusal("this server has no API key, so it answers only its own machine; give it a key", 403)
        elif needs_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._key.encode()):
                raise Refusal("send the server's API key as `Authorization: Bearer KEY`", 401, code="invalid_api_key")


def address_of(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _name(host: str) -> str:
    """Without its port."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
