"""The columns that a manifest may have, and packing values into them.

An *object* holds *chunks*, and a chunk holds *rows*: a whole object or a member of an archive has
one, and a stretch of a text file has one for each line. A *sample* is a row, or several with a
field name each. A column that would say nothing is left out: without `objects` chunk i is object
i, without `row_ends` row i is chunk i, and without `file_ends` or `rows` sample i is row i.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbucket.data.manifest._compression import CODECS

# Some rows of some columns. Here a column of ends holds lengths, so that pieces can be joined.
Piece = dict[str, NDArray[Any]]


class Column(NamedTuple):
    dtype: str
    table: str
    ends: str = ""  # for text: the column that says where each row's bytes end


# In the order of the file, widest first, so that every column is aligned.
COLUMNS = {
    "key_ends": Column("<i8", "objects"),
    "sizes": Column("<i8", "objects"),
    "offsets": Column("<i8", "chunks"),
    "lengths": Column("<i8", "chunks"),
    "line_numbers": Column("<i8", "chunks"),
    "unzipped_sizes": Column("<i8", "chunks"),
    "name_ends": Column("<i8", "chunks"),
    "row_ends": Column("<i8", "chunks"),
    "rows": Column("<i8", "samples"),
    "file_ends": Column("<i8", "samples"),
    "value_ends": Column("<i8", "samples"),
    "orphan_ends": Column("<i8", "orphans"),
    "labels": Column("<i4", "samples"),
    "objects": Column("<i4", "chunks"),
    "fields": Column("<i4", "chunks"),
    "crc32s": Column("<i4", "chunks"),
    "gaps": Column("<i4", "chunks"),
    "row_starts": Column("<u2", "rows"),
    "etags": Column("u1", "objects"),
    "encodings": Column("u1", "objects"),
    "compressions": Column("u1", "objects"),
    "keys": Column("u1", "objects", "key_ends"),
    "names": Column("u1", "chunks", "name_ends"),
    "values": Column("u1", "samples", "value_ends"),
    "orphans": Column("u1", "orphans", "orphan_ends"),
}

# The last, empty one stands for the encoding that the metadata names.
ENCODINGS = ("utf-8", "gb18030", "utf-16-le", "utf-16-be", "cp1252", "")

ROWS_AT_ONCE = 65536

_TEXT, _LOWER_HEX, _UPPER_HEX = 0, 1, 2
_HEX_ETAG = re.compile(r"([0-9a-f]{32})|([0-9A-F]{32})")
_ALL_LOWER_HEX = re.compile(r"[0-9a-f]*")


def pack(**columns: Any) -> Piece:
    """Each argument is a column's numbers, or its strings if it is text."""
    piece = {}
    for name, values in columns.items():
        dtype, _, ends = COLUMNS[name]
        if name == "etags":
            piece[name] = _pack_etags(values)
        elif ends:
            encoded = [text.encode("utf-8", "surrogateescape") for text in values]
            piece[ends] = np.fromiter(map(len, encoded), np.int64, len(encoded))
            piece[name] = np.frombuffer(b"".join(encoded), np.uint8)
        else:
            piece[name] = np.asarray(values).astype(dtype, copy=False)
    return piece


def runs(ends: NDArray[np.int64], rows: NDArray[np.int64]) -> Iterable[tuple[int, int]]:
    """The start and stop of each of `rows`, in a column of ends."""
    return zip(np.where(rows, ends[rows - 1], 0).tolist(), ends[rows].tolist(), strict=True)


def count_samples(columns: Mapping[str, Any]) -> int:
    if "row_ends" in columns and "rows" not in columns:
        return int(columns["row_ends"][-1])
    return len(columns["rows" if "rows" in columns else "labels"])


def check_columns(columns: Piece, classes: int, fields: int) -> None:
    """Raises ValueError unless they fit together, so that no read can go astray."""
    rows = {"objects": len(columns["sizes"]), "samples": count_samples(columns)}
    rows["chunks"] = len(columns.get("objects", columns["sizes"]))
    ends = {column.ends: len(columns[name]) for name, column in COLUMNS.items() if name in columns}
    if "row_ends" in columns:
        rows["rows"] = ends["row_ends"] = int(columns["row_ends"][-1])
        if not np.diff(columns["row_ends"], prepend=0).all() or "file_ends" in columns:
            raise ValueError("its column row_ends does not fit the others")
    elif "file_ends" in columns:
        ends["file_ends"] = rows["chunks"]
    elif rows["chunks"] != rows["samples"]:
        raise ValueError("it lacks file_ends")
    if ("gaps" in columns) != ("row_starts" in columns) or (
        "gaps" in columns and "rows" not in rows
    ):
        raise ValueError("it lacks gaps, row_starts or row_ends")
    ranges = {
        "labels": (-1, classes),
        "fields": (0, fields),
        "objects": (0, rows["objects"]),
        "rows": (0, rows.get("rows", 0)),
        "encodings": (0, len(ENCODINGS)),
        "compressions": (0, 1 + len(CODECS)),
    }
    for name, column in columns.items():
        count, is_text = len(column), bool(COLUMNS[name].ends)
        checks: list[Any] = [is_text or count == rows.get(COLUMNS[name].table, count)]
        if name in ends and count:
            checks += column[0] >= 0, column[-1] == ends[name], (column[1:] >= column[:-1]).all()
        if name in ranges and count:
            checks += ranges[name][0] <= column.min(), column.max() < ranges[name][1]
        if not all(checks):
            raise ValueError(f"its column {name} does not fit the others")


def unpack_etag(packed: memoryview) -> str:
    if packed[0] == _TEXT:
        return str(packed[1:], "utf-8", "replace").rstrip("\0")
    digits = packed[1:17].hex() if packed[0] == _LOWER_HEX else packed[1:17].hex().upper()
    return (
        digits + str(packed[17:], "utf-8", "replace").rstrip("\0") if len(packed) > 17 else digits
    )


def _pack_etags(etags: Sequence[str]) -> NDArray[np.uint8]:
    """A form byte, then 32 hex digits as 16 bytes if it starts with such, then the rest as text."""
    joined = "".join(etags)
    if set(map(len, etags)) == {32} and _ALL_LOWER_HEX.fullmatch(joined):
        table = np.full((len(etags), 17), _LOWER_HEX, np.uint8)
        table[:, 1:] = np.frombuffer(bytes.fromhex(joined), np.uint8).reshape(-1, 16)
        return table
    rows = []
    for etag in etags:
        match = _HEX_ETAG.match(etag)
        form = (_LOWER_HEX if match[1] else _UPPER_HEX) if match else _TEXT
        rest = bytes.fromhex(etag[:32]) + etag[32:].encode() if match else etag.encode()
        rows.append(bytes([form]) + rest)
    width = max(map(len, rows), default=1)
    padded = b"".join(row.ljust(width, b"\0") for row in rows)
    return np.frombuffer(padded, np.uint8).reshape(-1, width)
