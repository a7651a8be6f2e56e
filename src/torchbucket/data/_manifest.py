"""The table of a dataset's objects, in one block of memory that is also its file.

The block is a safetensors file, described in docs/formats.md. No row is a Python object, so
workers share the pages and never copy them.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from torchbucket._errors import DataError
from torchbucket._shared_memory import SharedMemory

_FORMAT, _VERSION = "torchbucket.manifest", "1"
_DTYPES = {"key_ends": "I64", "sizes": "I64", "labels": "I32", "etags": "U8", "keys": "U8"}
_NUMPY = {"I64": "<i8", "I32": "<i4", "U8": "u1"}
_LONGEST_HEADER = 100 << 20
_SHARED_FROM_BYTES = 1 << 20  # a smaller one is not worth two descriptors
_TEXT, _LOWER_HEX, _UPPER_HEX = 0, 1, 2
_HEX_ETAG = re.compile(r"([0-9a-f]{32})|([0-9A-F]{32})")
_ALL_LOWER_HEX = re.compile(r"[0-9a-f]*")

Block = bytes | SharedMemory


class Rows(NamedTuple):
    """Some rows, packed. A size of -1 is unknown, and a label of -1 is none."""

    keys: bytes
    key_lengths: NDArray[np.int64]
    sizes: NDArray[np.int64]
    labels: NDArray[np.int32]
    etags: NDArray[np.uint8]

    @classmethod
    def pack(
        cls, keys: Sequence[str], sizes: Sequence[int], etags: Sequence[str], labels: Sequence[int]
    ) -> Rows:
        encoded = [key.encode("utf-8", "surrogateescape") for key in keys]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        numbers = np.array(sizes, np.int64), np.array(labels, np.int32)
        return cls(b"".join(encoded), lengths, *numbers, _pack_etags(etags))


class Manifest:
    """Keys are relative to `root`; where that is empty, each is a whole URI."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.view = memoryview(block) if isinstance(block, bytes) else block.view
        length = int.from_bytes(self.view[:8], "little")
        header = json.loads(bytes(self.view[8 : 8 + length]))
        self._data = self.view[8 + length :]
        self._metadata: dict[str, str] = header["__metadata__"]
        self.root = self._metadata["root"]
        self.classes: list[str] = json.loads(self._metadata["classes"])
        self.skipped = int(self._metadata["skipped"])
        self.fingerprint, self.checksum = self._metadata["fingerprint"], self._metadata["crc32"]
        # One element of a memoryview is read several times faster than one of an array.
        columns = {name: self._data[slice(*header[name]["data_offsets"])] for name in _DTYPES}
        self._key_ends, self.sizes = columns["key_ends"].cast("q"), columns["sizes"].cast("q")
        self.labels = columns["labels"].cast("i")
        self._keys, self._etags = columns["keys"], columns["etags"]
        self._etag_width = int(header["etags"]["shape"][1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (self.block,)

    def __len__(self) -> int:
        return len(self.sizes)

    def key(self, row: int) -> str:
        start = self._key_ends[row - 1] if row else 0
        return str(self._keys[start : self._key_ends[row]], "utf-8", "surrogateescape")

    def etag(self, row: int) -> str:
        packed = self._etags[row * self._etag_width : (row + 1) * self._etag_width]
        if packed[0] == _TEXT:
            return str(packed[1:], "utf-8").rstrip("\0")
        digits = packed[1:17].hex() if packed[0] == _LOWER_HEX else packed[1:17].hex().upper()
        return digits + str(packed[17:], "utf-8").rstrip("\0") if len(packed) > 17 else digits

    def take(self, rows: NDArray[np.int64]) -> Manifest:
        """A manifest of these rows, in this order."""
        ends = np.asarray(self._key_ends)
        lengths = np.diff(ends, prepend=0)
        etags = np.asarray(self._etags).reshape(-1, self._etag_width)
        sizes, labels, pieces = np.asarray(self.sizes), np.asarray(self.labels), []
        for part in np.array_split(rows, len(rows) // 65536 + 1):
            spans = zip((ends[part] - lengths[part]).tolist(), ends[part].tolist(), strict=True)
            keys = b"".join([self._keys[start:stop] for start, stop in spans])
            pieces.append(Rows(keys, lengths[part], sizes[part], labels[part], etags[part]))
        return Manifest.build(self.root, pieces, self.classes, self.skipped)

    @classmethod
    def build(
        cls, root: str, pieces: Sequence[Rows], classes: Sequence[str] = (), skipped: int = 0
    ) -> Manifest:
        count = sum(len(piece.sizes) for piece in pieces)
        width = max(piece.etags.shape[1] for piece in pieces)
        shapes = dict.fromkeys(_DTYPES, (count,)) | {
            "etags": (count, width),
            "keys": (sum(len(piece.keys) for piece in pieces),),
        }
        metadata = {
            "format": _FORMAT,
            "version": _VERSION,
            "root": root,
            "classes": json.dumps(list(classes)),
            "skipped": str(skipped),
            "fingerprint": "0" * 32,  # stand-ins of the right length, until the data is there
            "crc32": "0" * 8,
        }
        head, spans = _header(metadata, shapes)
        memory = SharedMemory.allocate(len(head) + spans["keys"].stop)
        data = memory.view[len(head) :]
        columns = {
            name: np.frombuffer(data[spans[name]], _NUMPY[dtype]).reshape(shapes[name])
            for name, dtype in _DTYPES.items()
        }
        _fill(columns, pieces)
        digest = hashlib.sha256(metadata["classes"].encode())
        for name in ("key_ends", "keys", "sizes", "labels"):
            digest.update(data[spans[name]])
        metadata["fingerprint"] = digest.hexdigest()[:32]
        metadata["crc32"] = _checksum(metadata, data)
        memory.view[: len(head)] = _header(metadata, shapes)[0]
        return cls(compact(memory))

    @classmethod
    def parse(cls, block: Block, name: str) -> Manifest:
        """Open a block that came from a file, and so may be anything."""
        view = memoryview(block) if isinstance(block, bytes) else block.view
        try:
            length = int.from_bytes(view[:8], "little")
            metadata = json.loads(bytes(view[8 : 8 + min(length, _LONGEST_HEADER)]))["__metadata__"]
            if metadata["format"] != _FORMAT:
                raise KeyError(_FORMAT)
            version = metadata["version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DataError(
                f"{name} is not a manifest; make one with `torchbucket index`"
            ) from None
        if version != _VERSION:
            raise DataError(f"{name} is a manifest of version {version}; upgrade torchbucket")
        try:
            manifest = cls(block)
            manifest._verify(view[: 8 + length])
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(f"{name} is damaged ({error}); make it again") from None
        return manifest

    def _verify(self, head: memoryview) -> None:
        shapes = dict.fromkeys(_DTYPES, (len(self),)) | {
            "etags": (len(self), self._etag_width),
            "keys": (self._key_ends[-1] if len(self) else 0,),
        }
        if _checksum(self._metadata, self._data) != self._metadata["crc32"]:
            raise ValueError("its checksum does not match")
        if head != _header(self._metadata, shapes)[0]:
            raise ValueError("its header does not match its columns")


def compact(memory: SharedMemory) -> Block:
    return memory if len(memory.view) >= _SHARED_FROM_BYTES else bytes(memory.view)


def _header(
    metadata: dict[str, str], shapes: dict[str, tuple[int, ...]]
) -> tuple[bytes, dict[str, slice]]:
    header: dict[str, object] = {"__metadata__": metadata}
    spans, at = {}, 0
    for name, dtype in _DTYPES.items():
        stop = at + int(np.prod(shapes[name])) * np.dtype(_NUMPY[dtype]).itemsize
        header[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": [at, stop]}
        spans[name], at = slice(at, stop), stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, spans


def _checksum(metadata: dict[str, str], data: memoryview) -> str:
    others = json.dumps({name: value for name, value in metadata.items() if name != "crc32"})
    return f"{zlib_ng.crc32(data, zlib_ng.crc32(others.encode())):08x}"


def _fill(columns: dict[str, NDArray[Any]], pieces: Iterable[Rows]) -> None:
    row = byte = 0
    for piece in pieces:
        rows = slice(row, row + len(piece.sizes))
        columns["key_ends"][rows] = byte + np.cumsum(piece.key_lengths)
        columns["sizes"][rows], columns["labels"][rows] = piece.sizes, piece.labels
        columns["etags"][rows, : piece.etags.shape[1]] = piece.etags
        columns["keys"][byte : byte + len(piece.keys)] = np.frombuffer(piece.keys, np.uint8)
        row, byte = rows.stop, byte + len(piece.keys)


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
