"""A seekable file over one version of an object, which fetches ranges in parallel.

The reader holds a run of adjacent segments around its position. How far the run reaches grows
with how much has been read in sequence, so a glance at a header costs little and a long read
fills the network. What a large read needs beyond the run goes straight into the caller's buffer.
Every fetch covers whole blocks, so that a subclass can verify them.
"""

from __future__ import annotations

import io
import os
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from torchbucket.storage._budget import Share
from torchbucket.storage._buffers import allocate
from torchbucket.storage._store import ObjectInfo, Store
from torchbucket.storage.http._futures import Future

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK = 256 << 10  # stored checkpoints have a checksum for each, so it cannot change
_LARGEST_SEGMENT = 16 * BLOCK
_SMALLEST_DIRECT_READ = 4 * BLOCK
_SEGMENTS_AHEAD = 16
_REACH_PER_BYTE_READ = 8
_KEPT_BEHIND = 64 << 10  # for parsers that step back a little
_NOTHING = (0, 0, memoryview(b""))


class _Segment(NamedTuple):
    start: int
    stop: int
    buffer: memoryview
    future: Future[bytes]


class _Result(io.BytesIO):
    def close(self) -> None:
        """After a failed read, views of it outlive it; closing would complain from Python 3.13."""


class Reader(io.BufferedIOBase):
    """A seekable binary file over one version of an object. `tb.open` returns it for "rb"."""

    def __init__(self, store: Store, info: ObjectInfo) -> None:
        self._store, self._info = store, info
        self.bucket, self.key, self.size = store.bucket, info.key, info.size
        self.uri, self._budget = store.uri(info.key), store.budget
        self._position = self._run_stop = self._sequence_start = self._sequence_stop = 0
        self._current = _NOTHING  # the segment last read from, which serves most small reads
        self._segments: deque[_Segment] = deque()
        self._spare: list[memoryview] = []
        self._share = Share()
        self._failure: BaseException | None = None

    @property
    def name(self) -> str:
        return self.uri

    @property
    def mode(self) -> str:
        return "rb"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._require_open()
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if whence not in bases:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if bases[whence] + offset < 0:
            # An OSError, as from a real file: zipfile relies on it for short files.
            raise OSError(22, "cannot seek before the start", self.uri)
        self._position = bases[whence] + offset
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        # Filled in place, BytesIO hands over its bytes without another copy.
        result = _Result()
        if size:
            result.seek(size - 1)
            result.write(b"\0")
        self.readinto(result.getbuffer())
        return result.getvalue()

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(BLOCK if size is None or size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        """Some bytes from the position on, without moving it. `readline` is built on this."""
        position = self._position
        data = self.read(max(size, 1024))
        self._position = position
        return data

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        """Fill the whole buffer, unless the object ends first."""
        self._require_open()
        view = memoryview(buffer)
        start = self._position
        stop = min(self.size, start + view.nbytes)
        if stop <= start:
            return 0
        first, last, buffered = self._current
        try:
            if first <= start and stop <= last:
                view.cast("B")[: stop - start] = buffered[start - first : stop - first]
                self._sequence_stop = stop
            else:
                self._fill(view.cast("B"), start, stop)
        except BaseException as error:
            self._failure = error
            self._drop_segments()
            raise
        self._position = stop
        self._failure = None
        return stop - start

    def _fetch(self, start: int, into: memoryview) -> Future[bytes]:
        """A future, not yet started, that fills `into` with whole blocks from `start` on."""
        return Future(self._store.read, self._info, start, start + len(into), into)

    def close(self) -> None:
        self._drop_segments()
        self._spare.clear()
        super().close()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
        # torch.load turns an exception in `readinto`, even Ctrl-C, into an unrelated one.
        if error and self._failure and self._failure is not error:
            raise self._failure from None

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError(f"read from the closed file {self.uri}")

    def _fill(self, view: memoryview, start: int, stop: int) -> None:
        segments = self._segments
        if not (segments and segments[0].start <= start < self._run_stop + BLOCK):
            self._drop_segments()
            self._run_stop = start - start % BLOCK
        if not self._sequence_start <= start <= self._sequence_stop + BLOCK:
            self._sequence_start = start
        self._sequence_stop = stop

        first, last = max(self._run_stop, start + -start % BLOCK), stop - stop % BLOCK
        direct: list[Future[bytes]] = []
        try:
            if last - first >= _SMALLEST_DIRECT_READ:
                self._extend_to(first)
                step = _segment_size(last - first)
                for at in range(first, last, step):
                    end = min(last, at + step)
                    direct.append(self._fetch(at, view[at - start : end - start]))
                    direct[-1].start()
                self._run_stop = last
            self._extend_to(stop)
            self._read_ahead(stop)
            self._copy_out(view, start, stop)
            for future in direct:
                future.result()
        finally:
            for future in direct:
                future.cancel()

    def _copy_out(self, view: memoryview, start: int, stop: int) -> None:
        """Copy what the segments have of a read, passing each used one on to reading ahead."""
        for segment in [segment for segment in self._segments if segment.start < stop]:
            first, last = max(start, segment.start), min(stop, segment.stop)
            if first < last:
                segment.future.result()
                piece = segment.buffer[first - segment.start : last - segment.start]
                view[first - start : last - start] = piece
                self._current = segment[:3]
            if segment.stop + _KEPT_BEHIND <= stop:
                self._release(self._segments.popleft())
                self._read_ahead(stop)

    def _read_ahead(self, stop: int) -> None:
        in_sequence = stop - self._sequence_start
        if self._store.is_local or in_sequence < _KEPT_BEHIND:  # the kernel reads files ahead
            return
        budget, reach = self._budget, in_sequence * _REACH_PER_BYTE_READ
        size = _segment_size(min(reach, budget // 2))
        while self._run_stop < min(self.size, stop + reach) and self._share.admits(size, budget):
            self._append(size)

    def _extend_to(self, stop: int) -> None:
        while self._run_stop < stop:
            self._append(BLOCK)

    def _append(self, size: int) -> None:
        is_reusable = size == _LARGEST_SEGMENT and self._spare
        buffer = self._spare.pop() if is_reusable else allocate(size, will_be_filled=size > BLOCK)
        start, stop = self._run_stop, min(self.size, self._run_stop + size)
        future = self._fetch(start, buffer[: stop - start])
        self._share.add(size)
        self._segments.append(_Segment(start, stop, buffer, future))
        self._run_stop = stop
        future.start()

    def _release(self, segment: _Segment) -> None:
        if self._current[2] is segment.buffer:
            self._current = _NOTHING
        # An unfinished one may still be written to by another thread's step.
        if (
            segment.future.is_done
            and len(segment.buffer) == _LARGEST_SEGMENT
            and len(self._spare) < 2
        ):
            self._spare.append(segment.buffer)
        segment.future.cancel()
        self._share.add(-len(segment.buffer))

    def _drop_segments(self) -> None:
        while self._segments:
            self._release(self._segments.popleft())


def _segment_size(total: int) -> int:
    return max(BLOCK, min(_LARGEST_SEGMENT, total // _SEGMENTS_AHEAD // BLOCK * BLOCK))
