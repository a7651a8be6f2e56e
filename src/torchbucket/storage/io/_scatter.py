"""Reading ranges of an object into many buffers, where possible with no copy in between."""

from __future__ import annotations

import mmap
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchbucket.storage._buffers import allocate, populate
from torchbucket.storage.http._futures import Future, settle
from torchbucket.storage.io._reader import BLOCK, Reader

_DIRECT, _STAGED, _SMALLEST_DIRECT = 16 * BLOCK, 8 * BLOCK, 4 * BLOCK
_MOST_IN_FLIGHT = 32


class Target(NamedTuple):
    """A range to read. `into` is its buffer, or a function that takes each offset and piece."""

    start: int
    stop: int
    into: memoryview | Callable[[int, memoryview], object]


def scatter(reader: Reader, targets: Sequence[Target]) -> None:
    """Whole blocks are fetched, so that a reader can verify them. The targets must not overlap."""
    targets = sorted((each for each in targets if each.stop > each.start), key=lambda t: t.start)
    stops, fetches = [each.stop for each in targets], list(_fetches(targets, reader.size))
    in_flight, spare = deque[tuple[Future[bytes], int, memoryview, bool]](), list[memoryview]()
    most = max(2, min(_MOST_IN_FLIGHT, reader._budget // 2 // _STAGED))

    def finish_oldest() -> None:
        future, start, view, is_staged = in_flight[0]
        future.result()
        in_flight.popleft()
        if is_staged:
            at, stop = bisect_right(stops, start), start + len(view)
            while at < len(targets) and (target := targets[at]).start < stop:
                first, last = max(start, target.start), min(stop, target.stop)
                piece = view[first - start : last - start]
                if isinstance(target.into, memoryview):
                    target.into[first - target.start : last - target.start] = piece
                else:
                    target.into(first - target.start, piece)
                at += 1
            spare.append(memoryview(view.obj))

    is_large = len(fetches) > _MOST_IN_FLIGHT
    stop_populating = _populate_ahead(targets) if is_large else lambda: None
    try:
        for start, stop, direct in fetches:
            if len(in_flight) >= most:
                finish_oldest()
            view = direct or (spare.pop() if spare else allocate(_STAGED))[: stop - start]
            in_flight.append((reader._fetch(start, view).start(), start, view, direct is None))
        while in_flight:
            finish_oldest()
    finally:
        for future, *_ in in_flight:
            future.cancel()
        settle()  # nothing may be written to the targets after this
        stop_populating()


def _fetches(targets: Sequence[Target], size: int) -> Iterator[tuple[int, int, memoryview | None]]:
    """Ranges of whole blocks, each with the part of a target that it is, or else None."""
    first = last = 0  # of the blocks that are still to be staged

    def staged() -> Iterator[tuple[int, int, None]]:
        return ((at, min(at + _STAGED, last, size), None) for at in range(first, last, _STAGED))

    for start, stop, into in targets:
        if start - start % BLOCK > last + BLOCK:
            yield from staged()
            first = start - start % BLOCK
        inner = range(start + -start % BLOCK, stop - stop % BLOCK)
        if isinstance(into, memoryview) and len(inner) >= _SMALLEST_DIRECT:
            last = inner.start
            yield from staged()
            for at in inner[::_DIRECT]:
                end = min(at + _DIRECT, inner.stop)
                yield at, end, into[at - start : end - start]
            first = inner.stop
        last = stop + -stop % BLOCK
    yield from staged()


def _populate_ahead(targets: Sequence[Target]) -> Callable[[], object]:
    """Fresh memory's page faults cost as much as receiving, and another core can take them.

    Returns a function that stops the thread.
    """
    views = [
        into for *_, into in targets if isinstance(into, memoryview) and len(into) > mmap.PAGESIZE
    ]
    pieces = (view[at : at + _DIRECT] for view in views for at in range(0, len(view), _DIRECT))
    thread = threading.Thread(target=populate, args=[pieces], daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting
        return lambda: None

    def stop() -> None:
        views.clear()
        thread.join()

    return stop
