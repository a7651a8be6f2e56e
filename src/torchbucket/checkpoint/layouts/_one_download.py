"""One download of a file for all the ranks on a machine that read it at about the same time.

They share a nameless file in memory, which ends with the last of them, and find it through a note
in the temporary folder. Each fetches the stretches that no other has locked. No rank depends on
another: the kernel frees the locks of one that dies, and one that comes alone fetches everything.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import threading
import time
from collections import deque

from torchbucket._errors import AccessError
from torchbucket._util.private_folder import private_folder
from torchbucket._util.ranks import find_ranks
from torchbucket._util.shared_memory import SharedMemory
from torchbucket.storage import BLOCK, Future, Op, Reader, settle

SMALLEST_SHARED = 32 << 20
_STRETCH, _MOST_IN_FLIGHT = 16 * BLOCK, 32
_LINGER_S = 10  # for a rank that comes a little later
_LONGEST_STANDSTILL_S = 60

_latest: list[int] = []  # only this file lingers, so a rank that loads several alone holds one


def shared_by_machine(reader: Reader) -> Reader:
    """A reader of the same bytes. It is `reader` itself, unless other ranks may want them too."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    count = int(neighbours) if neighbours.isdecimal() else find_ranks().world_size
    if count < 2 or reader.size < SMALLEST_SHARED or reader._store.is_local:
        return reader
    _latest.clear()
    stretches = -(-reader.size // _STRETCH)
    try:
        memory = _join(reader, reader.size + stretches + 1)
    except (OSError, AccessError):
        return reader
    _download(reader, memory, stretches)
    _latest[:] = [id(memory)]
    threading.Thread(target=_linger, args=(memory, count), daemon=True).start()
    return _InMemory(reader, memory.view)


class _InMemory(Reader):
    def __init__(self, reader: Reader, view: memoryview) -> None:
        super().__init__(reader._store, reader._info)
        self._view = view

    def close(self) -> None:
        self._view = memoryview(b"")
        super().close()

    def _fetch(self, start: int, into: memoryview) -> Future[bytes]:
        return Future(_copy, self._view[start : start + len(into)], into)


def _copy(source: memoryview, into: memoryview) -> Op[bytes]:
    yield from ()
    into[:] = source
    return b""


def _join(reader: Reader, size: int) -> SharedMemory:
    """After the file's bytes come a mark for each finished stretch, and a count of the ranks."""
    subject = reader.uri, reader._store.config.endpoint, reader._info, type(reader).__name__
    name = hashlib.sha256(ascii(subject).encode()).hexdigest()[:24]
    # One note for all files, so that none pile up. Each line has a holder of one of them.
    with open(os.path.join(private_folder(), "downloads"), "a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        try:
            note.seek(0)
            holders = [line.split() for line in note if _is_held(*line.split())]
            own = [path for held, path, _ in holders if held == name]
            if own:
                memory = SharedMemory(os.open(own[0], os.O_RDWR), writable=True)
            else:
                memory = SharedMemory.allocate(size)
            inode = os.fstat(memory.descriptor).st_ino
            if own and not any(each[:3:2] == [name, str(inode)] for each in holders):
                raise OSError("its holder has just let go of it")
            memory.view[-1] = min(255, memory.view[-1] + 1)
            holders.append([name, f"/proc/{os.getpid()}/fd/{memory.descriptor}", str(inode)])
            note.truncate(0)
            note.write("".join(" ".join(each) + "\n" for each in holders))
            note.flush()
        finally:
            fcntl.flock(note, fcntl.LOCK_UN)
    return memory


def _is_held(*fields: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        _, path, inode = fields
        return os.readlink(path).startswith("/memfd:torchbucket") and os.stat(path).st_ino == int(
            inode
        )
    return False


def _download(reader: Reader, memory: SharedMemory, count: int) -> None:
    view, in_flight, left = memory.view, deque[tuple[int, Future[bytes]]](), deque(range(count))
    marks, moved_at = view[reader.size :], time.monotonic()

    def lock(kind: int, number: int) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(memory.descriptor, kind, 1, number)
            return True
        return time.monotonic() - moved_at > _LONGEST_STANDSTILL_S

    try:
        while left or in_flight:
            for _ in range(len(left)):
                if len(in_flight) == _MOST_IN_FLIGHT:
                    break
                if marks[number := left.popleft()]:
                    moved_at = time.monotonic()
                elif not lock(fcntl.LOCK_EX | fcntl.LOCK_NB, number):
                    left.append(number)
                elif not marks[number]:
                    part = view[number * _STRETCH : min(reader.size, (number + 1) * _STRETCH)]
                    in_flight.append((number, reader._fetch(number * _STRETCH, part).start()))
            if in_flight:
                in_flight[0][1].result()
                marks[in_flight.popleft()[0]] = 1
            elif left:
                time.sleep(0.005)
    finally:
        for _, future in in_flight:
            future.cancel()
        settle()
        fcntl.lockf(memory.descriptor, fcntl.LOCK_UN)


def _linger(memory: SharedMemory, count: int) -> None:
    """Keep the memory alive for ranks that have yet to come."""
    deadline = time.monotonic() + _LINGER_S
    while memory.view[-1] < count and _latest == [id(memory)] and time.monotonic() < deadline:
        time.sleep(0.05)
