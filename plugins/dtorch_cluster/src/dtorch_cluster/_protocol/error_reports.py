"""A kernel's error as bytes, which pass to peers and to the controller.

A report is JSON and not a pickle, since gloo and NCCL do not authenticate peers.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from functools import reduce
from typing import TypedDict

import dtorch_core as dt
from dtorch_core import extend

_MAX_KNOWN_ERRORS = 1024


class _Report(TypedDict):
    """`key` is the same on all devices that fail in one node. The last three describe the error's cause."""

    key: str
    message: str
    classes: list[tuple[str, str]]
    args: tuple[int | str, ...]
    notes: list[str]


def _encode(key: str, error: dt.WorkerError, max_chars: int = 20_000) -> bytes:
    cause = error.__cause__ or error
    plain = all(type(each) in (int, bool, str) and len(str(each)) < max_chars for each in cause.args)
    fields = _Report(
        key=key[:max_chars],
        message=str(error)[:max_chars],
        classes=[(cls.__module__, cls.__qualname__) for cls in type(cause).__mro__],
        args=cause.args[:8] if plain else (str(cause)[:max_chars],),
        notes=[str(note)[-max_chars:] for note in getattr(cause, "__notes__", [])[-4:]],
    )
    report = json.dumps(fields).encode()
    return report if len(report) <= extend.Communicator.error_bytes else _encode(key, error, max_chars // 2)


def attach_report(key: str, error: dt.WorkerError) -> bytes:
    """Encode an error, and keep the report on it. The controller makes one error of all reports of a key."""
    report = vars(error)["report"] = _encode(key, error)
    return report


def report_of(error: dt.WorkerError) -> bytes:
    """The report that is attached to an error, or else a new one."""
    attached: bytes | None = vars(error).get("report")
    return attached or _encode(str(error), error)


def peer_error(report: bytes) -> dt.WorkerError:
    """An error that carries a peer's report. A worker passes it on without decoding it."""
    error = dt.WorkerError("a peer's kernel failed")
    vars(error)["report"] = report
    return error


def _cause(fields: _Report) -> BaseException | None:
    """An exception of the nearest class that is loaded here. Nothing is imported, and no `__init__` runs."""
    for module, name in fields["classes"]:
        with suppress(KeyError, TypeError):
            cls: object = reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])
            if isinstance(cls, type) and issubclass(cls, BaseException):
                for base in cls.__mro__:
                    if base.__module__ == "builtins" and issubclass(base, BaseException):
                        cause: BaseException = base.__new__(cls)
                        cause.args, cause.__notes__ = tuple(fields["args"]), list(map(str, fields["notes"]))
                        return cause
    return None


class ErrorLog:
    """Turns the workers' reports into the errors that the executor `threads` would raise."""

    def __init__(self) -> None:
        self._known: dict[str, dt.WorkerError] = {}
        self._unseen = extend.Communicator()

    def decode(self, report: bytes) -> dt.WorkerError:
        """The error to deliver to a future. Reports of one failure give one error."""
        try:
            fields: _Report = json.loads(report)
            key, error = str(fields["key"]), extend.worker_error(str(fields["message"]), _cause(fields))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return dt.WorkerError("a kernel failed on a worker, whose report is malformed")
        if len(self._known) >= _MAX_KNOWN_ERRORS:
            self._known = dict(list(self._known.items())[_MAX_KNOWN_ERRORS // 2 :])
        return self._known.setdefault(key, error)

    def add(self, report: bytes) -> None:
        """Record a failure that a worker has reported."""
        error = self.decode(report)
        self._unseen.keep(id(error), error)

    def raise_unseen(self) -> None:
        """Raise the first recorded failure that no read has raised."""
        self._unseen.raise_unseen()
