"""Reading ahead through any stack of datasets.

A reader (a loader's worker, a stream, a `__getitems__` call) announces indices that it will want.
They are resolved through `Subset` and `ConcatDataset`, guessed through users' wrappers, and passed
to each leaf's `prefetch`. The downloads that leaves then start belong to the reader, which they
find in a context variable, not to the dataset. So datasets keep no state, and whatever a reader
leaves unused ends with it.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torchbucket._counters import publish
from torchbucket.data._stacks import Groups, by_leaf, offers, resolve_all
from torchbucket.data.loading._waiting import wait_for_store
from torchbucket.data.loading._wrappers import Guess, guesses_for
from torchbucket.data.order._plans import Plan
from torchbucket.data.order._windows import OPEN_BYTES, SPARE_BYTES
from torchbucket.storage import Future, PrefetchWindow

_SAMPLES_AHEAD = 2048  # for a whole loader; the byte budget may allow fewer

_active: ContextVar[ReadAhead | None] = ContextVar("read_ahead", default=None)
_thread = threading.local()
os.register_at_fork(after_in_child=lambda: _thread.__dict__.clear())


def samples_ahead(num_workers: int, plan: Plan | None = None, world_size: int = 1) -> int:
    """For each worker. A block is one request, so more samples keep as many in flight.

    Open windows are held only while they are announced, so two whole rounds of them are.
    """
    in_a_request = 4 if plan and plan.reads_windows else min(plan.block_size if plan else 1, 4)
    rounds = 2 * plan.round_size // world_size if plan else 0
    return max(_SAMPLES_AHEAD * in_a_request // max(1, num_workers), rounds)


def prefetch(dataset: Any, indices: Iterable[int]) -> None:
    """Tell a dataset which of its samples will be read soon, so that it starts fetching them.

    Call this from the `prefetch(self, indices)` method of a dataset of your own that wraps another.
    A `Loader` calls that method ahead of each batch. Indices are followed through `Subset` and
    `ConcatDataset`, and a dataset that cannot fetch ahead is left alone.

    Args:
        dataset: The dataset that your own one reads from.
        indices: The indices in `dataset` that it will read.
    """
    leaves, resolved = resolve_all(dataset, indices)
    _tell_leaves(by_leaf(leaves), resolved)


def _tell_leaves(groups: Groups, indices: list[int]) -> None:
    for leaf, places in groups:
        own = indices[:] if len(places) == len(indices) else [indices[place] for place in places]
        if offers(leaf, "prefetch"):
            leaf.prefetch(own)
        elif reader := _active.get():
            reader._guess_through(leaf, own)


class Download:
    """One request. It lives until its rows have been taken as often as they were announced.

    `table` is where a dataset looks up its rows, and `rows` are those that lead here.
    """

    __slots__ = ("announced", "future", "rows", "table", "wanted", "was_used")
    table: dict[int, Any]
    rows: list[range]
    future: Future[Any] | None
    wanted: int
    was_used: bool
    announced: Announced | None  # the last batch that wants it


@dataclass(eq=False)
class _Trial:
    guess: Guess
    indices: list[int]
    downloads: list[Download] | None = None  # None: not made yet


class ReadAhead:
    """One reader's downloads.

    Attributes:
        reads_windows: Fetch whole chunks even where single rows could be.
        spare_bytes: How much may be kept of windows that no announced batch wants.
    """

    def __init__(self, reads_windows: bool = False, keeps_windows_apart: bool = False) -> None:
        self.reads_windows = reads_windows
        self.spare_bytes = SPARE_BYTES if keeps_windows_apart else OPEN_BYTES
        self.held: dict[object, Any] = {}
        self.tables: dict[object, dict[int, Any]] = defaultdict(dict)
        self.window = PrefetchWindow()
        self._batch: Announced | None = None  # the one that is being announced or read
        self._waiting: dict[Announced, None] = {}  # those with a trial that is not made yet
        self._guesses: dict[int, tuple[Any, list[Guess]]] = {}
        self._after_batch: set[Callable[[], None]] = set()

    @staticmethod
    def current() -> ReadAhead:
        """The active one, or else the thread's own for direct calls to `prefetch`."""
        found: ReadAhead | None = _active.get() or getattr(_thread, "read_ahead", None)
        if found is None:
            found = _thread.read_ahead = ReadAhead(keeps_windows_apart=True)  # it is never closed
        return found

    def announce(self, dataset: Any, indices: Iterable[int]) -> Announced:
        batch = Announced(self, *resolve_all(dataset, indices))
        batch.run(_tell_leaves, batch.groups, batch.indices)
        return batch

    def expect(self, download: Download, count: int) -> None:
        """For leaves: keep `download` until `count` more of its rows have been taken."""
        download.wanted += count
        download.announced = self._batch
        if self._batch:
            self._batch.downloads.append(download)

    def wait_for(self, download: Download, count: int) -> Any:
        """For leaves: its result, for taking `count` of its rows. This keeps the others moving."""
        future, download.was_used = download.future, True
        try:
            return future and (future.result() if future.is_done else wait_for_store(future.result))
        finally:
            download.wanted -= count
            if download.wanted <= 0:
                self._drop(download)

    def forget_bytes(self, download: Download) -> None:
        """For leaves that have decoded it. Its bytes would live as long as the batches do."""
        if download.future:
            self.window.remove(download.future)
            download.future = None

    def _drop(self, download: Download) -> None:
        if download.rows:
            for rows in download.rows:
                for row in rows:
                    del download.table[row]
            self.forget_bytes(download)
            download.rows, download.announced = [], None

    def after_batch(self, action: Callable[[], None]) -> None:
        """For leaves: do something once when this batch has been read, or now if there is none."""
        if self._batch:
            self._after_batch.add(action)
        else:
            action()

    def close(self) -> None:
        self.window.clear()
        for table in self.tables.values():
            for download in {run.download for run in table.values()}:
                self._drop(download)
        self._waiting.clear()
        while self.held:
            self.held.popitem()[1].close()

    def _guess_through(self, wrapper: Any, indices: list[int]) -> None:
        """A guess that is not confirmed waits until its batch is read, so little is lost on it."""
        assert self._batch
        if id(wrapper) not in self._guesses:
            self._guesses[id(wrapper)] = wrapper, guesses_for(wrapper)
        for guess in self._guesses[id(wrapper)][1]:
            self._batch.trials.append(_Trial(guess, indices))
            self._waiting[self._batch] = None
        self._make_trials(self._batch)

    def _make_trials(self, batch: Announced) -> None:
        for trial in batch.trials:
            if trial.downloads is None and (batch.is_open or trial.guess.is_confirmed):
                trial.downloads, before = [], len(batch.downloads)
                batch.run(prefetch, trial.guess.dataset, trial.guess.indices(trial.indices))
                trial.downloads = batch.downloads[before:]
        if all(trial.downloads is not None for trial in batch.trials):
            self._waiting.pop(batch, None)

    def _release(self, batch: Announced, is_whole: bool) -> None:
        were_confirmed = sum(trial.guess.is_confirmed for trial in batch.trials)
        for trial in batch.trials:
            if trial.downloads and is_whole:
                trial.guess.judge([download.was_used for download in trial.downloads])
        for download in batch.downloads:
            if download.announced is batch:
                self._drop(download)
        if sum(trial.guess.is_confirmed for trial in batch.trials) > were_confirmed:
            for later in list(self._waiting):
                self._make_trials(later)
        while self._after_batch:
            self._after_batch.pop()()
        publish()


class Announced:
    """Samples that are on their way. Read them inside `with`; what is left unread is dropped."""

    def __init__(self, reader: ReadAhead, leaves: list[Any], indices: list[int]) -> None:
        self._reader, self.leaves, self.indices = reader, leaves, indices
        self.groups = by_leaf(leaves)
        self.downloads: list[Download] = []
        self.trials: list[_Trial] = []
        self.is_open = False

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call it so that the downloads that it starts count as this batch's."""
        outer = self._activate()
        try:
            function(*arguments)
        finally:
            self._restore(*outer)

    def drop(self) -> None:
        self._reader._waiting.pop(self, None)
        self._reader._release(self, False)

    def __enter__(self) -> Announced:
        self.is_open = True
        self._reader._make_trials(self)
        self._outer = self._activate()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._restore(*self._outer)
        self._reader._release(self, kind is None)

    def _activate(self) -> tuple[ReadAhead | None, Announced | None]:
        outer = _active.get(), self._reader._batch
        _active.set(self._reader)
        self._reader._batch = self
        return outer

    def _restore(self, reader: ReadAhead | None, batch: Announced | None) -> None:
        _active.set(reader)
        self._reader._batch = batch
