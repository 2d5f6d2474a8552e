"""What a request must pass before any of its body is read."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dtorch_serve._addresses import host_name, ip_address
from dtorch_serve._errors import ApiError


@dataclass
class Guard:
    """ASGI middleware. Without the checks of Host and Origin, any web page could call loopback."""

    app: ASGIApp
    api_key: str | None = field(repr=False)
    hosts: Collection[str | None]
    origins: Collection[str]
    respond: Callable[[ApiError], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self.respond(refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, own = Headers(scope=scope), ip_address((scope.get("server") or [""])[0])
        if self.api_key is None and own is not None and not own.is_loopback:
            return ApiError(403, "Without an API key, this server answers only on loopback.", "no_api_key")
        host = host_name(headers.get("host", ""))
        address = ip_address(host or "")
        is_own = host == "localhost" or (address is not None and (address.is_loopback or address == own))
        if host is None or not (is_own or host in self.hosts):
            return ApiError(403, "The Host header is not this server's. See --allow-host.", "foreign_host")
        if not all(origin.lower() in self.origins for origin in headers.getlist("origin")):
            return ApiError(403, "Pages of this Origin may not call. See --allow-origin.", "foreign_origin")
        # A browser sends no key when it asks whether it may call, and a load balancer has none.
        if self.api_key is None or scope["method"] == "OPTIONS" or scope["path"] == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
            return ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        return None
