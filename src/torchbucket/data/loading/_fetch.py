"""Fetching and decoding a manifest's rows.

The unit of work is a run: rows that lie next to each other in one chunk. Neighbouring runs of an
object share a request, and a run is decoded at once when the first of its rows is taken. Chunks
that are wanted whole are left to `_held_windows.py`.
"""

from __future__ import annotations

import os
import secrets
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import get_worker_info

from torchbucket import storage
from torchbucket._errors import StoreError
from torchbucket._util.shared_memory import is_spawning
from torchbucket.data._item import Item
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.loading._bad_samples import noted
from torchbucket.data.loading._held_windows import HeldWindows
from torchbucket.data.loading._large_items import LargeItem, LargeZipItem
from torchbucket.data.loading._read_ahead import Download, ReadAhead
from torchbucket.data.loading._waiting import wait_for_store
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._windows import Windows
from torchbucket.storage import Future, ObjectInfo, Store, StoreConfig

_LARGEST_WHOLE = 16 << 20
_LARGEST_OF_UNKNOWN_SIZE = 4 << 20
_LARGEST_MERGED = 2 << 20
_LARGEST_GAP = 2 << 10  # a tar file's headers; beside a large file, an eighth of it more
_MOST_LOCATED = 4096

_Fetched = tuple[Store, ObjectInfo, int, bytes | None]  # from that offset; None: too large to hold

_by_token: weakref.WeakValueDictionary[str, Fetcher] = weakref.WeakValueDictionary()


class _Run:
    """Rows of a chunk, and their bytes in its object. A `stop` of -1 is not known."""

    __slots__ = ("chunk", "decoded", "download", "object", "rows", "start", "stop", "taken")
    download: Download
    taken: bytearray  # 1 for each of `decoded` that has been handed out

    def __init__(self, chunk: int, object_: int, rows: range, start: int, stop: int) -> None:
        self.chunk, self.object, self.rows = chunk, object_, rows
        self.start, self.stop = start, stop
        self.decoded: list[Any] | None = None


class _Request(Download):
    """The bytes from `start` to `stop` of an object, which hold one or more runs."""

    __slots__ = ("info", "object", "start", "stop", "store")

    def __init__(self, store: Store, info: ObjectInfo, run: _Run, table: dict[int, Any]) -> None:
        self.table, self.rows, self.wanted, self.was_used = table, [], 0, False
        self.store, self.info = store, info
        self.object, self.start, self.stop = run.object, run.start, run.stop

    def can_take(self, run: _Run) -> bool:
        return (
            self.start <= run.start <= self.stop + _LARGEST_GAP + (run.stop - run.start) // 8
            and run.stop - self.start <= _LARGEST_MERGED
            and run.object == self.object
        )


class Fetcher:
    def __init__(self, manifest: Manifest, format: Format, config: StoreConfig | None) -> None:
        self.manifest, self.format, self.config = manifest, format, config
        self.is_pinned = True  # the replaced connectors read whichever version is there
        self.are_ranges = "offsets" in manifest.columns
        self._has_single_rows = format._can_narrow and "compressions" not in manifest.columns
        self.serial_reads = 0  # from a bucket, in a row
        self._root = storage.connect(manifest.root, config) if manifest.root else None
        self._stores: dict[tuple[str, str], Store] = {}
        self._located: dict[int, tuple[Store, ObjectInfo]] = {}  # objects that hold many chunks
        self._typical_size = 1 << 20
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "windows"}
        return state | {"_token": self._token * is_spawning()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._token:  # a spawned rank has workers of its own, which name it by this
            _by_token.setdefault(self._token, self)
        else:
            self._register()

    @cached_property
    def windows(self) -> tuple[Windows, Any] | None:
        """In rows, and the bytes that each takes when it is held."""
        return self.format._windows(self.manifest)

    def whole_chunk(self, number: int) -> Chunk:
        manifest = self.manifest
        run = _Run(
            number, manifest.object_of(number), manifest.rows_in(number), *manifest.range_of(number)
        )
        return self._chunk(run, *self.locate(run.object))

    def locate(self, object_: int) -> tuple[Store, ObjectInfo]:
        if found := self._located.get(object_):
            return found
        manifest = self.manifest
        key = manifest.key(object_)
        if self._root:
            store, key = self._root[0], self._root[1] + key
        else:
            uri = key
            scheme, bucket, key = storage.parse_uri(uri)
            if (scheme, bucket) not in self._stores:
                self._stores[scheme, bucket] = storage.connect(uri, self.config)[0]
            store = self._stores[scheme, bucket]
        found = store, ObjectInfo(key, manifest.sizes[object_], manifest.etag(object_))
        if self.are_ranges and len(self._located) < _MOST_LOCATED:
            self._located[object_] = found
        return found

    def size_of(self, sample: int) -> int:
        """As stored: its share of a chunk, or a guess where that is unknown."""
        manifest, size = self.manifest, 0
        for row in manifest.rows_of(sample):
            if manifest.row_ends is None:
                start, stop = manifest.range_of(row)
                size += self._typical_size if stop < 0 else stop - start
            else:
                chunk = bisect_right(manifest.row_ends, row)
                size += manifest.columns["lengths"][chunk] // len(manifest.rows_in(chunk))
        return size

    def identity(self, row: int) -> str:
        store, info = self.locate(self.manifest.object_of(self.manifest.chunk_of(row)))
        return self.format._row_id(
            self.manifest, row, store.uri(info.key), storage.content_tag(info.etag)
        )

    def prefetch(self, rows: list[int]) -> None:
        reader = ReadAhead.current()
        if held := self._held_by(reader):
            return held.prefetch(rows, reader)
        table, at = reader.tables[self], 0
        rows = sorted(rows) if self.are_ranges else rows
        requests: list[_Request] = []
        while at < len(rows):
            run = table.get(rows[at]) or self._new_run(rows, at, table, requests)
            stop = bisect_left(rows, run.rows.stop, at) if run and self.are_ranges else at + 1
            if run:
                reader.expect(run.download, stop - at)
            at = stop
        for request in requests:
            size = self._typical_size if request.stop < 0 else request.stop - request.start
            assert request.future
            reader.window.add(request.future, size, request.store.budget)

    def take(self, rows: Sequence[int], at: int = 0) -> list[Any]:
        """Row `rows[at]`, and those after it for as long as they are its neighbours in a run."""
        reader, row, count = ReadAhead.current(), rows[at], 1
        try:
            if held := self._held_by(reader):
                return held.take(rows, at, reader)
            if (run := reader.tables[self].get(row)) is None:
                run, fetched = self._fetch_now(row)
            else:
                most = min(run.rows.stop - row, len(rows) - at)
                if most > 1 and rows[at + most - 1] == row + most - 1:
                    count = most if rows[at : at + most] == [*range(row, row + most)] else 1
                fetched, self.serial_reads = reader.wait_for(run.download, count), 0
        except StoreError as error:
            noted.failure = error
            raise
        if len(run.rows) == count:
            return self._decode(run, fetched)
        # A row is handed out once, since its taker may change it.
        span = slice(row - run.rows.start, row - run.rows.start + count)
        if run.decoded is None or 1 in run.taken[span]:
            run.decoded, run.taken = self._decode(run, fetched), bytearray(len(run.rows))
        values = run.decoded[span]
        run.decoded[span], run.taken[span] = [None] * count, b"\1" * count
        return values

    def open_large(self, row: int, info: ObjectInfo) -> Item:
        run = self._run_at([row], 0, {})
        item: Any = self.format._open_large(self._chunk(run, self.locate(run.object)[0], info))
        item.origin = self._token, self._pid, row, info
        return item  # type: ignore[no-any-return]

    def _held_by(self, reader: ReadAhead) -> HeldWindows | None:
        if not self.are_ranges or (self._has_single_rows and not reader.reads_windows):
            return None
        if self not in reader.held and self.windows:
            reader.held[self] = HeldWindows(self, reader)
        return reader.held.get(self)

    def _register(self) -> None:
        self._token, self._pid = secrets.token_hex(8), os.getpid()
        _by_token[self._token] = self

    def _run_at(self, rows: list[int], at: int, table: dict[int, Any]) -> _Run:
        """The longest that starts with `rows[at]`."""
        manifest, first = self.manifest, rows[at]
        if manifest.row_ends is None:
            return _Run(
                first, manifest.object_of(first), range(first, first + 1), *manifest.range_of(first)
            )
        whole, stop = manifest.rows_in(chunk := bisect_right(manifest.row_ends, first)), first + 1
        for row in rows[at + 1 : bisect_left(rows, whole.stop, at)]:
            if row > stop or row in table:
                break
            stop = row + 1
        span = self.format._narrow(manifest, chunk, range(first, stop))
        return _Run(chunk, manifest.object_of(chunk), range(first, stop), *span)

    def _new_run(
        self, rows: list[int], at: int, table: dict[int, Any], requests: list[_Request]
    ) -> _Run | None:
        """Add it to the last request, or to a new one. None if it is better read when wanted."""
        run = self._run_at(rows, at, table)
        if run.stop - run.start > _LARGEST_WHOLE and self.format._has_large_items:
            return None
        if self.are_ranges and requests and requests[-1].can_take(run):
            request = requests[-1]
            request.stop = max(request.stop, run.stop)
        else:
            request = _Request(*self.locate(run.object), run, table)
            if request.store.is_local and not self.are_ranges:
                return None
            request.future = Future(self._fetch, request)
            requests.append(request)
        run.download = request
        request.rows.append(run.rows)
        for row in run.rows:
            table[row] = run
        return run

    def _fetch_now(self, row: int) -> tuple[_Run, _Fetched]:
        run = self._run_at([row], 0, {})
        request = _Request(*self.locate(run.object), run, {})
        is_large = run.stop - run.start > _LARGEST_WHOLE and self.format._has_large_items
        if is_large and (self.are_ranges or self.is_pinned):
            return run, (request.store, request.info, 0, None)
        if request.store.is_local:
            return run, storage.run(self._fetch, request)
        self.serial_reads += not is_large
        return run, wait_for_store(storage.run, self._fetch, request)

    def _fetch(self, request: _Request) -> storage.Op[_Fetched]:
        store, info = request.store, request.info
        data: bytes | None
        if self.is_pinned:
            data = yield from store.read(info, request.start, request.stop)
        else:  # of a large object, this only finds the version
            largest = _LARGEST_OF_UNKNOWN_SIZE if info.size < 0 else _LARGEST_WHOLE
            info, data = yield from store.get(info.key, largest)
            self._typical_size += (min(info.size, largest) - self._typical_size) // 8
        return store, info, request.start, data

    def _chunk(self, run: _Run, store: Store, info: ObjectInfo) -> Chunk:
        uri, rows = store.uri(info.key), run.rows
        return Chunk(uri, run.start, len(rows), self.manifest, run.chunk, rows.start, store, info)

    def _decode(self, run: _Run, fetched: _Fetched) -> list[Any]:
        store, info, start, data = fetched
        if data is None:
            return [self.open_large(run.rows.start, info)]
        chunk = self._chunk(run, store, info)
        if self.are_ranges:
            data = data[run.start - start : run.stop - start]
        return self.format._decode_all(data, chunk)


def _leave_worker(item: LargeItem) -> Any:
    """Send only which row it is, if the main process has the dataset too.

    That process opens it with its own connection, so neither bytes nor keys pass through the pipe.
    """
    token, pid, row, info = item.origin
    if get_worker_info() is None or pid == os.getpid() or item.closed:
        return item.__reduce_ex__(4)
    return _reopen, (token, row, info, item.label, item.tell(), item.checked)


def _reopen(
    token: str, row: int, info: ObjectInfo, label: int | None, position: int, checked: Any
) -> Item:
    item: Any = _by_token[token].open_large(row, info)
    item.seek(position)
    item.label, item.checked = label, checked
    return item  # type: ignore[no-any-return]


for _kind in (LargeItem, LargeZipItem):
    ForkingPickler.register(_kind, _leave_worker)
