"""Large buffers for parts and ranges."""

from __future__ import annotations

import contextlib
import mmap


def allocate(size: int) -> memoryview:
    """Memory that costs nothing until it is touched, and goes straight back when it is dropped."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= 4 << 20:
        # Page faults cost more than copying; huge pages need 512 times fewer.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
