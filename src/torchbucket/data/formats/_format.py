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
from torchbucket.data.formats._strands import (
    CompressedStrand,
    Pick,
    Strand,
    compressed_windows,
    joined,
)
from torchbucket.data.manifest._columns import Piece, pack
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import Note, indexed_once, scan_objects
from torchbucket.data.order._windows import Windows, count_lanes
from torchbucket.storage import ObjectInfo, Op, Patterns, Reader, Store, StoreConfig, Uri


class Chunk(NamedTuple):
    """What `Format.decode` is told about the bytes that it gets.

    Its other fields are for the built-in formats, and may change in any release.

    Attributes:
        uri: The address of the file that the bytes are from.
        offset: Where they start in that file, in bytes.
        rows: How many rows they hold, and so how many `decode` must return.
    """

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
        """The text that `Format.find_chunks` gave with this chunk, or an empty one."""
        return self.manifest.text("names", self.number)


class Format:
    """The base class of a file format of your own, for `ObjectDataset.from_format`.

    A format finds the chunks of a file, which are ranges of bytes that can be decoded alone, and
    decodes a chunk into rows. Each row is a sample. Set `name`, and define `find_chunks` and
    `decode`.

    A chunk is always fetched whole. For a full shuffle, make each record a chunk; neighbours that
    are wanted together still share a request. Larger chunks get a window shuffle, which mixes the
    rows of a few open ones.

    Attributes:
        name: A name that no built-in format has. A manifest records it, and opens only with a
            format of that name.
        include: One or more shell patterns for the files to take from a folder, such as `"*.rec"`.
            None takes all but hidden ones.
    """

    name: str
    include: Patterns = None

    _columns: ClassVar[tuple[str, ...]] = ("objects", "offsets", "lengths", "row_ends", "names")
    _has_large_items: ClassVar[bool] = False
    _unpacks: ClassVar[bool] = False  # whether it takes compressed files for their content
    _can_narrow: ClassVar[bool] = False  # whether rows can be fetched without their whole chunk

    def find_chunks(self, file: Reader) -> Iterable[tuple[Any, ...]]:
        """Find the chunks of one file.

        This runs once for each file, and its result is kept in the index. Several files are scanned
        at once, each in a thread.

        Args:
            file: A seekable binary file with the attributes `uri` and `size`.

        Yields:
            A tuple `(offset, length, rows)` for each chunk, with the first two in bytes. A fourth
            value may be a text, such as a type from the file's header, which `decode` gets as
            `chunk.note`.
        """
        raise NotImplementedError("a format must define find_chunks(file)")

    def decode(self, data: bytes, chunk: Chunk) -> Sequence[Any]:
        """Decode one chunk into its rows. It must not draw random numbers.

        If it fails, reading any of those rows raises `DataError`, and they count as bad samples.

        Args:
            data: The chunk's bytes.
            chunk: Where they are from, and how many rows they hold.

        Returns:
            Exactly `chunk.rows` rows, of any type.
        """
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

    def _narrow(self, manifest: Manifest, chunk: int, rows: range) -> tuple[int, int]:
        """The bytes of just these rows."""
        return manifest.range_of(chunk)

    def _windows(self, manifest: Manifest) -> tuple[Windows, Any] | None:
        """In rows, with the bytes that each takes. None if rows are best fetched singly."""
        if "compressions" in manifest.columns:
            return compressed_windows(manifest)
        if (grouped := self._group_chunks(manifest)) is None:
            return None
        ends, sizes = grouped
        lanes = count_lanes(sizes, np.average(sizes, weights=sizes), are_long=False)
        return Windows(ends, np.ones(len(ends), bool), lanes, int(sizes.sum())), sizes

    def _group_chunks(self, manifest: Manifest) -> tuple[Any, Any] | None:
        """Where each window's rows end, and its bytes."""
        if manifest.row_ends is None or manifest.row_ends[-1] == len(manifest.row_ends):
            return None
        return np.asarray(manifest.row_ends), np.asarray(manifest.columns["lengths"])

    def _fetch(self, chunks: Sequence[Chunk]) -> Op[Any]:
        """What `_hold` takes, for the chunks of one window."""
        stop = chunks[0].manifest.range_of(chunks[-1].number)[1]
        return chunks[0].store.read(chunks[0].info, chunks[0].offset, stop)

    def _hold(self, data: Any, chunks: Sequence[Chunk]) -> Pick:
        if len(chunks) == 1:
            return self._picker(data, chunks[0])
        manifest, start, first = chunks[0].manifest, chunks[0].offset, chunks[0].number
        spans = ((chunk, *manifest.range_of(chunk.number)) for chunk in chunks)
        picks = [self._picker(data[at - start : stop - start], chunk) for chunk, at, stop in spans]
        return joined(picks, manifest, first)

    def _picker(self, data: Any, chunk: Chunk) -> Pick:
        """A row is handed out once, since its taker may change it."""
        left: dict[int, Any] = {}

        def pick(row: int) -> Any:
            if row not in left:
                left.update(enumerate(self._decode_all(data, chunk), chunk.first_row))
            return left.pop(row)

        return pick

    def _open_strand(self, chunk: Chunk, size: int, rows: int) -> Strand:
        """From its first chunk. Its windows have about `size` bytes, and the first has `rows`."""
        manifest = chunk.manifest

        def picker(number: int, data: bytes) -> Pick:
            own, offset = manifest.rows_in(number), manifest.range_of(number)[0]
            other = chunk._replace(offset=offset, rows=len(own), number=number, first_row=own.start)
            return self._picker(data, other)

        object_ = manifest.object_of(chunk.number)
        return CompressedStrand(chunk.store, chunk.info, manifest, object_, size, picker)

    def _decode_all(self, data: bytes, chunk: Chunk) -> list[Any]:
        try:
            rows = list(self.decode(data, chunk))
            if len(rows) != chunk.rows:
                raise ValueError(f"it has {len(rows):,} rows, and its index says {chunk.rows:,}")
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise self._not_decodable(chunk, error) from error
        return rows

    def _not_decodable(self, chunk: Chunk, error: Exception) -> DataError:
        return DataError(
            f"the chunk at byte {chunk.offset:,} of {chunk.uri} cannot be decoded as "
            f"{self.name}: {type(error).__name__}: {error}"
        )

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
    objects: Manifest,
    options: Sequence[object],
    notes: dict[str, str],
    saved_at: Uri | None,
    config: StoreConfig | None,
) -> Manifest:
    """Scan the objects with `format`, unless they have been scanned with the same `options`."""

    def index(source: dict[str, str]) -> Manifest:
        scanned, more, held = scan_objects(objects, config, format._scan, unpack=format._unpacks)
        pieces, source = [*objects.pieces("objects"), *more], source | held
        for number, found in enumerate(scanned):
            count = sum(len(piece.get("offsets", ())) for piece in found)
            pieces += *found, pack(objects=np.full(count, number))
        if not any(len(piece.get("offsets", ())) for piece in pieces):
            raise DataError(f"{objects.root}{objects.key(0)} has no samples as {format.name}")
        return Manifest.build(objects.root, pieces, notes=source | notes, format=format.name)

    return indexed_once(objects, options, index, saved_at, config)
