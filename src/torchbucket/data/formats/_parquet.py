"""The format of Parquet files, in which a row group is a chunk. `_parquet_index.py` finds them.

A chunk's note is a JSON list: the number of its file's layout, and then the five numbers of each
wanted `ColumnChunk`. A large row group is read as a strand, a window at a time.
"""

from __future__ import annotations

import base64
import io
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

import numpy as np

from torchbucket._errors import ConfigError
from torchbucket.data._item import whole_item
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.formats._parquet_footer import MAGIC, ColumnChunk, footer_for
from torchbucket.data.formats._strands import Pick, RangeAhead, Strand
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._windows import Windows, count_lanes, window_bytes
from torchbucket.storage import Future, ObjectInfo, Op, Store, run_all

LARGEST_WHOLE = 8 << 20  # decoded
_GROUPS_SAMPLED = 1 << 16
_LARGEST_GAP = 4 << 10
_PAGE_BUFFER = 256 << 10
_MOST_BYTES_OF_A_CODE = 4  # a text column with fewer for each row has only a dictionary's numbers


def arrow() -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError("Parquet needs pyarrow: pip install 'torchbucket[parquet]'") from error
    return pyarrow, pyarrow.parquet


def partitions_in(key: str) -> dict[str, str | None]:
    """Hive's folders, such as `lang=en/`."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in key.split("/")[:-1] if "=" in folder)
    return {name: None if text == "__HIVE_DEFAULT_PARTITION__" else text for name, text in pairs}


def fetch_columns(store: Store, info: ObjectInfo, columns: Sequence[ColumnChunk]) -> Op[list[Any]]:
    """Neighbours share a request."""
    pieces: list[Any] = []
    while (first := len(pieces)) < len(columns):
        start, count = columns[first].start, 1
        stop = start + columns[first].length
        for column in columns[first + 1 :]:
            if not 0 <= column.start - stop <= _LARGEST_GAP:
                break
            stop, count = column.start + column.length, count + 1
        data = memoryview((yield from store.read(info, start, stop)))
        pieces += [data[c.start - start :][: c.length] for c in columns[first : first + count]]
    return pieces


def column_names(manifest: Manifest) -> list[str]:
    return list(_described(manifest.metadata["parquet"])["schema"].names)


def column_of(chunk_at: Callable[[int], Chunk], manifest: Manifest, name: str) -> list[Any]:
    """Each sample's cell. Only that column's bytes are fetched."""

    def read(number: int) -> Op[list[Any]]:
        group = _RowGroup(chunk := chunk_at(number), name)
        data = yield from fetch_columns(chunk.store, chunk.info, group.columns)
        try:
            return [row[name] for row in map(group.picker_of(data), manifest.rows_in(number))]
        except (ValueError, OSError, LookupError) as error:
            raise Parquet()._not_decodable(chunk, error) from error

    futures = (Future(read, number) for number in range(len(manifest.columns["offsets"])))
    cells = [cell for found in run_all(futures) for cell in found]
    return cells if manifest.chosen is None else list(map(cells.__getitem__, manifest.chosen))


class Parquet(Format):
    name = "parquet"
    _columns = (*Format._columns, "unzipped_sizes", "line_numbers")

    def _fetch(self, chunks: Sequence[Chunk]) -> Op[list[Any]]:
        return fetch_columns(chunks[0].store, chunks[0].info, _read_note(chunks[0])[1])

    def _picker(self, data: Any, chunk: Chunk) -> Pick:
        return _RowGroup(chunk).picker_of(data)

    def _open_strand(self, chunk: Chunk, size: int, rows: int) -> Strand:
        return _InPieces(chunk, size, rows)

    def _windows(self, manifest: Manifest) -> tuple[Windows, Any]:
        ends = np.asarray(manifest.columns["row_ends"])
        sizes = np.asarray(manifest.columns["unzipped_sizes"])
        held = int(manifest.metadata["held_bytes"])
        some = sizes[:: len(sizes) // _GROUPS_SAMPLED + 1]
        usual = np.average(np.where(some > LARGEST_WHOLE, held + (3 << 20), some), weights=some)
        are_large, total = sizes > LARGEST_WHOLE, int(sizes.sum())
        lanes = count_lanes(sizes, usual, are_long=2 * sizes[are_large].sum() > total)
        if not are_large.any():  # without copies, since there may be many millions
            return Windows(ends, ~are_large, lanes, total), sizes
        rows = np.diff(ends, prepend=0)
        each = np.where(
            are_large, np.clip(rows * window_bytes(lanes, held) // sizes, 1, rows), rows
        )
        counts = -(-rows // each)
        groups = np.repeat(np.arange(len(rows)), counts)
        places = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
        stops = np.minimum((ends - rows)[groups] + (places + 1) * each[groups], ends[groups])
        window_sizes = (sizes * (each / rows)).astype(np.int64)[groups]
        return Windows(stops, places == 0, lanes, total), window_sizes

    def _sample_name(self, manifest: Manifest, rows: range) -> str:
        """By its place in the file, whichever row groups a filter has left out."""
        chunk = manifest.chunk_of(rows[0])
        number = manifest.columns["line_numbers"][chunk] + rows[0] - manifest.rows_in(chunk).start
        return f"{manifest.key(manifest.object_of(chunk))}:{number}"

    def _row_id(self, manifest: Manifest, row: int, uri: str, etag: str) -> str:
        chunk = manifest.chunk_of(row)
        place = f"{manifest.range_of(chunk)[0]} {row - manifest.rows_in(chunk).start}"
        return f"{uri} {etag} {place} {_described(manifest.metadata['parquet'])['digest']}"


@lru_cache(16)
def _described(text: str) -> dict[str, Any]:
    pa, described = arrow()[0], json.loads(text)
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(described["schema"])))
    return described | {"schema": schema}  # type: ignore[no-any-return]


def _read_note(chunk: Chunk) -> tuple[int, list[ColumnChunk]]:
    layout, *columns = json.loads(chunk.note)
    return layout, [ColumnChunk(*column) for column in columns]


class _RowGroup:
    """With `only`, it has just that column."""

    def __init__(self, chunk: Chunk, only: str | None = None) -> None:
        self._chunk, self._all = chunk, _described(chunk.manifest.metadata["parquet"])
        number, self.columns = _read_note(chunk)
        self._layout = self._all["layouts"][number]
        self.footer = footer_for(self._layout, chunk.rows, self.columns)
        if only is not None:
            self._keep_only(only)

    @property
    def names(self) -> list[str]:
        return self._layout["names"]  # type: ignore[no-any-return]

    def open(self, source: Any, **options: Any) -> Any:
        (pa, pq), rows = arrow(), self._chunk.rows
        metadata = pq.read_metadata(pa.BufferReader(MAGIC + self.footer))
        # Spelt out, a text that many rows share could take any amount of memory.
        coded = [
            leaf.path
            for column, number in zip(self.columns, self._layout["leaves"], strict=True)
            if (leaf := metadata.schema.column(number)).physical_type == "BYTE_ARRAY"
            and leaf.path in self.names
            and column.length - column.dictionary_length < _MOST_BYTES_OF_A_CODE * rows
            and column.dictionary_length
        ]
        options |= {"read_dictionary": coded, "page_checksum_verification": True}
        return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, **options)

    def picker_of(self, data: Sequence[Any]) -> Pick:
        """From the bytes of its columns."""
        chunk, source = self._chunk, arrow()[0].BufferReader(b"".join([MAGIC, *data, self.footer]))
        table = self.open(source).read_row_group(0, self.names, use_threads=False)
        return self.picker(table, range(chunk.first_row, chunk.first_row + chunk.rows))

    def _keep_only(self, name: str) -> None:
        pa, pq = arrow()
        paths = pq.ParquetFile(pa.BufferReader(MAGIC + self.footer)).reader.column_paths
        pairs = zip(self._layout["leaves"], self.columns, strict=True)
        kept = {leaf: column for leaf, column in pairs if paths[leaf][0] == name}
        self._layout = self._layout | {"leaves": list(kept), "names": [name] * bool(kept)}
        self.columns = list(kept.values())
        self.footer = footer_for(self._layout, self._chunk.rows, self.columns)

    def picker(self, table: Any, rows: range) -> Pick:
        chunk, pa, first = self._chunk, arrow()[0], rows.start
        if self.names and table.num_rows != len(rows):
            raise ValueError(f"it has {table.num_rows:,} rows, and its footer says {len(rows):,}")
        key = chunk.manifest.key(chunk.manifest.object_of(chunk.number))
        folders, fixed, columns = partitions_in(self._all["prefix"] + key), dict[str, Any](), []
        for field in self._all["schema"]:
            text = folders.get(field.name)
            if field.name not in self.names:
                fixed[field.name] = text and pa.scalar(text).cast(field.type).as_py()
                continue
            fixed[field.name], column = None, table.column(field.name)
            if column.type != field.type and not pa.types.is_dictionary(column.type):
                column = column.cast(field.type)
            is_one = getattr(column, "num_chunks", 0) == 1
            columns.append((field.name, column.chunk(0) if is_one else column))
        files, label = self._all["files"], chunk.manifest.metadata.get("label")
        relabel = list(map(chunk.manifest.classes.index, self._all["classes"]))

        def pick(row: int) -> dict[str, Any]:
            values = fixed.copy()
            for name, column in columns:
                values[name] = column[row - first].as_py()
            if label and (number := values[label]) is not None and number >= 0:
                values[label] = relabel[number]
            for name in files:
                if (cell := values[name]) and cell["bytes"] is not None:
                    place = f"/{cell['path'] or name}"
                    names = chunk.store.bucket, chunk.info.key + place, chunk.uri + place
                    values[name] = whole_item(cell["bytes"], *names)
            return values

        return pick


class _InPieces:
    """A row group as a strand, whose windows have `rows` rows and about `size` bytes."""

    def __init__(self, chunk: Chunk, size: int, rows: int) -> None:
        self._group, self._rows, self._next_row = _RowGroup(chunk), rows, chunk.first_row
        self._file = _Columns(chunk, self._group.columns, len(self._group.footer), size // 2)
        self._batches: Iterator[Any] | None = None

    def read(self, rows: range) -> Pick:
        group, pieces = self._group, []
        if self._batches is None:
            file = group.open(self._file, buffer_size=_PAGE_BUFFER)
            self._batches = file.iter_batches(self._rows, [0], group.names, use_threads=False)
        while group.names and self._next_row < rows.stop:
            if (batch := next(self._batches, None)) is None:
                raise ValueError("it has fewer rows than its footer says")
            start, self._next_row = self._next_row, self._next_row + batch.num_rows
            if self._next_row > rows.start:
                pieces.append(batch.slice(max(0, rows.start - start)))
        return group.picker(pieces and arrow()[0].Table.from_batches(pieces), rows)

    def close(self) -> None:
        self._batches = None
        self._file.close()


class _Columns(io.RawIOBase):
    """The file that a row group's footer describes. pyarrow reads each column of it in order."""

    def __init__(
        self, chunk: Chunk, columns: Sequence[ColumnChunk], footer_size: int, ahead: int
    ) -> None:
        self._starts = list(accumulate((column.length for column in columns), initial=len(MAGIC)))
        self._reached, self._position = self._starts[:-1], 0
        self._size = self._starts[-1] + footer_size
        self._sources = [
            RangeAhead(chunk.store, chunk.info, start, start + length, ahead * length // self._size)
            for start, length, *_ in columns
        ]

    def read(self, size: int = -1, /) -> bytes:
        number, pieces = bisect_right(self._starts, self._position) - 1, []
        if self._reached[number] != self._position:
            raise ValueError("pyarrow has read a column out of order")
        while size and (piece := self._sources[number].read(size)):
            pieces.append(piece)
            size -= len(piece)
        self._position = self._reached[number] = self._position + sum(map(len, pieces))
        return b"".join(pieces)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def close(self) -> None:
        for source in self._sources:
            source.close()
