"""A seekable file over one version of an object, which fetches ranges in parallel.

The reader holds a run of adjacent segments from its position on. How far the run reaches grows
with how much has been read in sequence, so a glance at a header costs little and a long read
fills the network. What a large read needs beyond the run goes straight into the caller's buffer.
"""

from __future__ import annotations

import io
import os
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from torchbucket.storage._budget import Share
from torchbucket.storage._buffers import allocate
from torchbucket.storage._jobs import Job
from torchbucket.storage._store import ObjectInfo, Store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SMALLEST_SEGMENT = 256 << 10
_LARGEST_SEGMENT = 4 << 20
_SMALLEST_DIRECT_READ = 1 << 20
_SEGMENTS_AHEAD = 16
_REACH_PER_BYTE_READ = 8


class _Segment(NamedTuple):
    start: int
    stop: int
    buffer: memoryview
    job: Job[bytes]


class Reader(io.BufferedIOBase):
    def __init__(self, store: Store, info: ObjectInfo) -> None:
        self._store, self._info = store, info
        self.bucket, self.key, self.size = store.bucket, info.key, info.size
        self.uri = store.uri(info.key)
        self._position = self._sequence_start = self._sequence_stop = 0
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
        result = io.BytesIO()
        if size:
            result.seek(size - 1)
            result.write(b"\0")
        self.readinto(result.getbuffer())
        return result.getvalue()

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(_SMALLEST_SEGMENT if size is None or size < 0 else size)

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
        try:
            self._fill(view.cast("B"), start, stop)
        except BaseException as error:
            self._failure = error
            self._drop_segments()
            raise
        self._position = stop
        self._failure = None
        return stop - start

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
        if not self._sequence_start <= start <= self._sequence_stop + _SMALLEST_SEGMENT:
            self._sequence_start = start
        if segments and start < segments[0].start:
            self._drop_segments()
            self._sequence_start = start
        self._sequence_stop = stop
        # One segment stays behind the position, for parsers that step back a little.
        while segments and segments[0].stop + _SMALLEST_SEGMENT <= start:
            self._release(segments.popleft())
        if segments and segments[-1].stop < start:
            self._drop_segments()

        covered = min(stop, segments[-1].stop) if segments else start
        direct: list[Job[bytes]] = []
        try:
            if stop - covered >= _SMALLEST_DIRECT_READ:
                step = self._segment_size(stop - covered)
                for at in range(covered, stop, step):
                    end = min(stop, at + step)
                    direct.append(self._fetch(at, end, view[at - start : end - start]))
            else:
                self._extend(covered, stop)
                covered = stop
            self._read_ahead(stop)
            self._copy_out(view, start, covered, stop)
            for job in direct:
                job.result()
        finally:
            for job in direct:
                job.cancel()

    def _copy_out(self, view: memoryview, start: int, covered: int, stop: int) -> None:
        """Copy [start, covered) out of the segments, passing each used one on to reading ahead."""
        segments, index, at = self._segments, 0, start
        while at < covered:
            segment = segments[index]
            end = min(segment.stop, covered)
            if end > at:
                segment.job.result()
                view[at - start : end - start] = segment.buffer[
                    at - segment.start : end - segment.start
                ]
                at = end
            index += 1
            while index and segments[0].stop + _SMALLEST_SEGMENT <= at:
                self._release(segments.popleft())
                index -= 1
                self._read_ahead(stop)
        while covered < stop and segments and segments[0].start < stop:
            self._release(segments.popleft())  # the run goes on beyond the direct read

    def _read_ahead(self, stop: int) -> None:
        if self._store.is_local:
            return  # the kernel does
        in_sequence = stop - self._sequence_start
        if in_sequence < _SMALLEST_SEGMENT // 4:
            return
        reach = in_sequence * _REACH_PER_BYTE_READ
        size = self._segment_size(reach)
        at = max(stop, self._segments[-1].stop) if self._segments else stop
        while at < min(self.size, stop + reach) and self._share.admits(size, self._store.budget):
            at = self._append(at, size)

    def _extend(self, at: int, stop: int) -> None:
        while at < stop:
            at = self._append(at, _SMALLEST_SEGMENT)

    def _append(self, start: int, size: int) -> int:
        is_reusable = size == _LARGEST_SEGMENT and self._spare
        buffer = self._spare.pop() if is_reusable else allocate(size)
        stop = min(self.size, start + size)
        job = self._fetch(start, stop, buffer[: stop - start])
        self._segments.append(_Segment(start, stop, buffer, job))
        self._share.add(size)
        return stop

    def _fetch(self, start: int, stop: int, into: memoryview) -> Job[bytes]:
        return Job(self._store.read, self._info, start, stop, into).start()

    def _release(self, segment: _Segment) -> None:
        # An unfinished one may still be written to by another thread's step.
        if segment.job.is_done and len(segment.buffer) == _LARGEST_SEGMENT and len(self._spare) < 2:
            self._spare.append(segment.buffer)
        segment.job.cancel()
        self._share.add(-len(segment.buffer))

    def _drop_segments(self) -> None:
        while self._segments:
            self._release(self._segments.popleft())

    @staticmethod
    def _segment_size(total: int) -> int:
        return max(_SMALLEST_SEGMENT, min(_LARGEST_SEGMENT, total // _SEGMENTS_AHEAD))
