"""Memory that worker processes share with their parent, however they are started."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any


class SharedMemory:
    """A mapped file that a forked child inherits and a spawned child receives by descriptor.

    The file has no name, so even `kill -9` leaves nothing behind. Pickled for any other purpose
    than starting a process, it becomes a copy.
    """

    def __init__(self, descriptor: int, *, writable: bool) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self.view = memoryview(mmap.mmap(descriptor, 0, access=access))

    @classmethod
    def allocate(cls, size: int) -> SharedMemory:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("torchbucket")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, size)
        return cls(descriptor, writable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        if is_spawning():
            return _attach, (DupFd(self.descriptor), not self.view.readonly)
        return _copy_of, (bytes(self.view),)


def is_spawning() -> bool:
    """Tell whether what is being pickled goes to a process that is being started."""
    return get_spawning_popen() is not None


def _attach(handle: Any, writable: bool) -> SharedMemory:
    return SharedMemory(handle.detach(), writable=writable)


def _copy_of(data: bytes) -> SharedMemory:
    memory = SharedMemory.allocate(len(data))
    memory.view[:] = data
    return memory
