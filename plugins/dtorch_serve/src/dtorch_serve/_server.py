"""Running the app under uvicorn."""

from __future__ import annotations

import gc
import signal
import socket

import click
import uvicorn
from fastapi import FastAPI

# Clients must drop an idle connection first, or a request may be lost as it closes. Many wait 5 to 90 s.
_IDLE_SECONDS = 120


def run(app: FastAPI, listener: socket.socket, drain: int, title: str) -> None:
    """Serve until a signal. Then take no more connections, and give the open requests `drain` seconds."""
    # An access log would hold query strings, where a client may put a prompt or its key.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
        lifespan="off",
        timeout_graceful_shutdown=drain,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained. By default, that would not stop the workers.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    gc.freeze()  # one pass of the collector over the model and its recordings takes dozens of tokens' time
    host, port = listener.getsockname()[:2]
    click.echo(f"Serving {title} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", err=True)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
        gc.unfreeze()
