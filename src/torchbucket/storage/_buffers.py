"""Large buffers for parts and ranges."""

from __future__ import annotations

import ctypes
import mmap

_HUGE_PAGE = 2 << 20
_libc = ctypes.PyDLL(None)


def allocate(size: int) -> memoryview:
    """Memory that costs nothing until it is touched, and goes straight back when it is dropped."""
    view = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    prefer_huge_pages(view)
    return view


def prefer_huge_pages(view: memoryview) -> None:
    """For memory about to be filled, whose page faults would cost more than the copy."""
    if len(view) >= 2 * _HUGE_PAGE and not view.readonly and hasattr(mmap, "MADV_HUGEPAGE"):
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        skipped = -address % mmap.PAGESIZE
        length = (len(view) - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        # Only advice, so a refusal does not matter.
        _libc.madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
