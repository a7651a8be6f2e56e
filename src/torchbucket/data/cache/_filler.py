"""Adding to a cache in batches, until it has no more room."""

from __future__ import annotations

import os
import resource
import shutil
import warnings
from typing import Any

import lmdb

from torchbucket._counters import is_first_notice
from torchbucket._util.progress import format_bytes, say
from torchbucket.data.cache._database import RECORD, Database
from torchbucket.data.cache._folder import cache_files
from torchbucket.data.cache._reclaiming import KnownSources, reclaim

_MOST_PENDING = 64 << 20
_MOST_SPARE = 256
_MOST_LEFT_FREE = 10 << 30
_SLACK = 1 << 20  # for LMDB's own pages and its lock file


class Filler:
    def __init__(
        self,
        database: Database,
        known: KnownSources,
        max_bytes: int | None,
        min_free_bytes: int | None,
    ) -> None:
        self._database, self._known, self._view = database, known, known.view
        self._max_bytes, self._min_free_bytes = max_bytes, min_free_bytes
        self._folder = os.path.dirname(database.path)
        self._others: list[str] | None = None
        self._pending: dict[bytes, bytes | bytearray] = {}
        self._spare: dict[bytes, bytes] = {}
        self._pending_bytes = 0
        self._has_estimated = False
        self.is_stopped = not database.is_writable

    def __reduce__(self) -> tuple[Any, ...]:
        return Filler, (self._database, self._known, self._max_bytes, self._min_free_bytes)

    def add(self, key: bytes, value: bytes | bytearray) -> None:
        self._pending[key] = value
        self._pending_bytes += len(value)
        if self._pending_bytes >= _MOST_PENDING:
            self.flush()

    def add_spare(self, key: bytes, value: bytes) -> None:
        """An entry that only saves time later. It is written with others, if there is room."""
        if not self.is_stopped:
            self._spare[key] = value
            if len(self._spare) >= _MOST_SPARE:
                if self._pending or not self._shortage(_SLACK):
                    self.flush()
                self._spare.clear()

    def flush(self) -> None:
        entries, self._pending_bytes = self._pending | self._spare, 0
        self._pending, self._spare = {}, {}
        if not entries or self.is_stopped:
            return
        self._estimate([len(value) for key, value in entries.items() if key.startswith(RECORD)])
        growth = sum(len(key) + len(value) for key, value in entries.items())
        if self._shortage(growth):
            reclaim(self._folder, self._database.path, self._known, lambda: self._shortage(growth))
            if shortage := self._shortage(growth):
                return self._stop(shortage)
        try:
            if not self._database.write(entries, self._limit()):
                self._stop(f"it has reached max_bytes={self._max_bytes:,}")
        except lmdb.Error as error:  # a quota, a disk that others have just filled, or the map
            self._stop(why_unwritable(self._database.path, growth) or f"writing failed ({error})")

    def _shortage(self, growth: int) -> str:
        """Why the cache may not grow by so many bytes, if it may not."""
        disk, reserve = shutil.disk_usage(self._folder), self._min_free_bytes
        if reserve is None:
            reserve = min(_MOST_LEFT_FREE, disk.total // 10)
        if disk.free < growth + _SLACK:
            return "the disk is full"
        if disk.free - growth < reserve:
            return f"less than {format_bytes(reserve)} is free on the disk (min_free_bytes)"
        limit, environment = self._limit(), self._database.environment
        if limit is not None and environment and environment.size() + growth > limit:
            return f"it has reached max_bytes={self._max_bytes:,}"
        return ""

    def _limit(self) -> int | None:
        if self._max_bytes is None:
            return None
        if self._others is None:
            self._others = [p for p in cache_files(self._folder) if p != self._database.path]
        return self._max_bytes - sum(os.path.getsize(p) for p in self._others if os.path.exists(p))

    def _estimate(self, sizes: list[int]) -> None:
        if sizes and not self._has_estimated:
            self._has_estimated = True
            if is_first_notice(f"size of {self._database.path} {self._view.id}"):
                total = format_bytes(sum(sizes) / len(sizes) * self._view.length)
                say(f"Caching {self._view.name} in {self._folder}: about {total} when complete")

    def _stop(self, reason: str) -> None:
        self.is_stopped = True
        if is_first_notice(f"end of {self._database.path} {self._view.id}"):
            warnings.warn(
                f"the cache in {self._folder} takes no more samples, as {reason}; the rest is read "
                f"from the source. `torchbucket cache {self._folder}` shows what takes the space",
                stacklevel=2,
            )


def is_full(folder: str, growth: int = 0) -> bool:
    return os.path.isdir(folder) and shutil.disk_usage(folder).free < growth + _SLACK


def why_unwritable(path: str, growth: int = 0) -> str:
    """LMDB reports a short write as an I/O error, whatever its cause."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    size = os.path.getsize(path) if os.path.exists(path) else 0
    if 0 <= limit < size + growth + _SLACK:
        return f"files here are limited to {format_bytes(limit)} (ulimit -f)"
    return "the disk is full" * is_full(os.path.dirname(path), growth)
