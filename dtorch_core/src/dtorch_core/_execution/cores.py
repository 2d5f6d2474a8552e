"""Sharing the machine's cores between the workers of CPU devices."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import torch


def _on_new_thread(function: Callable[[], object]) -> None:
    thread = threading.Thread(target=function)
    with suppress(RuntimeError):  # no thread can start while the interpreter exits
        thread.start()
        thread.join()


class Cores:
    """The cores of this process, as they were when the runtime started."""

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self._allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._lock = threading.Lock()

    def use_threads(self, count: int) -> None:
        """Set the calling worker's intra-op threads.

        torch makes that the default for the user's future threads too, so other threads read and restore it.
        """
        default: list[int] = []
        with self._lock:
            _on_new_thread(lambda: default.append(torch.get_num_threads()))
            torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
            torch.set_num_threads(count)
            _on_new_thread(lambda: torch.set_num_threads(default[0]))

    def use_share(self, position: int, count: int) -> bool:
        """Pin the calling worker to its part of the cores. Returns whether workers outnumber cores.

        Unpinned, Linux often wakes a thread on the core of its waker.
        """
        self.use_threads(max(1, self._threads // count))
        total = len(self._allowed)
        own = self._allowed[position * total // count : (position + 1) * total // count]
        with suppress(OSError):  # the process may have lost cores since
            if total:
                os.sched_setaffinity(0, own if count <= total else self._allowed)
        return count > (total or os.cpu_count() or 1)
