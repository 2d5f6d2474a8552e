"""The conversation of `dtorch chat`. The engine's cache keeps the earlier turns."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

import dtorch_core as dt
import dtorch_models as dm
from dtorch_serve._prompts import chat_prompt


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # it gives `input` editing and a history
        click.echo("Ctrl-C ends an answer, /reset starts anew, and /exit or Ctrl-D leaves.", err=True)
    with suppress(EOFError):
        while (line := input("> " * interactive).strip()).lower() not in ("/exit", "/quit"):
            if line:
                yield line.encode(errors="replace").decode()


def _answer(reply: dm.Reply) -> str:
    """Print a reply as it comes, until its end or Ctrl-C, and return what was printed."""
    pieces = []
    try:
        for token in reply:
            pieces.append(token.text)
            print(token.text, end="", flush=True)
    except KeyboardInterrupt:
        reply.cancel()
    print(flush=True)
    return "".join(pieces)


def converse(engine: dm.Engine, system: str | None, most: int | None, sampling: dict[str, Any]) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []
    for line in _lines():
        if line.lower() == "/reset":
            turns = []
            continue
        kept = [*turns, {"role": "user", "content": line}]
        room = min(most or engine.context, engine.context // 4)
        while len(ids := chat_prompt(engine.tokenizer, opening + kept)) + room > engine.context and kept[1:]:
            kept = kept[2:]
        try:
            limit = most and max(min(most, engine.context - len(ids)), 1)
            reply = engine.submit(ids, max_tokens=limit, **sampling)
        except dt.InputError as error:
            click.echo(f"Error: {error}", err=True)
            continue
        if len(kept) <= len(turns):
            click.echo("(The context is full, so the oldest turns are left out.)", err=True)
        turns = [*kept, {"role": "assistant", "content": _answer(reply)}]
