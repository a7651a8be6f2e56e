"""The format of text files, in which each line that is not blank is a row."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.archive_formats import ZIP_STARTS
from torchbucket._util.progress import format_bytes
from torchbucket._util.text import not_decodable
from torchbucket.data._item import Item, whole_item
from torchbucket.data.formats._format import Chunk, Format, index_chunks
from torchbucket.data.formats._strands import Pick
from torchbucket.data.manifest._columns import ENCODINGS, Piece, pack
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._line_chunks import in_chunks
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import Note
from torchbucket.storage import Reader, Selection, StoreConfig, Uri

# Spark and Hadoop leave _SUCCESS and the like beside their parts.
BESIDE_LINES = ["_*", "*/_*", "*.manifest"]

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_GB18030_MARK = "\ufeff".encode("gb18030")
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2"}
_LF, _CR, _SPACE = b"\n\r "
_CHUNK = 4 << 20
_LONGEST_LINE = 64 << 20
_JSON_DOCUMENT = re.compile(r'\[\s*\{\s*"|\[ *[\r\n]\s*["\[\d-]|\{ *[\r\n]\s*"')


class Lines(Format):
    name = "lines"
    _columns = ("objects", "offsets", "lengths", "line_numbers", "encodings", "row_starts")
    _unpacks = _can_narrow = True

    def __init__(self, encoding: str = "utf-8") -> None:
        self._encoding = encoding

    def decode(self, data: bytes, chunk: Chunk) -> list[Item]:
        uri, _, count, manifest, number, first, store, info = chunk
        columns, lines = manifest.columns, [data]
        if count > 1:
            starts, gap = columns["row_starts"][first : first + count], columns["gaps"][number]
            base = starts[0]
            lines = [data[start - base : stop - base - gap] for start, stop in pairwise(starts)]
            lines.append(data[starts[-1] - base :])
        line_number = _line_number(manifest, number, first)
        if recorded := columns["encodings"][manifest.object_of(number)]:
            encoding = ENCODINGS[recorded] or manifest.metadata["encoding"]
            try:
                lines = [line.decode(encoding).encode() for line in lines]
            except UnicodeDecodeError:
                raise not_decodable(f"{uri}:{line_number}", encoding) from None
        return [
            line_item(line, store.bucket, info.key, f"{uri}:{n}")
            for n, line in enumerate(lines, line_number)
        ]

    def _group_chunks(self, manifest: Manifest) -> tuple[Any, Any]:
        """By the 64 KiB that they start in, so that every index of these files gives one order."""
        names = "objects", "offsets", "lengths", "row_ends"
        objects, offsets, lengths, ends = (np.asarray(manifest.columns[name]) for name in names)
        lasts = np.flatnonzero(
            np.append((np.diff(objects) != 0) | (np.diff(offsets >> 16) != 0), 1)
        )
        return ends[lasts], (offsets + lengths)[lasts] - offsets[np.append(0, lasts[:-1] + 1)]

    def _picker(self, data: bytes, chunk: Chunk) -> Pick:
        uri, _, count, manifest, number, first, store, info = chunk
        if manifest.columns["encodings"][manifest.object_of(number)]:
            return super()._picker(data, chunk)
        starts, gap = manifest.columns["row_starts"], manifest.columns["gaps"][number]
        last, shift = first + count - 1, _line_number(manifest, number, first) - first
        bucket, key = store.bucket, info.key

        def pick(row: int) -> Item:
            line = data[starts[row] : starts[row + 1] - gap if row < last else None]
            return line_item(line, bucket, key, f"{uri}:{row + shift}")

        return pick

    def _scan(self, file: Reader, note: Note) -> list[Piece]:
        own, pieces = self._encoding, []
        for block in line_blocks(file, own, _CHUNK):
            own, (data, offset, starts, stops, numbers, _) = block.encoding, block
            try:
                if len(stops) and not (own == "utf-8" and data.isascii()):
                    data[: stops[-1]].decode(own)
            except UnicodeDecodeError as error:
                line = numbers[stops.searchsorted(error.start, "right")]
                raise not_decodable(f"{file.uri}, line {line},", own) from None
            lines = pack(offsets=offset + starts, lengths=stops - starts, line_numbers=numbers)
            pieces.append(in_chunks(lines))
            note(file.tell())
        return [pack(encodings=[ENCODINGS.index(own if own in ENCODINGS else "")]), *pieces]

    def _narrow(self, manifest: Manifest, chunk: int, rows: range) -> tuple[int, int]:
        (start, stop), starts = manifest.range_of(chunk), manifest.columns["row_starts"]
        if rows.stop < manifest.columns["row_ends"][chunk]:
            stop = start + starts[rows.stop] - manifest.columns["gaps"][chunk]
        return start + starts[rows.start], stop

    def _sample_name(self, manifest: Manifest, rows: range) -> str:
        chunk = manifest.chunk_of(rows[0])
        return f"{manifest.key(manifest.object_of(chunk))}:{_line_number(manifest, chunk, rows[0])}"

    def _row_id(self, manifest: Manifest, row: int, uri: str, etag: str) -> str:
        start, stop = self._narrow(manifest, manifest.chunk_of(row), range(row, row + 1))
        return f"{uri} {etag} {start}-{stop}"


def line_item(line: bytes, bucket: str, key: str, uri: str) -> Item:
    """Without the byte order mark that is left where files were joined."""
    return whole_item(line.removeprefix(codecs.BOM_UTF8), bucket, key, uri)


def _line_number(manifest: Manifest, chunk: int, row: int) -> int:
    return manifest.columns["line_numbers"][chunk] + row - manifest.rows_in(chunk).start


def find_text_files(uris: Sequence[Uri], config: StoreConfig | None, but: Uri | None) -> Manifest:
    return find_objects(uris, config, Selection(exclude=BESIDE_LINES), but)


def encoding_of_lines(encoding: str) -> str:
    if encoding in _UNITS or "\r\n".encode(encoding) == b"\r\n":
        return encoding
    if encoding != "utf-16":
        raise ConfigError(f"lines cannot be read in {encoding}; save the files as UTF-8")
    return "utf-16-le"  # as Windows means it; a byte order mark overrides this


def index_lines(
    objects: Manifest, encoding: str, saved_at: Uri | None, config: StoreConfig | None
) -> Manifest:
    chosen = {} if encoding == "utf-8" else {"encoding": encoding}
    options = ["lines", *chosen.values()]
    return index_chunks(Lines(encoding), objects, options, chosen, saved_at, config)


class LineBlock(NamedTuple):
    """The bytes from `offset` in a file, and where the lines lie in them."""

    data: bytes
    offset: int
    starts: np.ndarray
    stops: np.ndarray
    numbers: np.ndarray
    encoding: str


def line_blocks(file: Any, encoding: str, size: int) -> Iterator[LineBlock]:
    """A file's lines that are not blank, about `size` bytes at a time."""
    data = file.read(size)
    is_last = len(data) < size
    # Lines are found by their bytes, so the mark has to be known here and not only when decoding.
    mark = next(filter(data.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, encoding)
    if encoding == "gb18030" and data.startswith(_GB18030_MARK):
        mark = _GB18030_MARK
    data, offset, lines_before = data[len(mark) :], len(mark), 0
    _require_lines(file, data, encoding)
    unit = np.dtype(_UNITS.get(encoding, "u1"))
    line_end = 0
    while data:
        units = np.frombuffer(data, unit, len(data) // unit.itemsize)
        line_end = line_end or _line_end_in(units)
        stops = np.flatnonzero(units == (line_end or _LF))
        if is_last:
            stops = np.append(stops, len(units))
        used = 0
        if len(stops):
            used = min(len(data), (int(stops[-1]) + 1) * unit.itemsize)
            yield LineBlock(data, offset, *_lines_in(units, stops, lines_before), encoding)
        elif len(data) > _LONGEST_LINE:
            raise DataError(
                f"{file.uri}:{lines_before + 1} is longer than {format_bytes(_LONGEST_LINE)}"
            )
        if is_last:
            break
        more = file.read(size)
        data, is_last = data[used:] + more, len(more) < size
        offset, lines_before = offset + used, lines_before + len(stops)


def _require_lines(file: Reader, start: bytes, encoding: str) -> None:
    """Refuse other kinds of files, which would be cut at places that mean nothing."""
    text = start.decode(encoding, "replace").lstrip()
    if start.startswith(b"PAR1\x15"):
        raise DataError(f"{file.uri} is Parquet; read it with from_parquet")
    if start.startswith(ZIP_STARTS) or "\0" in text[:1024]:
        raise DataError(
            f"{file.uri} is not text in {encoding}. For a zip or tar, use from_archive; for UTF-16 "
            'without a byte order mark, pass encoding="utf-16-le"'
        )
    if _JSON_DOCUMENT.match(text) or (text[:1] == "[" and file.key.lower().endswith(".json")):
        first, _, rest = text.replace("\r", "\n").partition("\n")
        try:
            json.loads(first)
            is_document = not rest.strip() and not file.key.lower().endswith((".jsonl", ".ndjson"))
        except (ValueError, RecursionError):
            is_document = True
        if is_document:
            kind = "array" if text[0] == "[" else "object"
            raise DataError(
                f"{file.uri} is one JSON {kind}, not JSON Lines with a sample on each line. "
                "Convert it, for example with `jq -c '.[]'`"
            )


def _line_end_in(units: np.ndarray) -> int:
    """LF, or CR as old Macs wrote; 0 while that is open."""
    if _LF in units:
        return _LF
    return _CR if ((units[:-1] == _CR) & (units[1:] != _CR)).any() else 0


def _lines_in(units: np.ndarray, stops: np.ndarray, lines_before: int) -> tuple[Any, Any, Any]:
    """The lines that end at `stops`, without their ends and without the blank ones."""
    starts = np.concatenate([[0], stops[:-1] + 1])
    stops = stops.copy()
    filled = np.flatnonzero(stops > starts)
    while len(
        filled := filled[(stops[filled] > starts[filled]) & (units[stops[filled] - 1] == _CR)]
    ):
        stops[filled] -= 1  # twice, where a program wrote CRLF through a text file on Windows
    is_kept = stops > starts
    for line in np.flatnonzero(is_kept)[units[starts[is_kept]] <= _SPACE].tolist():
        is_kept[line] = units[starts[line] : stops[line]].max() > _SPACE
    short = np.flatnonzero(is_kept & (stops - starts == 3))  # perhaps a joined file's mark alone
    is_kept[short] = (units[starts[short, None] + np.arange(3)] != list(codecs.BOM_UTF8)).any(1)
    kept, width = np.flatnonzero(is_kept), units.itemsize
    return starts[kept] * width, stops[kept] * width, lines_before + 1 + kept
