"""Counts of work done, summed over a process and its workers.

Hot paths add to `local`, a plain object. `publish` moves what is new into a table that the whole
family of processes shares.
"""

from __future__ import annotations

import dataclasses
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchbucket._shared_memory import SharedMemory, is_spawning


@dataclasses.dataclass(slots=True)
class Counters:
    """Totals since the process started. Subtract an earlier reading to measure a stretch."""

    requests: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    retries: int = 0
    duplicate_requests: int = 0
    replaced_samples: int = 0
    store_wait_s: float = 0.0
    loader_wait_s: float = 0.0

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(getattr(self, name) - getattr(earlier, name) for name in _NAMES))


_NAMES = [field.name for field in dataclasses.fields(Counters)]
_NOTICES = 1024

local = Counters()
_published = Counters()
_table: SharedMemory | None = None
_lock = threading.RLock()


def counters() -> Counters:
    """Read the totals of this process and its DataLoader workers, which report after each batch."""
    publish()
    with _locked_table() as cells:
        return Counters(*(type(getattr(local, n))(cells[at]) for at, n in enumerate(_NAMES)))


def publish() -> None:
    if local == _published:
        return
    with _locked_table() as cells:
        for at, name in enumerate(_NAMES):
            value = getattr(local, name)
            cells[at] += value - getattr(_published, name)
            setattr(_published, name, value)


def is_first_notice(notice: str) -> bool:
    """Return True once in the whole family, so that workers do not each repeat a warning."""
    mark = 1 + int.from_bytes(hashlib.sha256(os.fsencode(notice)).digest()[:6], "big")
    with _locked_table() as cells:
        for at in range(len(_NAMES), len(cells)):
            if cells[at] in (0, mark):
                is_first, cells[at] = not cells[at], mark
                return is_first
    return True


class FamilyTie:
    """Held by a dataset, so that a spawned worker that unpickles it joins the parent's table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (_join, (_shared_table(),)) if is_spawning() else (FamilyTie, ())


def _join(table: SharedMemory) -> FamilyTie:
    global _table
    _table = table
    return FamilyTie()


def _shared_table() -> SharedMemory:
    global _table
    with _lock:
        if _table is None:
            _table = SharedMemory.allocate(8 * (len(_NAMES) + _NOTICES))
        return _table


@contextmanager
def _locked_table() -> Iterator[Any]:
    table = _shared_table()
    with _lock:
        fcntl.lockf(table.descriptor, fcntl.LOCK_EX)  # the kernel frees it if we are killed
        try:
            yield table.view.cast("d")
        finally:
            fcntl.lockf(table.descriptor, fcntl.LOCK_UN)


def _start_child() -> None:
    global _lock, _published
    _lock = threading.RLock()
    _published = dataclasses.replace(local)


os.register_at_fork(before=_shared_table, after_in_child=_start_child)
