"""Large buffers for parts and ranges."""

from __future__ import annotations

import mmap


def allocate(size: int, *, will_be_filled: bool = False) -> memoryview:
    """Memory that goes straight back when it is dropped, and costs nothing until it is touched.

    If all of it will be, the pages are mapped in one go, which is cheaper than a fault for each.
    """
    populate = getattr(mmap, "MAP_POPULATE", 0) if will_be_filled else 0
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | populate))
