"""Errors in OpenAI's form."""

from __future__ import annotations

import json
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """What the client is told. It is never logged, so it may quote the request."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, _HEADERS.get(self.status), "application/json")
