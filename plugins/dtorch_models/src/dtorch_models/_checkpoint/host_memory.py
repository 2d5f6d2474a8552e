"""Giving back the memory of tensors that have passed through the controller, to or from a file."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

import torch

_PAGE_OUT = 21  # Linux's MADV_PAGEOUT. It loses nothing: a page that is used again is read again
_TRIM_BYTES = 32 << 20
_untrimmed = 0


def note_passed(count: int) -> None:
    """Trim the heap once in so many bytes. Small objects split glibc's freed blocks, which then pile up."""
    global _untrimmed
    _untrimmed += count
    if _untrimmed >= _TRIM_BYTES:
        _untrimmed = 0
        with suppress(AttributeError, OSError, TypeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


class MappedFiles:
    """The files that this process has mapped when it is first asked. Only Linux tells."""

    @cached_property
    def _spans(self) -> list[range]:
        spans = []
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, access, _, _, inode, *_ = line.split()
                if int(inode) and access.endswith(b"p"):
                    spans.append(range(*(int(end, 16) for end in span.split(b"-"))))
        return spans

    def holds(self, x: object) -> TypeGuard[torch.Tensor]:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(x, torch.Tensor):
            return False
        if not x.is_cpu or x.layout != torch.strided or x.untyped_storage().resizable():
            return False
        address = x.data_ptr()
        return any(address in span for span in self._spans)

    def release(self, x: object) -> None:
        """Drop a mapped tensor's pages from memory. Any other value is left alone."""
        if self.holds(x):
            start = x.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            length = x.data_ptr() + x.nbytes - start
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _PAGE_OUT)
            note_passed(x.nbytes)
