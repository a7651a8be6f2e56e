"""Indexing the lines of text objects."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable

import numpy as np

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.archive_formats import ZIP_STARTS
from torchbucket._util.progress import format_bytes
from torchbucket._util.text import not_decodable
from torchbucket.data.manifest._columns import ENCODINGS, Piece, pack
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import (
    Note,
    indexed_once,
    refuse_compressed,
    scan_objects,
)
from torchbucket.storage import Reader, Selection, StoreConfig, Uri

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


def index_lines(
    uris: Uri | Iterable[Uri], encoding: str, saved_at: Uri | None, config: StoreConfig | None
) -> Manifest:
    if encoding not in _UNITS and "\r\n".encode(encoding) != b"\r\n":
        if encoding != "utf-16":
            raise ConfigError(f"lines cannot be read in {encoding}; save the files as UTF-8")
        encoding = "utf-16-le"  # as Windows means it; a byte order mark overrides this
    chosen = {} if encoding == "utf-8" else {"encoding": encoding}
    # Spark and Hadoop leave _SUCCESS and the like beside their parts.
    objects = find_objects(uris, config, Selection(exclude=["_*", "*/_*", "*.manifest"]), saved_at)

    def index(notes: dict[str, str]) -> Manifest:
        pieces = list(objects.pieces("objects"))
        scanned = scan_objects(objects, config, lambda file, note: _scan(file, note, encoding))
        for number, (own, found) in enumerate(scanned):
            pieces.append(pack(encodings=[ENCODINGS.index(own if own in ENCODINGS else "")]))
            for piece in found:
                shape = piece["offsets"].shape
                same = {"objects": np.int32(number), "labels": np.int32(-1)}
                pieces.append(piece | {n: np.broadcast_to(v, shape) for n, v in same.items()})
        if not any(len(piece.get("offsets", ())) for piece in pieces):
            raise DataError(f"there is no line of text in {objects.root}{objects.key(0)}")
        return Manifest.build(objects.root, pieces, notes=notes | chosen)

    return indexed_once(objects, ["lines", *chosen.values()], index, saved_at, config)


def _scan(file: Reader, note: Note, encoding: str) -> tuple[str, list[Piece]]:
    """The file's encoding, and where its lines are."""
    data = file.read(_CHUNK)
    refuse_compressed(file, data, "")
    # Lines are found by their bytes, so the mark has to be known here and not only when decoding.
    mark = next(filter(data.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, encoding)
    if encoding == "gb18030" and data.startswith(_GB18030_MARK):
        mark = _GB18030_MARK
    data, offset, lines_before, pieces = data[len(mark) :], len(mark), 0, []
    _require_lines(file, data, encoding)
    unit = np.dtype(_UNITS.get(encoding, "u1"))
    line_end = 0
    while data:
        is_last = file.tell() == file.size
        units = np.frombuffer(data, unit, len(data) // unit.itemsize)
        line_end = line_end or _line_end_in(units)
        stops = np.flatnonzero(units == (line_end or _LF))
        if is_last:
            stops = np.append(stops, len(units))
        used = 0
        if len(stops):
            used = min(len(data), (int(stops[-1]) + 1) * unit.itemsize)
            try:
                data[:used].decode(encoding)
            except UnicodeDecodeError as error:
                line = lines_before + 1 + int(stops.searchsorted(error.start // unit.itemsize))
                raise not_decodable(f"{file.uri}, line {line},", encoding) from None
            pieces.append(_lines_in(units, stops, offset, lines_before))
        elif len(data) > _LONGEST_LINE:
            raise DataError(
                f"{file.uri}:{lines_before + 1} is longer than {format_bytes(_LONGEST_LINE)}"
            )
        if is_last:
            break
        note(file.tell())
        data = data[used:] + file.read(_CHUNK)
        offset, lines_before = offset + used, lines_before + len(stops)
    return encoding, pieces


def _require_lines(file: Reader, start: bytes, encoding: str) -> None:
    """Refuse other kinds of files, which would be cut at places that mean nothing."""
    text = start.decode(encoding, "replace").lstrip()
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


def _lines_in(units: np.ndarray, stops: np.ndarray, offset: int, lines_before: int) -> Piece:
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
    return pack(
        offsets=offset + starts[kept] * width,
        lengths=(stops - starts)[kept] * width,
        line_numbers=lines_before + 1 + kept,
    )
