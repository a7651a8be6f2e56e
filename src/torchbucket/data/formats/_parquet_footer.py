"""Footers for single row groups, so that reading one needs neither its file's nor a request for it.

A shuffle takes each row group from another file, and a large file's footer is a third as large as
one of its row groups. pyarrow cannot write a part of a footer, so these few Thrift structures are
put together here, in the compact encoding. The numbers of their fields are from parquet.thrift.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

MAGIC = b"PAR1"
_BYTE, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 3, 5, 6, 7, 8, 9, 10, 12
_TYPES = "BOOLEAN INT32 INT64 INT96 FLOAT DOUBLE BYTE_ARRAY FIXED_LEN_BYTE_ARRAY".split()  # noqa: SIM905
# pyarrow has no name for Hadoop's LZ4, and says LZ4 for the format's LZ4_RAW.
_CODECS = "UNCOMPRESSED SNAPPY GZIP LZO BROTLI UNKNOWN ZSTD LZ4".split()  # noqa: SIM905


class ColumnChunk(NamedTuple):
    start: int
    length: int
    dictionary_length: int
    values: int
    codec: int


class Footer:
    """A file's own. `data` ends with its length and `MAGIC`, and `file` is pyarrow's for it."""

    def __init__(self, data: bytes, file: Any, file_size: int) -> None:
        self.data, self.metadata, self.schema = data, file.metadata, file.schema_arrow
        self._paths, self._data_end = file.reader.column_paths, file_size - len(data)

    def layout(self, names: list[str]) -> dict[str, Any]:
        """What the footers of all its row groups share, for reading these columns. It is JSON."""
        (start, stop), leaves = _Cursor(self.data).find(2), self.metadata.schema
        return {
            "schema": base64.b64encode(self.data[start:stop]).decode(),
            "arrow": base64.b64encode(self.schema.remove_metadata().serialize()).decode(),
            "created_by": self.metadata.created_by or "",  # readers work round writers' faults
            "types": [_TYPES.index(leaves.column(n).physical_type) for n in range(len(leaves))],
            "leaves": [leaf for leaf, path in enumerate(self._paths) if path[0] in names],
            "names": names,
        }

    def chunks(self, group: int, leaves: list[int]) -> list[ColumnChunk]:
        return list(map(self._chunk, map(self.metadata.row_group(group).column, leaves)))

    def _chunk(self, part: Any) -> ColumnChunk:
        start = first_page = part.data_page_offset
        if 0 < (part.dictionary_page_offset or 0) < start:
            start = part.dictionary_page_offset
        length, codec = part.total_compressed_size, part.compression.removesuffix("_RAW")
        if part.file_path or not 0 < start < start + length <= self._data_end:
            raise ValueError(f"its column {part.path_in_schema} at byte {start:,} lies outside it")
        return ColumnChunk(start, length, first_page - start, part.num_values, _CODECS.index(codec))


def footer_for(layout: dict[str, Any], rows: int, chunks: Sequence[ColumnChunk]) -> bytes:
    """The end of a file that has `MAGIC` and then only these chunks, one after another."""
    wanted, columns, at = dict(zip(layout["leaves"], chunks, strict=True)), [], len(MAGIC)
    for leaf, kind in enumerate(layout["types"]):
        _, length, dictionary, values, codec = wanted.get(leaf, (0,) * 5)
        fields = [
            (1, _I32, _int(kind)),
            (2, _LIST, _list(_I32, [])),
            (3, _LIST, _list(_BINARY, [])),
        ]
        fields += [(4, _I32, _int(codec)), (5, _I64, _int(values))]
        fields += [(n, _I64, _int(v)) for n, v in [(6, length), (7, length), (9, at + dictionary)]]
        fields += [(11, _I64, _int(at))] * bool(dictionary)
        columns.append(_struct((2, _I64, _int(at)), (3, _STRUCT, _struct(*fields))))
        at += length
    group = _struct((1, _LIST, _list(_STRUCT, columns)), (2, _I64, _int(at)), (3, _I64, _int(rows)))
    arrow = _struct((1, _BINARY, _text("ARROW:schema")), (2, _BINARY, _text(layout["arrow"])))
    body = _struct(
        (1, _I32, _int(1)),
        (2, _LIST, base64.b64decode(layout["schema"])),
        (3, _I64, _int(rows)),
        (4, _LIST, _list(_STRUCT, [group])),
        (5, _LIST, _list(_STRUCT, [arrow])),
        (6, _BINARY, _text(layout["created_by"])),
    )
    return body + len(body).to_bytes(4, "little") + MAGIC


def page_size(header: bytes) -> int:
    """Of a page once it is decompressed."""
    return _Cursor(header[_Cursor(header).find(2)[0] :]).number() >> 1


def _varint(number: int) -> bytes:
    pieces = bytearray()
    while number > 0x7F:
        pieces.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*pieces, number])


def _int(number: int) -> bytes:
    return _varint(number << 1)


def _text(text: str) -> bytes:
    return _varint(len(encoded := text.encode())) + encoded


def _list(kind: int, items: list[bytes]) -> bytes:
    return bytes([0xF0 | kind]) + _varint(len(items)) + b"".join(items)


def _struct(*fields: tuple[int, int, bytes]) -> bytes:
    return b"".join([bytes([kind, number << 1]) + value for number, kind, value in fields]) + b"\0"


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def find(self, wanted: int | None) -> tuple[int, int]:
        """Where the value of a field of this structure lies. With None, go to its end."""
        number = 0
        while header := self._byte():
            number = number + (header >> 4) if header >> 4 else self.number() >> 1
            start = self._at
            if header & 15 >= _BYTE:  # a true or false is all in its header
                self._skip(header & 15)
            if number == wanted:
                return start, self._at
        if wanted:
            raise ValueError(f"a Thrift structure lacks its field {wanted}")
        return self._at, self._at

    def number(self) -> int:
        value = shift = 0
        while (byte := self._byte()) > 0x7F:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _skip(self, kind: int) -> None:
        if kind == _STRUCT:
            self.find(None)
        elif kind in (_LIST, _SET):
            count, inner = divmod(self._byte(), 16)
            for _ in range(self.number() if count == 15 else count):
                self._skip(inner)
        else:
            size = 1 if kind <= _BYTE else 8 if kind == _DOUBLE else self.number()
            self._at += size if kind <= _BYTE or kind in (_DOUBLE, _BINARY) else 0
