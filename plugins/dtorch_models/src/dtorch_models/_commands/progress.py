"""Saying on stderr what a long `dtorch plan` is doing."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_SECONDS = 4.0


@contextmanager
def progress(status: Callable[[], str]) -> Iterator[None]:
    """Print `status()` every few seconds, so a quick run prints nothing."""
    done, start = threading.Event(), time.monotonic()

    def tell() -> None:
        while not done.wait(_SECONDS):
            click.echo(f"{time.monotonic() - start:3.0f} s: {status()}", err=True)

    thread = threading.Thread(target=tell, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
