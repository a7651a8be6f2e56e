"""The tables of a dataset, in one block of memory that is also their file.

The block is a safetensors file, described in docs/formats.md. No row is a Python object, so
workers share the pages and never copy them.
"""

from __future__ import annotations

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from torchbucket._errors import DataError
from torchbucket._util.safetensors_header import LONGEST_HEADER, encode_header
from torchbucket._util.shared_memory import SharedMemory
from torchbucket.data.manifest._columns import (
    COLUMNS,
    ROWS_AT_ONCE,
    Piece,
    check_columns,
    count_samples,
    runs,
    unpack_etag,
)
from torchbucket.data.manifest._line_chunks import in_chunks, one_by_one

_FORMAT, _VERSION = "torchbucket.manifest", "2"
# Version 1 does not name its format. The first of these columns that it has shows which it is.
_FORMAT_BY_COLUMN = {"line_numbers": "lines", "crc32s": "zip", "offsets": "tar", "keys": "objects"}
_SAFETENSORS = {"<i8": "I64", "<i4": "I32", "<u2": "U16", "u1": "U8"}
_CASTS: dict[str, Any] = {"<i8": "q", "<i4": "i", "<u2": "H", "u1": "B"}
_FINGERPRINTED = (
    "key_ends", "keys", "sizes", "labels", "file_ends", "fields", "objects", "offsets", "lengths",
    "name_ends", "names", "value_ends", "values", "row_ends", "rows",
)  # fmt: skip
# The metadata that a manifest passes on to one that is made from it.
_INHERITED = ("fields", "label", "encoding", "held_bytes", "parquet")
_ALWAYS = ("format", "version", "data_format", "root", "classes", "skipped", "fingerprint", "crc32")
_SHARED_FROM_BYTES = 1 << 20  # a smaller one is not worth two descriptors

Block = bytes | SharedMemory


class Manifest:
    """Keys are relative to `root`; where that is empty, each is a whole URI.

    A size of -1 is unknown, and a label of -1 is none.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self.view = memoryview(block) if isinstance(block, bytes) else block.view
        length = int.from_bytes(self.view[:8], "little")
        header = json.loads(bytes(self.view[8 : 8 + length]))
        self._data = self.view[8 + length :]
        self.metadata: dict[str, str] = header.pop("__metadata__")
        self.root: str = self.metadata["root"]
        self.classes: list[str] = json.loads(self.metadata["classes"])
        self.field_names: list[str] = json.loads(self.metadata.get("fields", "[]"))
        self.skipped = int(self.metadata["skipped"])
        self.fingerprint, self.checksum = self.metadata["fingerprint"], self.metadata["crc32"]
        # One element of a memoryview is read several times faster than one of an array.
        self.columns: dict[str, memoryview] = {
            name: self._data[slice(*entry["data_offsets"])].cast(_CASTS[COLUMNS[name].dtype])
            for name, entry in header.items()
        }
        self.sizes, self.labels = self.columns["sizes"], self.columns.get("labels")
        told = next(format for name, format in _FORMAT_BY_COLUMN.items() if name in self.columns)
        self.format = told if self.metadata["version"] == "1" else self.metadata["data_format"]
        self.length = count_samples(self.columns)
        self.derived: dict[Any, Any] = {}  # what others have worked out from it, in this process
        self._key_ends, self._keys = self.columns["key_ends"], self.columns["keys"]
        self._etags, self._etag_width = self.columns["etags"], int(header["etags"]["shape"][1])
        self._file_ends, self.row_ends, self.chosen, self._objects, self._offsets = map(
            self.columns.get, ("file_ends", "row_ends", "rows", "objects", "offsets")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (self.block,)

    def __len__(self) -> int:
        return self.length

    def key(self, object_: int) -> str:
        start = self._key_ends[object_ - 1] if object_ else 0
        return str(self._keys[start : self._key_ends[object_]], "utf-8", "surrogateescape")

    def etag(self, object_: int) -> str:
        width = self._etag_width
        return unpack_etag(self._etags[object_ * width : (object_ + 1) * width])

    def text(self, column: str, row: int) -> str:
        ends = self.columns[COLUMNS[column].ends]
        packed = self.columns[column][ends[row - 1] if row else 0 : ends[row]]
        return str(packed, "utf-8", "surrogateescape")

    def rows_of(self, sample: int) -> range:
        if (ends := self._file_ends) is not None:
            return range(ends[sample - 1] if sample else 0, ends[sample])
        row = sample if self.chosen is None else self.chosen[sample]
        return range(row, row + 1)

    def all_rows(self, samples: list[int]) -> list[int]:
        if self._file_ends is None and self.chosen is None:
            return samples
        return [row for sample in samples for row in self.rows_of(sample)]

    def chunk_of(self, row: int) -> int:
        return row if self.row_ends is None else bisect_right(self.row_ends, row)

    def rows_in(self, chunk: int) -> range:
        if (ends := self.row_ends) is None:
            return range(chunk, chunk + 1)
        return range(ends[chunk - 1] if chunk else 0, ends[chunk])

    def object_of(self, chunk: int) -> int:
        return chunk if self._objects is None else self._objects[chunk]

    def range_of(self, chunk: int) -> tuple[int, int]:
        """Its bytes in its object."""
        if self._offsets is None:
            return 0, self.sizes[self.object_of(chunk)]
        return self._offsets[chunk], self._offsets[chunk] + self.columns["lengths"][chunk]

    def pieces(self, table: str, rows: NDArray[np.int64] | None = None) -> Iterator[Piece]:
        """These rows of a table, or all of it, for building another manifest."""
        arrays = {n: self._array(n) for n in self.columns if COLUMNS[n].table == table}
        if arrays and rows is None:
            rows = np.arange(len(next(iter(arrays.values()))))
        for part in np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1) if rows is not None else ():
            piece = {}
            for name, array in arrays.items():
                if ends := COLUMNS[name].ends:
                    text = self.columns[name]
                    joined = b"".join(
                        [text[start:stop] for start, stop in runs(arrays[ends], part)]
                    )
                    piece[name] = np.frombuffer(joined, np.uint8)
                elif name.endswith("_ends"):
                    piece[name] = array[part] - np.where(part, array[part - 1], 0)
                else:
                    piece[name] = array[part]
            yield piece

    def take(self, samples: NDArray[np.int64]) -> Manifest:
        """A manifest of these samples, in this order."""
        if self.row_ends is not None:  # the chunks stay, since they are decoded whole
            rows = samples if self.chosen is None else self._array("rows")[samples]
            return self._with([{"rows": rows}, *self._below_samples()], self.classes, {})
        files = samples
        if self._file_ends is not None:
            spans = runs(self._array("file_ends"), samples)
            files = np.fromiter((file for span in spans for file in range(*span)), np.int64)
        pieces = [
            *self.pieces("samples", samples),
            *self.pieces("chunks", files),
            *self.pieces("objects", None if "objects" in self.columns else files),
        ]
        return self._with(pieces, self.classes, {})

    def without_values(self) -> Manifest:
        """Without a table's other cells, so that a sample is known by its files alone."""
        samples = [
            {name: column for name, column in piece.items() if not name.startswith("value")}
            for piece in self.pieces("samples")
        ]
        return self._with([*samples, *self._below_samples()], self.classes, {})

    def relabelled(self, classes: Sequence[str], notes: Mapping[str, str]) -> Manifest:
        """With labels that are indices into `classes`, which must hold all of ours."""
        if list(classes) == self.classes and notes.items() <= self.metadata.items():
            return self
        label_of = {name: label for label, name in enumerate(classes)}
        table = np.array([*map(label_of.__getitem__, self.classes), -1], np.int32)
        samples = list(self.pieces("samples"))
        if self.labels is not None:
            samples = [piece | {"labels": table[piece["labels"]]} for piece in samples]
        return self._with([*samples, *self._below_samples()], classes, notes)

    def lasting_digests(self) -> tuple[str, bytes]:
        """Its checksum and its SHA-256 as version 1, by which stored caches are keyed."""
        if "row_starts" in self.columns and "compressions" not in self.columns:
            arrays = {name: self._array(name) for name in self.columns}
            pieces = [*one_by_one(arrays), *self.pieces("objects")]
            return self._of_lines(pieces).lasting_digests()
        metadata = {k: v for k, v in self.metadata.items() if k != "data_format"} | {"version": "1"}
        metadata["crc32"] = _checksum(metadata, self._data)
        digest = hashlib.sha256(_header(metadata, self._shapes())[0])
        digest.update(self._data)
        return metadata["crc32"], digest.digest()

    @classmethod
    def build(
        cls,
        root: str,
        pieces: Sequence[Piece],
        classes: Sequence[str] = (),
        skipped: int = 0,
        notes: Mapping[str, str] = {},
        format: str = "objects",
    ) -> Manifest:
        shapes: dict[str, tuple[int, ...]] = {}
        for name in COLUMNS:
            if arrays := [piece[name] for piece in pieces if name in piece]:
                shapes[name] = sum(map(len, arrays)), *max(array.shape[1:] for array in arrays)
        metadata = {
            "format": _FORMAT,
            "version": _VERSION,
            "data_format": format,
            "root": root,
            "classes": json.dumps(list(classes)),
            "skipped": str(skipped),
            **notes,
            "fingerprint": "0" * 32,  # stand-ins of the right length, until the data is there
            "crc32": "0" * 8,
        }
        head, spans = _header(metadata, shapes)
        memory = SharedMemory.allocate(len(head) + max(span.stop for span in spans.values()))
        data = memory.view[len(head) :]
        columns: Piece = {}
        for name, shape in shapes.items():
            column = np.frombuffer(data[spans[name]], COLUMNS[name].dtype).reshape(shape)
            _fill(column, [piece[name] for piece in pieces if name in piece])
            columns[name] = np.cumsum(column, out=column) if name.endswith("_ends") else column
        metadata["fingerprint"] = _fingerprint(metadata, columns)
        metadata["crc32"] = _checksum(metadata, data)
        memory.view[: len(head)] = _header(metadata, shapes)[0]
        return cls(compact(memory))

    @classmethod
    def parse(cls, block: Block, name: str) -> Manifest:
        """Open a block that came from a file, and so may be anything."""
        view = memoryview(block) if isinstance(block, bytes) else block.view
        try:
            length = int.from_bytes(view[:8], "little")
            metadata = json.loads(bytes(view[8 : 8 + min(length, LONGEST_HEADER)]))["__metadata__"]
            if metadata["format"] != _FORMAT:
                raise KeyError(_FORMAT)
            version = metadata["version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DataError(
                f"{name} is not a manifest; make one with `torchbucket index`"
            ) from None
        if version not in ("1", _VERSION):
            raise DataError(f"{name} is a manifest of version {version}; upgrade torchbucket")
        try:
            manifest = cls(block)
            manifest._verify(view[: 8 + length])
            if version == "1" and manifest.format == "lines":
                return manifest._in_chunks()
        except (
            ValueError,
            OverflowError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            StopIteration,
        ) as error:
            raise DataError(f"{name} is damaged ({error}); delete it and make it again") from None
        return manifest

    def _with(
        self, pieces: Sequence[Piece], classes: Sequence[str], more: Mapping[str, str]
    ) -> Manifest:
        notes = {name: note for name, note in self.metadata.items() if name in _INHERITED}
        pieces = [*pieces, *self.pieces("orphans")]
        return Manifest.build(
            self.root, pieces, classes, self.skipped, {**notes, **more}, self.format
        )

    def _of_lines(self, pieces: Sequence[Piece]) -> Manifest:
        notes = {name: note for name, note in self.metadata.items() if name not in _ALWAYS}
        return Manifest.build(self.root, pieces, (), self.skipped, notes, "lines")

    def _in_chunks(self) -> Manifest:
        """Version 1 guessed encodings. Such lines stay apart, so that a bad one spoils no other."""
        pieces, encodings = list(self.pieces("objects")), self._array("encodings")
        for lines in self.pieces("chunks"):
            objects = lines["objects"]
            pieces.append(in_chunks(lines, (np.diff(objects) != 0) | (encodings[objects[1:]] != 0)))
        return self._of_lines(pieces)

    def _below_samples(self) -> list[Piece]:
        return [piece for table in ("rows", "chunks", "objects") for piece in self.pieces(table)]

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self._array(name).shape for name in COLUMNS if name in self.columns}

    def _array(self, name: str) -> NDArray[Any]:
        array = np.asarray(self.columns[name])
        return array.reshape(-1, self._etag_width) if name == "etags" else array

    def _verify(self, head: memoryview) -> None:
        if _checksum(self.metadata, self._data) != self.checksum:
            raise ValueError("its checksum does not match")
        if head != _header(self.metadata, self._shapes())[0]:
            raise ValueError("its header does not match its columns")
        names = [*self.classes, *self.field_names, *self.metadata.values()]
        if not all(isinstance(name, str) for name in names):
            raise ValueError("its names are not text")
        arrays = {name: self._array(name) for name in self.columns}
        check_columns(arrays, len(self.classes), len(self.field_names))


def compact(memory: SharedMemory) -> Block:
    return memory if len(memory.view) >= _SHARED_FROM_BYTES else bytes(memory.view)


def _header(
    metadata: dict[str, str], shapes: dict[str, tuple[int, ...]]
) -> tuple[bytes, dict[str, slice]]:
    tensors = []
    for name, shape in shapes.items():
        dtype = COLUMNS[name].dtype
        tensors.append((name, _SAFETENSORS[dtype], shape, math.prod(shape) * int(dtype[-1])))
    return encode_header(metadata, tensors)


def _fingerprint(metadata: dict[str, str], columns: Piece) -> str:
    """Saved states hold it, so it does not depend on how lines are grouped into chunks."""
    digest = hashlib.sha256((metadata["classes"] + metadata.get("fields", "")).encode())
    are_lines = "row_starts" in columns
    for name in _FINGERPRINTED:
        if are_lines and name in ("labels", "objects", "offsets", "lengths"):
            for piece in one_by_one(columns):
                digest.update(piece[name].data)
        elif name in columns and not (are_lines and name.startswith("row")):
            digest.update(columns[name].data)
    return digest.hexdigest()[:32]


def _checksum(metadata: dict[str, str], data: memoryview) -> str:
    others = json.dumps({name: value for name, value in metadata.items() if name != "crc32"})
    return f"{zlib_ng.crc32(data, zlib_ng.crc32(others.encode())):08x}"


def _fill(column: NDArray[Any], arrays: Sequence[NDArray[Any]]) -> None:
    """An array that is narrower than its column is padded with zeros."""
    row = 0
    for array in arrays:
        column[(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
        row += len(array)
