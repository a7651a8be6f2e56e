"""Reading rows from windows, which are fetched and decoded as wholes and then held.

A window is held while an announced batch wants it. After that it is spare, and goes once the spare
ones of this reader take too much memory.
"""

from __future__ import annotations

import contextlib
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchbucket import storage
from torchbucket._counters import is_first_notice
from torchbucket._errors import Error
from torchbucket.data.formats._format import Chunk
from torchbucket.data.formats._strands import Pick, Strand
from torchbucket.data.loading._read_ahead import Download, ReadAhead
from torchbucket.data.loading._waiting import wait_for_store
from torchbucket.storage import Future

if TYPE_CHECKING:
    from torchbucket.data.loading._fetch import Fetcher

_MOST_IDLE_STRANDS = 8
_REREADS_TO_WARN = 4


class _Wanted(Download):
    """An announced window. It has no future if it is held already, or comes from a strand."""

    __slots__ = ()

    @property
    def download(self) -> Download:
        return self


class HeldWindows:
    """Those of one dataset, for one reader."""

    def __init__(self, fetcher: Fetcher, reader: ReadAhead) -> None:
        assert fetcher.windows
        self._fetcher, self._format, self._manifest = fetcher, fetcher.format, fetcher.manifest
        windows, sizes = fetcher.windows
        self._ends, self._end_list, self._sizes = windows.ends, windows.ends.data, sizes.data
        self._firsts: Any = range(len(sizes) + 1)
        if not windows.are_first.all():
            self._firsts = np.append(np.flatnonzero(windows.are_first), len(sizes)).data
        self._most_open = 2 * windows.lanes + _MOST_IDLE_STRANDS
        self._wanted: dict[int, Any] = reader.tables[self]
        self._held: dict[int, Pick] = {}  # the latest last
        self._new_bytes = 0  # since spare windows were last looked for
        self._strands: dict[Strand, int] = {}  # the next window of each, the latest last
        self._reads: Counter[int] = Counter()

    def prefetch(self, rows: list[int], reader: ReadAhead) -> None:
        for number, count in Counter(self._ends.searchsorted(rows, "right").tolist()).items():
            if (wanted := self._wanted.get(number)) is None:
                wanted = self._wanted[number] = _Wanted()
                wanted.table, wanted.rows = self._wanted, [range(number, number + 1)]
                wanted.wanted, wanted.was_used, wanted.future = 0, False, None
                if number not in self._held:
                    self._start(number, wanted, reader)
            reader.expect(wanted, count)

    def take(self, rows: Sequence[int], at: int, reader: ReadAhead) -> list[Any]:
        """Row `rows[at]`, and those after it for as long as they are in the same window."""
        ends, stop = self._end_list, at + 1
        number = bisect_right(ends, rows[at])
        first, last = ends[number - 1] if number else 0, ends[number]
        while stop < len(rows) and first <= rows[stop] < last:
            stop += 1
        wanted = self._wanted.get(number)
        fetched = reader.wait_for(wanted, stop - at) if wanted else None
        try:
            if (pick := self._held.pop(number, None)) is None:
                self._make_room(number, reader)
                pick = self._read(number, fetched)
                if wanted:
                    reader.forget_bytes(wanted)
            self._held[number] = pick
            return list(map(pick, rows[at:stop]))
        except (Error, MemoryError):
            raise
        except Exception as error:
            chunk = self._fetcher.whole_chunk(self._manifest.chunk_of(rows[at]))
            raise self._format._not_decodable(chunk, error) from error

    def close(self) -> None:
        self._held.clear()
        while self._strands:
            self._strands.popitem()[0].close()

    def _rows_in(self, number: int) -> range:
        return range(self._end_list[number - 1] if number else 0, self._end_list[number])

    def _chunks_in(self, number: int) -> list[Chunk]:
        rows, chunk_of = self._rows_in(number), self._manifest.chunk_of
        return list(
            map(self._fetcher.whole_chunk, range(chunk_of(rows[0]), chunk_of(rows[-1]) + 1))
        )

    def _strand_of(self, number: int) -> range:
        after = bisect_right(self._firsts, number)
        return range(self._firsts[after - 1], self._firsts[after])

    def _comes_from_strand(self, number: int) -> bool:
        return "compressions" in self._manifest.columns or len(self._strand_of(number)) > 1

    def _start(self, number: int, wanted: Download, reader: ReadAhead) -> None:
        if self._comes_from_strand(number):
            self._strand_for(number)  # so that many wait for their first bytes together
        else:
            wanted.future = Future(self._format._fetch, chunks := self._chunks_in(number))
            size = self._manifest.columns["lengths"][chunks[0].number]
            reader.window.add(wanted.future, size, chunks[0].store.budget)

    def _strand_for(self, number: int) -> Strand:
        """The open one that is nearest before this window, or a new one."""
        first = self._strand_of(number).start
        if usable := [strand for strand, at in self._strands.items() if first <= at <= number]:
            return max(usable, key=self._strands.__getitem__)
        if len(self._strands) >= self._most_open:
            del self._strands[oldest := next(iter(self._strands))]
            oldest.close()
        chunk = self._fetcher.whole_chunk(self._manifest.chunk_of(self._rows_in(first).start))
        strand = self._format._open_strand(chunk, self._sizes[first], len(self._rows_in(first)))
        self._strands[strand] = first
        return strand

    def _read(self, number: int, fetched: Any) -> Pick:
        self._count_read(number)
        if self._comes_from_strand(number):
            with self._in_use(self._strand_for(number), number) as strand:
                return strand.read(self._rows_in(number))
        chunks = self._chunks_in(number)
        if fetched is None:
            fetched = wait_for_store(storage.run, self._format._fetch, chunks)
        return self._format._hold(fetched, chunks)

    @contextlib.contextmanager
    def _in_use(self, strand: Strand, number: int) -> Iterator[Strand]:
        """One that has failed, or has reached its end, is closed."""
        del self._strands[strand]
        try:
            yield strand
            if number + 1 in self._strand_of(number):
                self._strands[strand] = number + 1
        finally:
            if strand not in self._strands:
                strand.close()

    def _make_room(self, number: int, reader: ReadAhead) -> None:
        self._new_bytes += self._sizes[number]
        if self._new_bytes < reader.spare_bytes // 8:
            return
        room, self._new_bytes = reader.spare_bytes, 0
        for each in [each for each in reversed(self._held) if each not in self._wanted]:
            if (room := room - self._sizes[each]) < 0:
                del self._held[each]

    def _count_read(self, number: int) -> None:
        if len(self._reads) > 1 << 16:
            self._reads.clear()
        self._reads[number] += 1
        if self._reads[number] == _REREADS_TO_WARN and is_first_notice("rereads"):
            warnings.warn(
                f"chunks in {self._manifest.root or 'a dataset'} are being fetched again and again "
                "for single samples, which is many times slower. Shuffle with tb.Loader or "
                "tb.ObjectStream and shuffle=True alone, which keep to a few chunks at a time",
                stacklevel=2,
            )
