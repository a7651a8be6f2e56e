"""Reading ahead through any stack of datasets.

A reader (a loader's worker, a stream, a `__getitems__` call) announces indices that it will want.
They are resolved through `Subset` and `ConcatDataset` and passed to each leaf's `prefetch`. The
downloads that leaves then start belong to the reader, which they find in a context variable, not
to the dataset. So datasets keep no state, wrappers forward one plain method, and whatever a reader
leaves unused ends with it.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from torchbucket._counters import local as counts
from torchbucket._counters import publish
from torchbucket.storage import Future, PrefetchWindow

_SAMPLES_AHEAD = 2048  # for a whole loader; the byte budget may allow fewer

_active: ContextVar[ReadAhead | None] = ContextVar("read_ahead", default=None)
_thread = threading.local()
os.register_at_fork(after_in_child=lambda: _thread.__dict__.clear())


def samples_ahead(num_workers: int, block_size: int = 1) -> int:
    """A block is one request, so more samples are needed to keep as many in flight."""
    return _SAMPLES_AHEAD * min(block_size, 4) // max(1, num_workers)


def offers(dataset: object, method: str) -> bool:
    """Look on the type: what a wrapper's `__getattr__` forwards would bypass the wrapper."""
    return callable(getattr(type(dataset), method, None))


def resolve(dataset: Any, index: int) -> tuple[Any, int]:
    """Follow an index down to the dataset that serves it, and its index there."""
    while True:
        getter = type(dataset).__getitem__
        if getter is Subset.__getitem__:
            dataset, index = dataset.dataset, operator.index(dataset.indices[index])
        elif getter is ConcatDataset.__getitem__:
            ends = dataset.cumulative_sizes
            index = range(ends[-1])[index]
            part = bisect_right(ends, index)
            dataset, index = dataset.datasets[part], index - (ends[part - 1] if part else 0)
        else:
            return dataset, index


def prefetch(dataset: Any, indices: Iterable[int]) -> None:
    """For a wrapper's own `prefetch`: pass it on, through Subset and ConcatDataset too."""
    _tell_leaves(dataset, indices)


def _tell_leaves(dataset: Any, indices: Iterable[int]) -> list[tuple[Any, int]]:
    """Returns the indices, resolved."""
    if type(dataset).__getitem__ in (Subset.__getitem__, ConcatDataset.__getitem__):
        resolved = [resolve(dataset, index) for index in indices]
    else:
        resolved = [(dataset, index) for index in indices]
    for leaf, places in by_leaf(resolved):
        if offers(leaf, "prefetch"):
            leaf.prefetch([resolved[place][1] for place in places])
    return resolved


def by_leaf(resolved: Sequence[tuple[Any, int]]) -> Iterable[tuple[Any, list[int]]]:
    if len({id(leaf) for leaf, _ in resolved}) == 1:
        return [(resolved[0][0], list(range(len(resolved))))]
    groups: dict[int, tuple[Any, list[int]]] = {}
    for place, (leaf, _) in enumerate(resolved):
        groups.setdefault(id(leaf), (leaf, []))[1].append(place)
    return groups.values()


class _Download:
    """It serves one or more keys, and lives until each has been taken as often as expected."""

    __slots__ = ("future", "keys", "last_announcement", "wanted")
    last_announcement: list[_Download] | None

    def __init__(self, future: Future[Any], keys: Sequence[Hashable]) -> None:
        self.future, self.keys, self.wanted = future, keys, len(keys)


class ReadAhead:
    """One reader's downloads. Inside `with`, datasets read from it."""

    def __init__(self) -> None:
        self._window = PrefetchWindow()
        self._downloads: dict[Hashable, _Download] = {}
        self._announcement: list[_Download] = []
        self._outer: list[ReadAhead | None] = []
        self._after_batch: set[Callable[[], None]] = set()

    @staticmethod
    def current() -> ReadAhead:
        """The active one, or else the thread's own for direct calls to `prefetch`."""
        found: ReadAhead | None = _active.get() or getattr(_thread, "read_ahead", None)
        if found is None:
            found = _thread.read_ahead = ReadAhead()
        return found

    def __enter__(self) -> ReadAhead:
        self._outer.append(_active.get())
        _active.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _active.set(self._outer.pop())

    def announce(self, dataset: Any, indices: Iterable[int]) -> Announced:
        outer, self._announcement = self._announcement, []
        try:
            with self:
                return Announced(self, _tell_leaves(dataset, indices), self._announcement)
        finally:
            self._announcement = outer

    def expect(self, keys: Sequence[Hashable], future: Future[Any], size: int, budget: int) -> None:
        """For leaves: start `future`, which fetches all of `keys`, when the budget allows."""
        download = _Download(future, keys)
        self._downloads.update(dict.fromkeys(keys, download))
        self._window.add(future, size, budget)
        self._note(download)

    def expect_again(self, key: Hashable) -> bool:
        """For leaves: if `key` is on its way already, keep it for one more `take`."""
        if download := self._downloads.get(key):
            download.wanted += 1
            self._note(download)
        return download is not None

    def take(self, key: Hashable) -> Any:
        """For leaves: wait for what was expected under `key`. If nothing was, return None."""
        if (download := self._downloads.get(key)) is None:
            return None
        future = download.future
        started_at = 0.0 if future.is_done else time.perf_counter()
        try:
            return future.result()
        finally:
            if started_at:
                counts.store_wait_s += time.perf_counter() - started_at
            download.wanted -= 1
            if not download.wanted:
                self._drop(download)

    def after_batch(self, action: Callable[[], None]) -> None:
        """For leaves: do something once when this batch has been read, or now if there is none."""
        if self._outer:
            self._after_batch.add(action)
        else:
            action()

    def release(self, announcement: list[_Download]) -> None:
        for download in announcement:
            if download.last_announcement is announcement:
                self._drop(download)
        while self._after_batch:
            self._after_batch.pop()()
        publish()

    def close(self) -> None:
        for download in self._downloads.values():
            download.last_announcement = None
        self._downloads.clear()
        self._window.clear()

    def _note(self, download: _Download) -> None:
        download.last_announcement = self._announcement
        if self._outer:
            self._announcement.append(download)

    def _drop(self, download: _Download) -> None:
        for key in download.keys:
            if self._downloads.get(key) is download:
                del self._downloads[key]
        self._window.remove(download.future)
        download.last_announcement = None
        del download.future  # or its bytes would live as long as the announcement


class Announced:
    """Samples that are on their way. Read them inside `with`; what is left unread is dropped."""

    def __init__(self, owner: ReadAhead, samples: list[tuple[Any, int]], own: list[_Download]):
        self.samples, self._owner, self._downloads = samples, owner, own

    def __enter__(self) -> list[tuple[Any, int]]:
        self._owner.__enter__()
        return self.samples

    def __exit__(self, *exc_info: object) -> None:
        self._owner.__exit__()
        self._owner.release(self._downloads)


class ReadTogether:
    """A `__getitems__` that a wrapper's `__getattr__` cannot forward.

    torch's DataLoader would take a forwarded one for the wrapper's own, and so silently skip the
    wrapper's transform. Only the caller's frame shows it: one who forwards has the name in a
    variable.
    """

    def __get__(self, dataset: Any, owner: type | None = None) -> Callable[..., list[Any]]:
        if dataset is None:
            return _read_together
        caller = sys._getframe(1)
        names = (value for value in caller.f_locals.values() if type(value) is str)
        if caller.f_code.co_name == "__getattr__" or "__getitems__" in names:
            raise AttributeError("__getitems__")
        return MethodType(_read_together, dataset)


def _read_together(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """It goes through `dataset[i]`, so that a subclass's override counts."""
    with ReadAhead.current().announce(dataset, indices):
        return [dataset[index] for index in indices]
