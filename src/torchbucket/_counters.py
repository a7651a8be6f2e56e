"""What a process shares with its workers: counts of work done, notices given, and a few facts.

Hot paths add to `local`, a plain object. `publish` moves what is new into a table in shared memory,
which a process and all its descendants use together.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import multiprocessing
import os
import threading
from collections.abc import Iterator
from typing import Any

from torchbucket._util.shared_memory import SharedMemory, is_spawning


@dataclasses.dataclass(slots=True)
class Counters:
    """How much work a process and its DataLoader workers have done, as `counters` returns it.

    Subtract an earlier reading from a later one to get the `Counters` of the time between them.

    Attributes:
        requests: The HTTP requests that were sent, including retries and duplicates.
        bytes_received: The bytes in the bodies of replies.
        bytes_sent: The bytes in the bodies of requests.
        retries: The requests that were sent again after a failure.
        duplicate_requests: The requests that were sent again because the first was slow. See
            `StoreConfig.duplicate_slow_requests`.
        replaced_samples: The bad samples that were replaced by others, as `max_bad_samples` allows.
        store_wait_s: The seconds spent waiting for samples to arrive, summed over all workers.
        loader_wait_s: The seconds that your loop has waited for the batches of a `Loader`.
        packed_tokens: The documents' tokens in the sequences that `pack` has made.
        padding_tokens: The tokens of padding in those sequences.
        cut_tokens: The tokens that `pack` has cut off examples that are longer than a sequence.
        cut_examples: The examples that were cut in that way.
        empty_documents: The documents in which `pack` found no tokens.
    """

    requests: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    retries: int = 0
    duplicate_requests: int = 0
    replaced_samples: int = 0
    store_wait_s: float = 0.0
    loader_wait_s: float = 0.0
    packed_tokens: int = 0
    padding_tokens: int = 0
    cut_tokens: int = 0
    cut_examples: int = 0
    empty_documents: int = 0

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(getattr(self, name) - getattr(earlier, name) for name in _NAMES))


_NAMES = [field.name for field in dataclasses.fields(Counters)]
_NOTICES = 1024
_FACTS = 4096
_SLOTS_TO_TRY = 16


class _Table:
    """Numbers in shared memory. A forked child inherits it, and a spawned one gets it by pickle."""

    def __init__(self, name: str, length: int) -> None:
        self._name, self._length = name, length
        self._memory: SharedMemory | None = None
        self._renew_lock()
        os.register_at_fork(before=self._allocate, after_in_child=self._renew_lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (self._name, self._allocate() if is_spawning() else None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Any]:
        memory = self._allocate()
        with self._lock:
            fcntl.lockf(memory.descriptor, fcntl.LOCK_EX)  # the kernel frees it if we are killed
            try:
                yield memory.view.cast("d")
            finally:
                fcntl.lockf(memory.descriptor, fcntl.LOCK_UN)

    def _allocate(self) -> SharedMemory:
        with self._lock:
            if self._memory is None:
                self._memory = SharedMemory.allocate(8 * self._length)
            return self._memory

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


local = Counters()
_published = Counters()
_tables = {
    "counts": _Table("counts", len(_NAMES) + _NOTICES),
    "facts": _Table("facts", 2 * (_FACTS + _SLOTS_TO_TRY)),
}
_locked_table = _tables["counts"].locked
# multiprocessing hands this dictionary to every process that it starts. So the facts also reach
# a spawned worker whose dataset is the user's own, and holds no `FamilyTie`.
getattr(multiprocessing.current_process(), "_config", {})["torchbucket"] = _tables["facts"]


def counters() -> Counters:
    """Read how much work this process and its DataLoader workers have done so far.

    Workers report after each batch, so the batches that they are still making are not counted.

    Returns:
        The totals since the main process started. Later work does not change this object.
    """
    publish()
    with _locked_table() as cells:
        return Counters(*(type(getattr(local, n))(cells[at]) for at, n in enumerate(_NAMES)))


def publish() -> None:
    """Add what this process has counted since the last call to the shared totals."""
    if local == _published:
        return
    with _locked_table() as cells:
        for at, name in enumerate(_NAMES):
            value = getattr(local, name)
            cells[at] += value - getattr(_published, name)
            setattr(_published, name, value)


def is_first_notice(notice: str) -> bool:
    """Return True once among all processes, so that workers do not each repeat a warning."""
    hashed = _hash_of(notice)
    with _locked_table() as cells:
        for at in range(len(_NAMES), len(cells)):
            if cells[at] in (0, hashed):
                is_first, cells[at] = not cells[at], hashed
                return is_first
    return True


@contextlib.contextmanager
def shared_fact(name: str) -> Iterator[Any]:
    """A number that all processes share, at first 0, as the only cell of a locked view."""
    hashed = _hash_of(name)
    first = 2 * (hashed % _FACTS)
    with contextlib.ExitStack() as stack:
        try:
            cells = stack.enter_context(_tables["facts"].locked())
        except OSError:  # out of descriptors, which must not fail the request that asks
            cells = None
        if cells is None:
            yield [0.0]
            return
        slots = range(first, first + 2 * _SLOTS_TO_TRY, 2)
        at = next((at for at in slots if cells[at] in (0, hashed)), first)  # full: forget one
        if cells[at] != hashed:
            cells[at], cells[at + 1] = hashed, 0
        yield cells[at + 1 : at + 2]


class FamilyTie:
    """Held by a dataset, so that a spawned worker that unpickles it joins the parent's table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (_tie, (_tables["counts"],)) if is_spawning() else (FamilyTie, ())


def _tie(joined: _Table) -> FamilyTie:
    return FamilyTie()


def _join(name: str, memory: SharedMemory | None) -> _Table:
    if memory is not None:
        _tables[name]._memory = memory
    return _tables[name]


def _hash_of(text: str) -> int:
    """A number that stands for a text, and that a float holds exactly."""
    return 1 + int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:6], "big")


def _skip_parents_counts() -> None:
    global _published
    _published = dataclasses.replace(local)


os.register_at_fork(after_in_child=_skip_parents_counts)
