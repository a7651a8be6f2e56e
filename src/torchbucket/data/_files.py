"""Fetching a manifest's files: ahead of time, and neighbours in one object with one request."""

from __future__ import annotations

import codecs
import struct
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from torchbucket import storage
from torchbucket._errors import DataError
from torchbucket._text import not_decodable
from torchbucket.data._columns import ENCODINGS
from torchbucket.data._item import Item, LargeItem, whole_item
from torchbucket.data._manifest import Manifest
from torchbucket.data._read_ahead import ReadAhead
from torchbucket.storage import Job, ObjectInfo, Store, StoreConfig

_LARGEST_WHOLE = 16 << 20
_LARGEST_OF_UNKNOWN_SIZE = 4 << 20
_LARGEST_MERGED = 2 << 20
_LARGEST_GAP = 2 << 10  # a tar file's headers; beside a large file, an eighth of it more
_ZIP_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, lengths of name and extra field


class _Fetched(NamedTuple):
    store: Store
    info: ObjectInfo
    uri: str
    start: int
    data: bytes | None  # None: too large to hold


class Files:
    """A file is a whole object, a member of an archive or a line; see `_columns.py`."""

    def __init__(self, manifest: Manifest, config: StoreConfig | None) -> None:
        self.manifest, self.config = manifest, config
        self.is_pinned = True  # the replaced connectors read whichever version is there
        self.are_ranges = "offsets" in manifest.columns
        self.serial_reads = 0  # from a bucket, in a row
        self._root = storage.connect(manifest.root, config) if manifest.root else None
        self._stores: dict[tuple[str, str], Store] = {}
        self._typical_size = 1 << 20

    def locate(self, file: int) -> tuple[Store, ObjectInfo]:
        """The object that a file is, or is in."""
        manifest = self.manifest
        object_ = self._object_of(file)
        key = manifest.key(object_)
        if self._root:
            store, key = self._root[0], self._root[1] + key
        else:
            uri = key
            scheme, bucket, key = storage.parse_uri(uri)
            if (scheme, bucket) not in self._stores:
                self._stores[scheme, bucket] = storage.connect(uri, self.config)[0]
            store = self._stores[scheme, bucket]
        return store, ObjectInfo(key, manifest.sizes[object_], manifest.etag(object_))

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
                job = Job(_fetch_range, store, info, start, stop)
                read_ahead.expect([(self, file) for file in group], job, stop - start, store.budget)
            return
        for file in new:
            if read_ahead.expect_again((self, file)):  # twice in this batch
                continue
            store, info = self.locate(file)
            if not store.is_local and info.size <= _LARGEST_WHOLE:
                size = self._typical_size if info.size < 0 else info.size
                job = Job(_fetch_object, store, info, self.is_pinned)
                read_ahead.expect([(self, file)], job, size, store.budget)

    def item(self, file: int, label: int | None) -> Item:
        read_ahead = ReadAhead.current()
        if read_ahead.has((self, file)):
            self.serial_reads = 0
            fetched: _Fetched = read_ahead.take((self, file))
        else:
            fetched = self._fetch_now(file)
        if self.are_ranges:
            return self._cut_out(file, fetched, label)
        store, info, uri, _, data = fetched
        if data is None:
            return LargeItem(store, info, label)
        self._typical_size += (info.size - self._typical_size) // 8
        return whole_item(data, store.bucket, info.key, uri, label)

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

        name = self.manifest.text("names", file)
        key, uri = f"{info.key}/{name}", f"{uri}/{name}"
        is_zipped = "crc32s" in columns
        size = columns["unzipped_sizes"][file] if is_zipped else length
        if data is None:
            method, skip = zipfile.ZIP_STORED, 0
            if is_zipped:
                head = storage.run(store.read, info, start, start + _ZIP_HEADER.size)
                method, skip = _zip_header(head, uri)
            if method == zipfile.ZIP_STORED:
                return LargeItem(store, info, label, (name, start + skip, size))
            with LargeItem(store, info, label, (name, start, length)) as zipped:
                data, first = zipped.read(), start
        if is_zipped:
            zipped_bytes = memoryview(data)[start - first : start - first + length]
            data = _unzip(zipped_bytes, size, columns["crc32s"][file] & 0xFFFFFFFF, uri)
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


def _zip_header(head: bytes | memoryview, uri: str) -> tuple[int, int]:
    """A member's method, and where its data starts."""
    if len(head) < _ZIP_HEADER.size or head[:4] != b"PK\3\4":
        raise DataError(f"{uri} is damaged: it is not where the archive's directory says")
    _, method, name_length, extra_length = _ZIP_HEADER.unpack_from(head)
    return method, _ZIP_HEADER.size + name_length + extra_length


def _unzip(zipped: memoryview, size: int, crc32: int, uri: str) -> bytes:
    method, skip = _zip_header(zipped, uri)
    try:
        if method == zipfile.ZIP_STORED:
            data = bytes(zipped[skip : skip + size])
        else:  # limited, since the stated size may be a lie
            data = zlib_ng.decompressobj(-15).decompress(zipped[skip:], size + 1)
    except zlib_ng.error as error:  # type: ignore[misc]
        raise DataError(f"{uri} is damaged: {error}") from None
    if len(data) != size or zlib_ng.crc32(data) != crc32:
        raise DataError(f"{uri} is damaged: its size or checksum is not the one recorded")
    return data
