"""Fetching a manifest's files: ahead of time, and neighbours in one object with one request."""

from __future__ import annotations

import codecs
import os
import secrets
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from torchbucket import storage
from torchbucket._errors import StoreError
from torchbucket._util.shared_memory import is_spawning
from torchbucket._util.text import not_decodable
from torchbucket.data._item import Item, whole_item
from torchbucket.data.formats._zip_members import unzip
from torchbucket.data.loading._bad_samples import noted
from torchbucket.data.loading._large_items import LargeItem, LargeZipItem, Member
from torchbucket.data.loading._read_ahead import ReadAhead
from torchbucket.data.manifest._columns import ENCODINGS
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.storage import Future, ObjectInfo, Store, StoreConfig

_LARGEST_WHOLE = 16 << 20
_LARGEST_OF_UNKNOWN_SIZE = 4 << 20
_LARGEST_MERGED = 2 << 20
_LARGEST_GAP = 2 << 10  # a tar file's headers; beside a large file, an eighth of it more
_MOST_LOCATED = 4096

_by_token: weakref.WeakValueDictionary[str, Files] = weakref.WeakValueDictionary()


class _Fetched(NamedTuple):
    store: Store
    info: ObjectInfo
    uri: str
    start: int
    data: bytes | None  # None: too large to hold


class Files:
    """A file is a whole object, a member of an archive or a line; see `manifest/_columns.py`."""

    def __init__(self, manifest: Manifest, config: StoreConfig | None) -> None:
        self.manifest, self.config = manifest, config
        self.is_pinned = True  # the replaced connectors read whichever version is there
        self.are_ranges = "offsets" in manifest.columns
        self.serial_reads = 0  # from a bucket, in a row
        self._root = storage.connect(manifest.root, config) if manifest.root else None
        self._stores: dict[tuple[str, str], Store] = {}
        self._located: dict[int, tuple[Store, ObjectInfo]] = {}  # objects that hold many files
        self._typical_size = 1 << 20
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ if is_spawning() else self.__dict__ | {"_token": ""}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._token:  # a spawned rank has workers of its own, which name it by this
            _by_token.setdefault(self._token, self)
        else:
            self._register()

    def locate(self, file: int) -> tuple[Store, ObjectInfo]:
        """The object that a file is, or is in."""
        manifest = self.manifest
        object_ = self._object_of(file)
        if found := self._located.get(object_):
            return found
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

    def size(self, file: int) -> int:
        """As stored, or a guess where that is unknown."""
        if self.are_ranges:
            return self.manifest.columns["lengths"][file]
        size = self.manifest.sizes[self._object_of(file)]
        return self._typical_size if size < 0 else size

    def identity(self, file: int) -> str:
        store, info = self.locate(file)
        start, stop = self._range(file) if self.are_ranges else (0, info.size)
        name = f"/{self.manifest.text('names', file)}" if "names" in self.manifest.columns else ""
        return f"{store.uri(info.key)}{name} {info.etag} {start}-{stop}"

    def prefetch(self, files: Iterable[int]) -> None:
        read_ahead = ReadAhead.current()
        new = [file for file in files if not read_ahead.expect_again((self, file))]
        if self.are_ranges:
            for group, start, stop in self._merged(new):
                store, info = self.locate(group[0])
                future = Future(_fetch_range, store, info, start, stop)
                read_ahead.expect(
                    [(self, file) for file in group], future, stop - start, store.budget
                )
            return
        for file in new:
            if read_ahead.expect_again((self, file)):  # twice in this batch
                continue
            store, info = self.locate(file)
            if not store.is_local and info.size <= _LARGEST_WHOLE:
                size = self._typical_size if info.size < 0 else info.size
                future = Future(_fetch_object, store, info, self.is_pinned)
                read_ahead.expect([(self, file)], future, size, store.budget)

    def item(self, file: int, label: int | None) -> Item:
        try:
            fetched: _Fetched | None = ReadAhead.current().take((self, file))
            if fetched is None:
                fetched = self._fetch_now(file)
            else:
                self.serial_reads = 0
        except StoreError as error:
            noted.failure = error
            raise
        if self.are_ranges:
            return self._cut_out(file, fetched, label)
        store, info, uri, _, data = fetched
        if data is None:
            return self.large_item(file, info, label)
        self._typical_size += (info.size - self._typical_size) // 8
        return whole_item(data, store.bucket, info.key, uri, label)

    def large_item(self, file: int, info: ObjectInfo, label: int | None) -> LargeItem:
        store, member = self.locate(file)[0], self._member(file) if self.are_ranges else None
        if member and member.crc32 is not None:
            item: LargeItem = LargeZipItem(store, info, label, member)
        else:
            item = LargeItem(store, info, label, member)
        item.origin = self._token, self._pid, file, info
        return item

    def _register(self) -> None:
        self._token, self._pid = secrets.token_hex(8), os.getpid()
        _by_token[self._token] = self

    def _member(self, file: int) -> Member:
        columns, name = self.manifest.columns, self.manifest.text("names", file)
        offset, length = columns["offsets"][file], columns["lengths"][file]
        if "crc32s" not in columns:
            return Member(name, offset, length, length, None)
        crc32 = columns["crc32s"][file] & 0xFFFFFFFF
        return Member(name, offset, length, columns["unzipped_sizes"][file], crc32)

    def _object_of(self, file: int) -> int:
        objects = self.manifest.columns.get("objects")
        return file if objects is None else objects[file]

    def _range(self, file: int) -> tuple[int, int]:
        start = self.manifest.columns["offsets"][file]
        return start, start + self.manifest.columns["lengths"][file]

    def _merged(self, files: list[int]) -> Iterator[tuple[list[int], int, int]]:
        """Groups of files, each with the range of their object that covers them."""
        objects, offsets, lengths = map(
            self.manifest.columns.get, ("objects", "offsets", "lengths")
        )
        assert objects and offsets and lengths  # noqa: PT018
        group: list[int] = []
        start = stop = 0
        for file in sorted(files):
            if (length := lengths[file]) > _LARGEST_WHOLE:
                continue
            offset = offsets[file]
            if group and not (
                start <= offset <= stop + _LARGEST_GAP + length // 8
                and offset + length - start <= _LARGEST_MERGED
                and objects[file] == objects[group[0]]
            ):
                yield group, start, stop
                group = []
            if not group:
                start = stop = offset
            group.append(file)
            stop = max(stop, offset + length)
        if group:
            yield group, start, stop

    def _fetch_now(self, file: int) -> _Fetched:
        store, info = self.locate(file)
        is_large = self.size(file) > _LARGEST_WHOLE
        self.serial_reads += not (store.is_local or is_large)
        if not self.are_ranges:
            return storage.run(_fetch_object, store, info, self.is_pinned)
        if is_large and "names" in self.manifest.columns:
            return _Fetched(store, info, store.uri(info.key), 0, None)
        return storage.run(_fetch_range, store, info, *self._range(file))

    def _cut_out(self, file: int, fetched: _Fetched, label: int | None) -> Item:
        store, info, uri, first, data = fetched
        columns = self.manifest.columns
        start, length = columns["offsets"][file], columns["lengths"][file]
        if "line_numbers" in columns:
            assert data is not None
            uri = f"{uri}:{columns['line_numbers'][file]}"
            data = data[start - first : start - first + length]
            if encoding := columns["encodings"][columns["objects"][file]]:
                data = _as_utf8(
                    data, ENCODINGS[encoding] or self.manifest.metadata["encoding"], uri
                )
            data = data.removeprefix(codecs.BOM_UTF8)  # left where files were joined
            return whole_item(data, store.bucket, info.key, uri, label)

        if data is None:
            return self.large_item(file, info, label)
        name = self.manifest.text("names", file)
        key, uri = f"{info.key}/{name}", f"{uri}/{name}"
        if "crc32s" in columns:
            zipped = memoryview(data)[start - first : start - first + length]
            size, crc32 = columns["unzipped_sizes"][file], columns["crc32s"][file] & 0xFFFFFFFF
            data = unzip(zipped, size, crc32, uri)
        else:
            data = data[start - first : start - first + length]
        return whole_item(data, store.bucket, key, uri, label)


def _fetch_object(store: Store, info: ObjectInfo, is_pinned: bool) -> storage.Op[_Fetched]:
    """Read an object whole; of a large one, only find the version."""
    data = None
    if not is_pinned:
        largest = _LARGEST_OF_UNKNOWN_SIZE if info.size < 0 else _LARGEST_WHOLE
        info, data = yield from store.get(info.key, largest)
    elif info.size <= _LARGEST_WHOLE:
        data = yield from store.read(info, 0, info.size)
    return _Fetched(store, info, store.uri(info.key), 0, data)


def _fetch_range(store: Store, info: ObjectInfo, start: int, stop: int) -> storage.Op[_Fetched]:
    data = yield from store.read(info, start, stop)
    return _Fetched(store, info, store.uri(info.key), start, data)


def _as_utf8(line: bytes, encoding: str, uri: str) -> bytes:
    try:
        return line.decode(encoding).encode()
    except UnicodeDecodeError:
        raise not_decodable(uri, encoding) from None


def _leave_worker(item: LargeItem) -> Any:
    """Send only which file it is, if the main process has the dataset too.

    That process opens it with its own connection, so neither bytes nor keys pass through the pipe.
    """
    token, pid, file, info = item.origin
    if get_worker_info() is None or pid == os.getpid() or item.closed:
        return item.__reduce_ex__(4)
    return _reopen, (token, file, info, item.label, item.tell(), item.checked)


def _reopen(
    token: str, file: int, info: ObjectInfo, label: int | None, position: int, checked: Any
) -> Item:
    item = _by_token[token].large_item(file, info, label)
    item.seek(position)
    item.checked = checked
    return item


for _kind in (LargeItem, LargeZipItem):
    ForkingPickler.register(_kind, _leave_worker)
