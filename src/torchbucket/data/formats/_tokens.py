"""The format of token files: raw, NumPy's, and Megatron's with an index beside them."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, require_at_least
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.manifest._columns import pack
from torchbucket.data.manifest._compression import compression_of
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._indexing import find_existing
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import located
from torchbucket.storage import Future, ObjectInfo, Op, Selection, Store, StoreConfig, Uri

TOKEN_FILES = ("*.bin", "*.npy")

_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], start=1))
_LONGEST_NPY_HEADER = 4096

_Layout = tuple[int, np.dtype[Any] | None]  # where the tokens start, and their type if it is told


class Tokens(Format):
    """A file is one chunk, whose note has the type and the length. Any row can be fetched alone."""

    name, _can_narrow = "tokens", True

    def decode(self, data: bytes, chunk: Chunk) -> Sequence[torch.Tensor]:
        rows = np.frombuffer(data, chunk.note.partition(" ")[0]).reshape(chunk.rows, -1)
        return [torch.from_numpy(row.astype(np.int64)) for row in rows]

    def _narrow(self, manifest: Manifest, chunk: int, rows: range) -> tuple[int, int]:
        (start, stop), whole = manifest.range_of(chunk), manifest.rows_in(chunk)
        width = (stop - start) // len(whole)
        return start + (rows.start - whole.start) * width, start + (rows.stop - whole.start) * width

    def _windows(self, manifest: Manifest) -> None:
        return None


def index_tokens(
    uris: Sequence[Uri], length: int, dtype: Any, config: StoreConfig | None
) -> Manifest:
    require_at_least(1, length=length)
    given = None if dtype is None else _checked_type(dtype)
    objects = find_objects(uris, config, Selection(TOKEN_FILES), None)
    names = [objects.root + objects.key(number) for number in range(len(objects))]
    beside = [storage.parse_uri(name.removesuffix(".bin") + ".idx") for name in names]
    indexes = find_existing([at for at, n in zip(beside, names) if n.endswith(".bin")], config)  # noqa: B905
    futures = [
        Future(_layout_of, *located(objects, number, config), indexes.get(place))
        for number, place in enumerate(beside)
    ]
    chunks = []
    for number, (offset, told) in enumerate(storage.run_all(futures)):
        uri, size = names[number], objects.sizes[number] - offset
        if (kind := given if told is None else told) is None:
            raise ConfigError(
                f'{uri} does not say what type its tokens have. Pass dtype="uint16" for a '
                'vocabulary of up to 65,536, or dtype="uint32", as it was written'
            )
        if given is not None and (kind.kind, kind.itemsize) != (given.kind, given.itemsize):
            raise ConfigError(f"{uri} has tokens of {kind.name}, not {given.name}; leave dtype out")
        if size % kind.itemsize:
            raise DataError(f"{uri} is cut off, or is not {kind.name}: it has {size:,} bytes")
        if rows := size // (width := kind.itemsize * int(length)):
            chunks.append((number, offset, rows * width, rows, f"{kind.str} {length}"))
    if not chunks:
        raise DataError(f"{names[0]} has no samples: no file has as many as {length:,} tokens")
    columns = zip(("objects", "offsets", "lengths", "row_ends", "names"), zip(*chunks))  # noqa: B905
    pieces = [*objects.pieces("objects"), pack(**dict(columns))]
    return Manifest.build(objects.root, pieces, skipped=objects.skipped, format=Tokens.name)


def _checked_type(dtype: Any) -> np.dtype[Any]:
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype) is torch.dtype else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ConfigError(f'dtype must be a type of whole numbers such as "uint16", not {dtype!r}')
    return found


def _layout_of(store: Store, info: ObjectInfo, index: ObjectInfo | None) -> Op[_Layout]:
    uri = store.uri(info.key)
    if info.key.endswith(".idx"):
        raise ConfigError(f"{uri} is an index; name the .bin beside it, or their folder")
    if compression_of(info.key) or info.key.lower().endswith((".npz", ".zip", ".parquet", ".pt")):
        raise DataError(f"{uri} cannot be read as tokens, which must lie uncompressed in a row")
    if index is not None:
        return 0, (yield from _megatron_type(store, info, index))
    start = yield from store.read(info, 0, min(info.size, _LONGEST_NPY_HEADER))
    if not start.startswith(npy.MAGIC_PREFIX):
        return 0, None
    try:
        is_first = npy.read_magic(file := io.BytesIO(start))[0] == 1
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_by_columns, kind = read(file)
    except Exception as error:  # NumPy's parser passes on those of several others
        raise DataError(f"{uri} has a damaged header: {error}") from error
    if kind.kind not in "iu" or (is_by_columns and sum(side > 1 for side in shape) > 1):
        raise DataError(f"{uri} must hold whole numbers row by row, and has {kind} of {shape}")
    _require_size(uri, info.size, file.tell() + math.prod(shape) * kind.itemsize, "its header")
    return file.tell(), kind


def _megatron_type(store: Store, info: ObjectInfo, index: ObjectInfo) -> Op[np.dtype[Any]]:
    uri = store.uri(index.key)
    head = yield from store.read(index, 0, min(index.size, _MEGATRON.size))
    magic, version, code, count, _ = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise DataError(f"{uri} is not a Megatron index of version 1: it starts with {head[:18]!r}")
    lengths_end, size = _MEGATRON.size + 4 * count, 0
    if index.size < (offsets_end := lengths_end + 8 * count):
        raise DataError(f"{uri} is cut off at byte {index.size:,}, within its {count:,} sequences")
    kind = np.dtype(_MEGATRON_TYPES[code])
    if count:
        last = yield from store.read(index, lengths_end - 4, lengths_end)
        offset = yield from store.read(index, offsets_end - 8, offsets_end)
        size = int.from_bytes(offset, "little") + int.from_bytes(last, "little") * kind.itemsize
    _require_size(store.uri(info.key), info.size, size, uri)
    return kind


def _require_size(uri: str, size: int, expected: int, source: str) -> None:
    if size != expected:
        raise DataError(f"{uri} ends at byte {size:,}, and {source} says at {expected:,}")
