"""Uploading a file's parts from where their bytes lie, many at a time."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torchbucket.storage._store import Checksum, Part, Store, Upload
from torchbucket.storage.gathering._pieces import Piece, PlannedPart, plan_parts
from torchbucket.storage.http._futures import Future, run, settle, wait_for_any
from torchbucket.storage.http._messages import Gathered
from torchbucket.storage.io._uploader import aborting_on_failure
from torchbucket.storage.io._writer import first_part_mib, require_writable


class Sent(NamedTuple):
    part: Part
    crc32s: list[int]  # of its blocks


Send = Callable[[Upload, int], list[Sent]]  # given the size of a part


def write_pieces(
    store: Store,
    key: str,
    pieces: Sequence[Piece],
    *,
    memory: memoryview | None = None,
    send: Send | None = None,
    before_commit: Callable[[], object] = lambda: None,
) -> list[int]:
    """Write the whole file or nothing, and return the CRC32 of each of its blocks.

    Args:
        memory: What the pieces' ranges refer to.
        send: Another way to send the parts. The file appears only through this call.
    """
    require_writable(store, key)
    size = sum(piece.size for piece in pieces)
    part_size = first_part_mib(store, size) << 20
    if size <= part_size:
        (only,) = plan_parts(pieces, part_size, memory)
        before_commit()
        run(store.put, key, b"".join(only.body(memory).views))
        return only.crc32s
    with aborting_on_failure(store, upload := run(store.create_upload, key)):
        if send:
            sent = sorted(send(upload, part_size))
        else:
            sent = send_parts(store, upload, plan_parts(pieces, part_size, memory), memory)
        before_commit()
        run(store.complete_upload, upload, [each.part for each in sent])
    return [crc32 for each in sent for crc32 in each.crc32s]


def send_parts(
    store: Store, upload: Upload, parts: Iterable[PlannedPart], memory: memoryview | None
) -> list[Sent]:
    """Half of the budget is under way at once, since some pieces are made only to be sent."""
    sent, in_flight = list[Sent](), dict[Future[Part], PlannedPart]()

    def collect(timeout_s: float | None) -> None:
        for future in wait_for_any(in_flight, timeout_s=timeout_s):
            sent.append(Sent(future.result(), in_flight.pop(future).crc32s))

    try:
        for part, body, checksum in _with_checksums(store, upload, parts, memory):
            future = Future(store.put_part, upload, part.number, part.offset, body, checksum)
            in_flight[future.start()] = part
            collect(1e-6)
            while len(in_flight) > max(1, store.budget // 2 // part.size):
                collect(None)
        while in_flight:
            collect(None)
    finally:
        for future in in_flight:
            future.cancel()
        settle()
    return sorted(sent)


def _with_checksums(
    store: Store, upload: Upload, parts: Iterable[PlannedPart], memory: memoryview | None
) -> Iterator[tuple[PlannedPart, Gathered, Checksum]]:
    """MD5 does not follow from the CRCs and is thirty times slower, so threads work it out."""
    bodies = ((part, part.body(memory)) for part in parts)
    if upload.checksum != "md5" or not threading.main_thread().is_alive():
        yield from ((part, body, None) for part, body in bodies)
        return
    threads = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[tuple[PlannedPart, Gathered, Callable[[], Checksum]]] = deque()
        for part, body in bodies:
            try:
                waiting.append((part, body, pool.submit(store.checksum, body, "md5").result))
            except RuntimeError:  # the interpreter has begun to exit
                waiting.append((part, body, lambda: None))
            if len(waiting) > threads:
                yield *waiting[0][:2], waiting.popleft()[2]()
        yield from ((part, body, checksum()) for part, body, checksum in waiting)
