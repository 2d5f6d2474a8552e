"""Saving into a folder so that, whenever the process ends, a loader finds all old files or all new ones.

Files are written into a hidden folder. If the target does not exist, one rename makes it. Otherwise each name
that changes becomes a link through `current`, which points to `old`. One rename points that to the new files,
and they then take the links' places.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType

import dtorch_core as dt

_HIDDEN = ".dtorch-saving"
_in_progress: ContextVar[Mapping[Path, Path]] = ContextVar("dtorch_saves", default=MappingProxyType({}))

Stale = Callable[[Path, Path], Iterable[str]]
"""From a finished staging folder and its target to the target's files that must go."""


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_folders(*folders: Path) -> None:
    with suppress(OSError):  # not every system can flush a folder
        for folder in folders:
            _flush(folder)


def _files(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()]


def _flushed_files(staging: Path) -> list[Path]:
    files = _files(staging)
    for file in files:
        if not (staging / file).is_symlink():
            _flush(staging / file)
    _flush_folders(staging)
    return files


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Lock a folder, and tell whether that worked. The system frees the lock of a process that dies."""
    with ExitStack() as held:
        locked = False
        with suppress(ImportError, OSError):  # not every system can lock a folder
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child shares the descriptor
            locked = True
        yield locked


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _prepare_links(hidden: Path, staging: Path, folder: Path, names: Sequence[Path]) -> None:
    """Make all the links inside `hidden`, so that only renames are left, which need no room."""
    for name in names:
        target = folder / name
        if target.is_symlink():
            _with_parent(hidden / "old" / name).symlink_to(target.resolve())
        elif target.exists():
            os.link(target, _with_parent(hidden / "old" / name))
        route = os.path.relpath(hidden / "current" / name, target.parent.resolve())
        _with_parent(hidden / "links" / name).symlink_to(route)
    (hidden / "next").symlink_to(staging.relative_to(hidden), target_is_directory=True)
    (hidden / "current").symlink_to("old", target_is_directory=True)


def _clean_up(hidden: Path, folder: Path) -> None:
    """Put the files that `current` points to in the places of the links, and remove the hidden folder."""
    for side in (hidden / "old", *hidden.glob("new/*")):
        for name in _files(side):
            target, source = folder / name, hidden / "current" / name
            if target.is_symlink() and _HIDDEN in target.readlink().parts:
                if os.path.lexists(source):
                    os.replace(source, target)
                else:
                    target.unlink()
    _flush_folders(folder)
    shutil.rmtree(hidden, ignore_errors=True)


def _publish(hidden: Path, staging: Path, folder: Path, stale: Iterable[str]) -> None:
    files = _flushed_files(staging)
    gone = [name for name in map(Path, stale) if name not in files and os.path.lexists(folder / name)]
    try:
        _prepare_links(hidden, staging, folder, [*files, *gone])
    except OSError:  # a file system with no links. New names come first, and then the index that names them
        for name in sorted(files, key=lambda name: ((folder / name).exists(), name.suffix == ".json")):
            os.replace(staging / name, _with_parent(folder / name))
        for name in gone:
            (folder / name).unlink()
        return
    for name in (*files, *gone):
        os.replace(hidden / "links" / name, _with_parent(folder / name))
    _flush_folders(hidden, folder)
    os.replace(hidden / "next", hidden / "current")
    _flush_folders(hidden)


@contextmanager
def _replacing(folder: Path, name: str, stale: Stale) -> Iterator[Path]:
    hidden = folder / _HIDDEN
    with _locked(folder):
        _clean_up(hidden, folder)  # after a save that was killed
        try:
            (staging := hidden / "new" / name).mkdir(parents=True)
            yield staging
            _publish(hidden, staging, folder, stale(staging, folder))
        finally:
            _clean_up(hidden, folder)


@contextmanager
def _creating(folder: Path, name: str, stale: Stale, beside: Path) -> Iterator[Path]:
    for left in beside.glob(f"{_HIDDEN}-*/new"):
        with _locked(left.parent, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(left.parent, ignore_errors=True)
    hidden = Path(tempfile.mkdtemp(prefix=f"{_HIDDEN}-", dir=beside))
    with _locked(hidden):
        try:
            (staging := hidden / "new" / name).mkdir(parents=True)
            yield staging
            files = _flushed_files(staging)
            try:
                staging.rename(folder)
            except OSError:  # another save has made the folder meanwhile, or it is on another disk
                folder.mkdir(exist_ok=True)
                with _replacing(folder, name, stale) as inner:
                    for file in files:
                        shutil.move(staging / file, _with_parent(inner / file))
            _flush_folders(folder.parent)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def staged(
    target: str | os.PathLike[str], stale: Stale = lambda staging, folder: (), beside: Path | None = None
) -> Iterator[Path]:
    """A hidden folder of the same name to write into. Its files reach `target` only if the block ends well.

    Other files in `target` stay. A `target` that does not exist is staged in `beside`, or else in its parent.
    """
    folder, name = Path(target).resolve(), Path(os.path.abspath(target)).name or "model"
    if outer := _in_progress.get().get(folder):  # a save within a save, which must not wait for its lock
        yield outer
        return
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise dt.InputError(f"cannot save into {target}, which is not a folder")
    beside = beside or _with_parent(folder).parent
    saving = _replacing(folder, name, stale) if folder.exists() else _creating(folder, name, stale, beside)
    with saving as staging:
        token = _in_progress.set({**_in_progress.get(), folder: staging})
        try:
            yield staging
        finally:
            _in_progress.reset(token)
