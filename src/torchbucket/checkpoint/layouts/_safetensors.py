"""safetensors files as streams. The library wants a local path, or the whole file in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.safetensors_header import encode_header, is_safetensors
from torchbucket._util.tensor_bytes import bytes_of, memory_of, values_of
from torchbucket.checkpoint.layouts._unread import Stored, Unread
from torchbucket.storage import Piece, Reader

_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
_DTYPES = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PACKED = "F4"  # torch counts pairs along the last axis, and the file counts single values


class Sink(Protocol):
    @property
    def uri(self) -> str: ...

    def write(self, data: Any, /) -> object: ...


def write_safetensors(state: Any, file: Sink, metadata: Mapping[str, str] | None = None) -> None:
    for _, data, _ in safetensors_pieces(state, file.uri, metadata):
        file.write(data() if callable(data) else data)


def safetensors_pieces(
    state: Any,
    uri: str,
    metadata: Mapping[str, str] | None = None,
    read: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> list[Piece]:
    """Tied tensors are written once under each name, since the format cannot share them.

    `read` gives a tensor's values when its turn comes.
    """
    for name, tensor in state.items() if isinstance(state, Mapping) else [("the state", state)]:
        is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
        if not (
            is_dense and isinstance(name, str) and tensor.dtype in _CODES and tensor is not state
        ):
            raise ConfigError(f"{uri} can hold only a flat dict of dense tensors, unlike {name}")

    def data_of(tensor: Tensor) -> memoryview:
        return memory_of(values_of(read(tensor)))

    # The widest first, so that each is aligned for readers that map the file.
    entries, pieces = [], []
    for name, tensor in sorted(state.items(), key=lambda pair: -pair[1].element_size()):
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        size = tensor.numel() * tensor.element_size()
        if code == _PACKED:
            if not shape:
                raise ConfigError(f"{uri} cannot hold {name}, a pair of floats without an axis")
            shape[-1] *= 2
        entries.append((name, code, shape, size))
        pieces.append(Piece(size, partial(data_of, tensor)))
    header = encode_header({"format": "pt", **(metadata or {})}, entries)[0]
    return [Piece(len(header), header), *pieces]


def read_metadata(file: Reader) -> dict[str, str]:
    """The header's free text. `file` is left at its start."""
    try:
        if not is_safetensors(file.peek(9)):
            raise ValueError("it does not start like one")
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata = dict(header.get("__metadata__", {}))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{file.uri} is not a sound safetensors file: {error}") from error
    file.seek(0)
    return metadata


def read_safetensors(file: Reader, device: Any) -> dict[str, Tensor]:
    (unread := index_safetensors(file, device)).read(file)
    return unread.state  # type: ignore[no-any-return]


def index_safetensors(file: Reader, device: Any) -> Unread:
    if not isinstance(device, str | int | torch.device | None):
        raise ConfigError("for a safetensors file, map_location must be a device")
    length = int.from_bytes(file.read(8), "little")
    text, at = file.read(length), 0
    try:
        entries = {name: e for name, e in json.loads(text).items() if name != "__metadata__"}
        ordered = sorted(entries.items(), key=lambda pair: pair[1]["data_offsets"])
        for name, entry in ordered:
            if entry["dtype"] in _NAMES.keys() - _DTYPES.keys():
                raise ConfigError(f"{file.uri} holds {entry['dtype']} numbers; upgrade PyTorch")
            if entry["dtype"] == _PACKED:
                entry["shape"][-1], is_odd = divmod(entry["shape"][-1], 2)
                if is_odd:
                    raise ValueError(f"torch cannot hold {name}, whose rows end inside a byte")
            size = (
                math.prod(entry["shape"])
                * torch.empty(0, dtype=_DTYPES[entry["dtype"]]).element_size()
            )
            if entry["data_offsets"] != [at, at := at + size] or min(entry["shape"], default=0) < 0:
                raise ValueError(f"{name} does not fit its place")
        if 8 + length + at != file.size:
            raise ValueError(f"it should have {8 + length + at:,} bytes, and has {file.size:,}")
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{file.uri} is not a sound safetensors file: {error!r}") from error
    tensors, stored = {}, []
    for name, entry in ordered:
        dtype, place = _DTYPES[entry["dtype"]], "cpu" if device is None else device
        tensors[name] = tensor = torch.empty(entry["shape"], dtype=dtype, device=place)
        stored.append(Stored(8 + length + entry["data_offsets"][0], bytes_of(tensor), [tensor]))
    return Unread(tensors, stored)
