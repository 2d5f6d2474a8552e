"""The routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Iterable

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import dtorch_core as dt
import dtorch_models as dm
from dtorch_serve._addresses import check_api_key, check_origin, host_name
from dtorch_serve._errors import ApiError
from dtorch_serve._exchange import Exchange
from dtorch_serve._guard import Guard
from dtorch_serve._metrics import Metrics
from dtorch_serve._requests import ChatCompletion, Completion, Generation
from dtorch_serve._responses import Answer, ChatAnswer, Json

_BODY_SECONDS = 60
_ROUTES = "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"


async def _read_body(request: Request, most: int) -> bytes:
    too_large = ApiError(413, f"The body has over {most} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(body)


def create_app(
    engine: dm.Engine,
    name: str,
    *,
    api_key: str | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    max_body: int = 1 << 20,
) -> FastAPI:
    """The ASGI app of `dtorch serve`, for a server of your own.

    Args:
        engine: An engine with a tokenizer. The app does not close it.
        name: The model's name in the API.
        api_key: The key that clients must send. Without one, the app answers only on loopback.
        hosts: The names by which clients may call it, besides `localhost` and its own address.
        origins: The sites whose pages may call it, such as `https://example.com`.
        max_body: The most bytes in a request's body.
    """
    if engine.tokenizer is None:
        raise dt.InputError("the app needs an Engine with a tokenizer")
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(engine)
    origins = list(map(check_origin, [origins] if isinstance(origins, str) else origins))
    names = set(map(host_name, [hosts] if isinstance(hosts, str) else hosts))
    key = None if api_key is None else check_api_key(api_key)
    app.add_middleware(
        CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    app.add_middleware(Guard, key, names, origins, metrics.respond)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dtorch"}
    watchers: set[asyncio.Task[None]] = set()  # the event loop keeps no task alive

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        if not isinstance(error, ApiError):  # no route takes it, as when a base URL lacks /v1
            error = ApiError(error.status_code, f"{error.detail}. This server answers {_ROUTES}.")
        return metrics.respond(error)

    async def generate(request: Request, kind: type[Generation], form: type[Answer]) -> Response:
        body = await run_in_threadpool(kind.parse, await _read_body(request, max_body))
        await model(name if body.model is None else body.model)
        exchange = Exchange(engine, metrics.first_token.observe)
        await run_in_threadpool(exchange.submit, body)
        watchers.add(watcher := asyncio.create_task(exchange.watch(request)))
        watcher.add_done_callback(watchers.discard)
        answer = form(name, engine.tokenizer, exchange.replies, body.n)
        if body.stream:
            events = exchange.stream(answer, body.stream_options.include_usage)
            return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        await exchange.finish()
        return Response(json.dumps(await run_in_threadpool(answer.whole)), media_type="application/json")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion, Answer)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatCompletion, ChatAnswer)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name)]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Json:
        if wanted != name:
            raise ApiError(404, f"This server has only the model {name!r}.", "model_not_found", "model")
        return card | {"max_model_len": engine.context}

    @app.get("/health")
    async def health() -> Json:
        if not await asyncio.to_thread(engine.is_healthy):
            raise ApiError(503, "The model's devices have stopped.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
