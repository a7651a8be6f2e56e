"""Chunks that can be read only one after another, as those of a compressed file."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from torchbucket._errors import DataError
from torchbucket.data.loading._waiting import wait_for_store
from torchbucket.data.manifest._compression import Unpacked
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._windows import SMALLEST_WINDOW, Windows, count_lanes, window_bytes
from torchbucket.storage import Future, ObjectInfo, Store

Pick = Callable[[int], Any]  # from the number of a row in the manifest to a new copy of that row

_SMALLEST_REQUEST, _LARGEST_REQUEST = 256 << 10, 1 << 20


class Strand(Protocol):
    def read(self, rows: range) -> Pick:
        """These must come after the rows that were read before."""

    def close(self) -> None: ...


def joined(picks: list[Pick], manifest: Manifest, first: int) -> Pick:
    """One for the chunks from `first` on, which have one each."""
    chunk_of = manifest.chunk_of
    return picks[0] if len(picks) == 1 else lambda row: picks[chunk_of(row) - first](row)


class RangeAhead:
    """A range of an object that is read in order, with `ahead` bytes on their way.

    A `Reader` would take half of the memory budget, and hundreds of these are open at once.
    """

    def __init__(self, store: Store, info: ObjectInfo, start: int, stop: int, ahead: int) -> None:
        self._store, self._info, self._asked, self._stop = store, info, start, stop
        self._step = min(max(ahead // 2, _SMALLEST_REQUEST), _LARGEST_REQUEST)
        self._most = 1 if store.is_local else max(2, ahead // self._step)
        self._futures: deque[Future[bytes]] = deque()
        self._data, self._at = b"", 0
        self._ask()

    def read(self, most: int) -> bytes:
        """Some of the next bytes; none at the end."""
        piece = self.peek(most)
        self._at += len(piece)
        return piece

    def peek(self, most: int) -> bytes:
        if self._at == len(self._data) and self._futures:
            self._data, self._at = wait_for_store(self._futures[0].result), 0
            self._futures.popleft()
            self._ask()
        return self._data[self._at : self._at + most]

    def close(self) -> None:
        while self._futures:
            self._futures.pop().cancel()

    def _ask(self) -> None:
        while self._asked < self._stop and len(self._futures) < self._most:
            start, self._asked = self._asked, min(self._stop, self._asked + self._step)
            self._futures.append(Future(self._store.read, self._info, start, self._asked).start())


class CompressedStrand:
    """`picker` takes a chunk's number and its bytes."""

    def __init__(
        self,
        store: Store,
        info: ObjectInfo,
        manifest: Manifest,
        object_: int,
        size: int,
        picker: Callable[[int, bytes], Pick],
    ) -> None:
        self._place, self._manifest, self._picker = (store, info, 0, info.size), manifest, picker
        self._ahead, self._compression = size // 2, manifest.columns["compressions"][object_]
        self._uri = store.uri(info.key)
        self._open()

    def read(self, rows: range) -> Pick:
        manifest = self._manifest
        chunks = range(manifest.chunk_of(rows[0]), manifest.chunk_of(rows[-1]) + 1)
        spans, found = list(map(manifest.range_of, chunks)), {}
        for start, stop in sorted(set(spans)):
            if start < self._file.tell():  # a sample's members may lie anywhere in a tar
                self.close()
                self._open()
            self._file.seek(start)
            found[start, stop] = self._file.read(stop - start)
            if self._file.tell() != stop:
                raise DataError(f"{self._uri} ends before byte {stop:,}, which its index has")
        picks = [self._picker(n, found[span]) for n, span in zip(chunks, spans, strict=True)]
        return joined(picks, manifest, chunks.start)

    def close(self) -> None:
        self._source.close()

    def _open(self) -> None:
        self._source = RangeAhead(*self._place, self._ahead)
        self._file = Unpacked(self._source.read, self._uri, self._compression)


def compressed_windows(manifest: Manifest) -> tuple[Windows, Any]:
    """In rows, with each one's bytes. No sample lies in two."""
    columns = {name: np.asarray(column) for name, column in manifest.columns.items()}
    sizes, objects = columns["lengths"] + 64, columns["objects"]
    ends = columns.get("row_ends", np.arange(1, len(sizes) + 1))
    if "file_ends" in columns:
        firsts = np.append(0, (ends := columns["file_ends"])[:-1])
        sizes, objects = np.add.reduceat(sizes, firsts), objects[firsts]
    are_first = np.append(True, objects[1:] != objects[:-1])
    starts = np.flatnonzero(are_first)
    held = int(manifest.metadata["held_bytes"])
    totals = np.add.reduceat(sizes, starts)
    are_long = totals.max() > SMALLEST_WINDOW
    lanes = count_lanes(totals, held + (3 << 20) if are_long else totals.max(), are_long=are_long)
    before = np.cumsum(sizes) - sizes
    numbers = (before - before[starts][np.cumsum(are_first) - 1]) // window_bytes(lanes, held)
    cuts = np.flatnonzero(are_first | (np.diff(numbers, prepend=0) != 0))
    windows = Windows(
        ends[np.append(cuts[1:], len(ends)) - 1], are_first[cuts], lanes, int(totals.sum())
    )
    return windows, np.add.reduceat(sizes, cuts)
