"""The memory that a state is copied to, which a helper process maps too."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import torch
from torch import Tensor

from torchbucket._util.shared_memory import SharedMemory
from torchbucket.storage import Helper, allocate, populate

SMALLEST_SHARED = 32 << 20  # less is sent sooner than a helper starts
_STRETCH = 16 << 20


class Arena:
    """A nameless file in memory: /dev/shm's size does not limit it, and no kill leaves it behind.

    Attributes:
        helper: The process that uploads from it. None if the memory is small or not shared.
    """

    def __init__(self, may_share: bool) -> None:
        self._may_share, self.pid = may_share, os.getpid()
        self.view, self._address = memoryview(b""), 0
        self.helper: Helper | None = None
        self._memory: SharedMemory | None = None
        self._ready = self._pinned = range(0)
        self._release: weakref.finalize[Any, Any] | None = None

    def reserve(self, size: int) -> None:
        """Growing keeps its pages, and the room to spare costs nothing until it is used."""
        if size > len(self.view):
            self._unpin()
            size += size // 16 + (1 << 20)
            if self._memory:
                os.ftruncate(self._memory.descriptor, size)
                self._memory = SharedMemory(os.dup(self._memory.descriptor), writable=True)
            elif self._may_share and size >= SMALLEST_SHARED:
                with contextlib.suppress(OSError):  # as under `ulimit -f`
                    self._memory = SharedMemory.allocate(size)
            self.view, self._ready = self._memory.view if self._memory else allocate(size), range(0)
            self._address = self.bytes_at(range(1)).data_ptr()
        if self._memory and not (self.helper and self.helper.is_alive):
            self.helper = Helper(self._memory)
        if self._memory and self.helper:
            self.helper.memory = self._memory

    def make_ready(self, span: range, *, pin: bool) -> None:
        """Take the page faults of a span now, and lock it if GPUs are to copy into it."""
        if not (span.start in self._ready and span.stop <= self._ready.stop):
            populate(self.view[at : min(span.stop, at + _STRETCH)] for at in span[::_STRETCH])
            self._ready = span
        if pin and span and not (span.start in self._pinned and span.stop <= self._pinned.stop):
            self._unpin()
            self._pin(span)

    def bytes_at(self, span: range) -> Tensor:
        """A tensor over that memory, whose storage holds nothing else."""
        return torch.frombuffer(self.view[span.start : span.stop], dtype=torch.uint8)

    def span_of(self, data: Tensor) -> range | None:
        start = data.data_ptr() - self._address
        return range(start, start + len(data)) if 0 <= start <= len(self.view) - len(data) else None

    def _pin(self, span: range) -> None:
        runtime, address = torch.cuda.cudart(), self._address + span.start  # type: ignore[no-untyped-call]
        self._pinned, portable = span, 1
        if int(runtime.cudaHostRegister(address, len(span), portable)):
            with contextlib.suppress(RuntimeError):  # CUDA would report it with the next kernel
                torch.zeros(1, device="cuda")
        else:
            self._release = weakref.finalize(self, _unregister, address, self.view, self.pid)
            self._release.atexit = False

    def _unpin(self) -> None:
        self._pinned = range(0)
        if self._release:
            self._release()  # which does nothing a second time


def _unregister(address: int, view: memoryview, pid: int) -> None:
    """It holds `view`, so that the memory is still there."""
    if pid == os.getpid():
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
