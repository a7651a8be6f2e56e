"""`Format`: how samples lie in objects.

A format finds the chunks of an object, and decodes a chunk into rows. A row is a sample, or one
field of a sample. A new format is a subclass in a file of its own, and a line in `_registry.py`.
"""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from torchbucket._errors import DataError, Error
from torchbucket.data._item import Item
from torchbucket.data.manifest._columns import Piece, pack
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import Note, indexed_once, scan_objects
from torchbucket.storage import ObjectInfo, Patterns, Reader, Selection, Store, StoreConfig, Uri


class Chunk(NamedTuple):
    """What `Format.decode` is told about its bytes: `rows` rows, from `offset` in `uri`."""

    uri: str
    offset: int
    rows: int
    # The rest is for the built-in formats, which keep more in the manifest.
    manifest: Manifest
    number: int
    first_row: int
    store: Store
    info: ObjectInfo

    @property
    def note(self) -> str:
        """The text that `find_chunks` gave with this chunk."""
        return self.manifest.text("names", self.number)


class Format:
    """A file format for `ObjectDataset.from_format`. Define `name`, `find_chunks` and `decode`.

    Attributes:
        name: A manifest records it, and opens only with a format of that name.
        include: Patterns for the files to take from a folder, such as "*.rec".
    """

    name: str
    include: Patterns = None

    _columns: ClassVar[tuple[str, ...]] = ("objects", "offsets", "lengths", "row_ends", "names")
    _has_large_items: ClassVar[bool] = False

    def find_chunks(self, file: Reader) -> Iterable[tuple[Any, ...]]:
        """Yield `(offset, length, rows)` for each range of bytes that can be decoded alone.

        `file` is a seekable binary file with `uri` and `size`. A fourth value is a text that
        `decode` gets as `chunk.note`. Several files are scanned at once, each in a thread.
        """
        raise NotImplementedError("a format must define find_chunks(file)")

    def decode(self, data: bytes, chunk: Chunk) -> Sequence[Any]:
        """Return the `chunk.rows` rows that `data` holds. It must not draw random numbers."""
        raise NotImplementedError("a format must define decode(data, chunk)")

    def _scan(self, file: Reader, note: Note) -> list[Piece]:
        """One object's part of the manifest."""
        found = []
        try:
            for offset, length, rows, *text in self.find_chunks(file):
                offset, length, rows = map(operator.index, (offset, length, rows))
                if rows < 0 or (rows and not 0 <= offset < offset + length <= file.size):
                    raise ValueError(
                        f"a chunk of {rows} rows has bytes {offset:,} to {offset + length:,}, and "
                        f"the file has {file.size:,}"
                    )
                found += [(offset, length, rows, "".join(text))] * bool(rows)
                note(offset)
        except (Error, MemoryError):
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise DataError(f"{file.uri} cannot be read as {self.name}: {reason}") from error
        offsets, lengths, counts, notes = zip(*found, strict=True) if found else [()] * 4
        return [pack(offsets=offsets, lengths=lengths, row_ends=counts, names=notes)]

    def _narrow(self, manifest: Manifest, chunk: int, rows: range) -> tuple[int, int] | None:
        """The bytes of just these rows, if they can be decoded without the rest of their chunk."""
        return None

    def _open_large(self, chunk: Chunk) -> Item:
        """A chunk that is too large to hold, as an item that is fetched as it is read."""
        raise NotImplementedError

    def _sample_name(self, manifest: Manifest, rows: range) -> str:
        """It must stay the same when other objects come or go, since splits rest on it."""
        objects = manifest.columns["objects"]
        object_ = objects[manifest.chunk_of(rows[0])]
        first = manifest.rows_in(bisect_left(objects, object_)).start
        return f"{manifest.key(object_)}:{rows[0] - first}"

    def _row_id(self, manifest: Manifest, row: int, uri: str, etag: str) -> str:
        """It must change whenever the row does, since caches rest on it."""
        chunk = manifest.chunk_of(row)
        start, stop = manifest.range_of(chunk)
        place = row - manifest.rows_in(chunk).start
        return f"{uri} {etag} {start}-{stop} {place} {manifest.text('names', chunk)}"


def index_chunks(
    format: Format,
    uris: Sequence[Uri],
    in_folders: Selection,
    options: Sequence[object],
    notes: dict[str, str],
    saved_at: Uri | None,
    config: StoreConfig | None,
) -> Manifest:
    """Scan the objects with `format`, unless they have been scanned with the same `options`."""
    objects = find_objects(uris, config, in_folders, saved_at)

    def index(source: dict[str, str]) -> Manifest:
        pieces = list(objects.pieces("objects"))
        for number, found in enumerate(scan_objects(objects, config, format._scan)):
            count = sum(len(piece.get("offsets", ())) for piece in found)
            pieces += *found, pack(objects=np.full(count, number))
        if not any(len(piece.get("offsets", ())) for piece in pieces):
            raise DataError(f"{objects.root}{objects.key(0)} has no samples as {format.name}")
        return Manifest.build(objects.root, pieces, notes=source | notes, format=format.name)

    return indexed_once(objects, options, index, saved_at, config)
