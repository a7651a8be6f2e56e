"""Reading ranges that are known beforehand, such as a rank's share of a sharded checkpoint."""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING

from torchbucket.storage._budget import Share
from torchbucket.storage._buffers import allocate
from torchbucket.storage.http._futures import Future
from torchbucket.storage.io._reader import BLOCK, Reader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PIECE = 16 * BLOCK


class Span(io.RawIOBase):
    """A stretch of an object in memory, as a file with the object's own offsets."""

    def __init__(self, reader: Reader, start: int, stop: int) -> None:
        self._start = self._position = start - start % BLOCK
        stop = min(reader.size, stop + -stop % BLOCK)
        self._buffer = allocate(max(1, stop - self._start))[: max(0, stop - self._start)]
        self.size = len(self._buffer)
        self.futures: list[Future[bytes]] = []
        for at in range(0, self.size, _PIECE):
            piece = self._buffer[at : at + _PIECE]
            self.futures.append(reader._fetch(self._start + at, piece))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._start + self.size)[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view, at = memoryview(buffer).cast("B"), self._position - self._start
        if at < 0:
            raise ValueError("this part of the object was not fetched")
        piece = self._buffer[at : at + len(view)]
        view[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def read_spans(ranges: Iterable[tuple[Reader, int, int]]) -> Generator[Span, None, None]:
    """Yield each (reader, start, stop) in turn, fetching later ones as the budget allows."""
    share, started = Share(), deque[Span]()

    def finish_oldest() -> Span:
        for future in started[0].futures:
            future.result()
        share.add(-started[0].size)
        started[0].futures.clear()
        return started.popleft()

    try:
        for reader, start, stop in ranges:
            while not share.admits(stop - start, reader._budget):
                yield finish_oldest()
            started.append(Span(reader, start, stop))
            share.add(started[-1].size)
            for future in started[-1].futures:
                future.start()
        while started:
            yield finish_oldest()
    finally:
        for span in started:
            for future in span.futures:
                future.cancel()
