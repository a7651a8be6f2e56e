"""A sample as bytes: a pickle of its structure, and its bulk raw behind that.

The format is in docs/formats.md. Decoding copies each piece of bulk once, out of the database's
pages and into memory that the caller owns.
"""

from __future__ import annotations

import io
import pickle
import struct
from typing import Any

import numpy as np
import torch
from PIL import Image
from zlib_ng import zlib_ng

from torchbucket.data._item import Item, whole_item

_HEAD = struct.Struct("<IQ")  # CRC32 of the key and all that follows; length of the pickle
_SMALLEST_RAW_BYTES = 256
_PROTOCOL = 5
_LAYOUTS = {"RGB": "RGBX"}  # as Pillow holds it: a third larger, and twice as fast to read
_NUMPY_TYPES = {
    name: np.dtype(name)
    for name in ("uint8", "int16", "int32", "int64", "float16", "float32", "float64")
}


def encode(key: bytes, sample: Any) -> bytearray:
    pickler = _Pickler(structure := io.BytesIO())
    pickler.dump(sample)
    head = _HEAD.pack(0, structure.tell())
    record = bytearray().join([head, structure.getbuffer(), *pickler.bulk])
    record[:4] = _checksum(key, record)
    return record


def decode(record: memoryview) -> Any:
    stop = _HEAD.size + _HEAD.unpack_from(record)[1]
    unpickler = _Unpickler(io.BytesIO(record[_HEAD.size : stop]))
    unpickler.bulk = record[stop:]
    return unpickler.load()


def is_intact(key: bytes, record: memoryview) -> bool:
    return bytes(record[:4]) == _checksum(key, record)


def _checksum(key: bytes, record: bytearray | memoryview) -> bytes:
    return zlib_ng.crc32(memoryview(record)[4:], zlib_ng.crc32(key)).to_bytes(4, "little")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.bulk: list[memoryview] = []
        self._size = 0

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind is torch.Tensor and _is_plain(value):
            # Memory order is kept: it saves a transposing copy, and can affect results.
            order = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
            dense = value.permute(order).contiguous()
            strides = tuple(dense.stride(order.index(axis)) for axis in range(value.dim()))
            data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            dtype = str(value.dtype).removeprefix("torch.")
            return self._raw("tensor", data, dtype, tuple(value.shape), strides)
        if kind is np.ndarray and value.dtype.kind in "biufcSU" and value.nbytes:
            order_name = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
            data = value.ravel(order_name).view(np.uint8)
            return self._raw("array", data, value.dtype.str, value.shape, order_name)
        if kind is bytes and len(value) >= _SMALLEST_RAW_BYTES:
            return self._raw("bytes", value)
        if isinstance(value, Image.Image):
            # This comes first, since it is what loads an image that was only opened.
            data = value.tobytes("raw", _LAYOUTS.get(value.mode, value.mode))
            palette_mode = value.palette.mode if value.palette else None
            palette = palette_mode and (bytes(value.getpalette(None) or []), palette_mode)
            return self._raw("image", data, value.mode, value.size, palette, value.info)
        if issubclass(kind, Item):
            content, *details = value.__reduce_ex__(_PROTOCOL)[1]
            return self._raw("item", content, *details)
        return None

    def _raw(self, kind: str, data: Any, *details: Any) -> tuple[Any, ...]:
        self.bulk.append(memoryview(data))
        start, self._size = self._size, self._size + len(data)
        return kind, start, self._size, *details


class _Unpickler(pickle.Unpickler):
    bulk: memoryview

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        kind, start, stop, *details = reference
        data = self.bulk[start:stop]
        if kind == "tensor":
            dtype, shape, strides = details
            if of_numpy := _NUMPY_TYPES.get(dtype):  # one call into torch, where below are two
                steps = [stride * of_numpy.itemsize for stride in strides]
                return torch.from_numpy(np.ndarray(shape, of_numpy, bytearray(data), 0, steps))
            flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
            return flat.as_strided(shape, strides)
        if kind == "array":
            dtype, shape, order = details
            return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)
        if kind == "image":
            return _image(data, *details)
        return whole_item(bytes(data), *details) if kind == "item" else bytes(data)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    is_dense = tensor.layout is torch.strided and tensor.device.type == "cpu"
    return is_dense and not (is_special or tensor.requires_grad) and tensor.numel() > 0


def _image(
    data: memoryview, mode: str, size: tuple[int, int], palette: Any, info: dict[Any, Any]
) -> Image.Image:
    image = Image.new(mode, size, None)  # None: the pixels need no clearing
    if data:
        image.frombytes(data, "raw", _LAYOUTS.get(mode, mode))
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image
