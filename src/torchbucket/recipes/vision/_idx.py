"""MNIST's idx files, gzipped or not."""

from __future__ import annotations

import gzip
import io
import math
import re
import zlib

import numpy as np
from numpy.typing import NDArray

from torchbucket import storage
from torchbucket._errors import DataError
from torchbucket.storage import StoreConfig

IMAGES_NAME = re.compile(r"images([-._])idx3([-._]ubyte)?(\.gz)?$", re.IGNORECASE)
_LARGEST = 8 << 30
_PIECE = 64 << 20


def read_idx_pair(
    images_uri: str, config: StoreConfig | None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read `...images-idx3...` and the `...labels-idx1...` beside it."""
    labels_uri = IMAGES_NAME.sub(r"labels\1idx1\2\3", images_uri)
    with storage.open(images_uri, config=config) as file:
        images = parse_idx(file.read(), 3, images_uri)
    with storage.open(labels_uri, config=config) as file:
        labels = parse_idx(file.read(), 1, labels_uri)
    if len(images) != len(labels):
        raise DataError(
            f"{images_uri} has {len(images)} images, but there are {len(labels)} labels"
        )
    return images, labels


def parse_idx(data: bytes, dimensions: int, name: str) -> NDArray[np.uint8]:
    # By content, since browsers unpack a download and keep its name.
    file = gzip.GzipFile(fileobj=io.BytesIO(data)) if data[:2] == b"\x1f\x8b" else io.BytesIO(data)
    try:
        if file.read(4) != bytes([0, 0, 8, dimensions]):
            raise DataError(f"{name} is not an idx file of bytes in {dimensions} dimensions")
        shape = [int.from_bytes(file.read(4), "big") for _ in range(dimensions)]
        size = math.prod(shape)
        if not 0 < size <= _LARGEST:
            raise DataError(f"{name} claims the shape {shape}; expected from 1 byte to 8 GiB")
        values = bytearray()
        while len(values) <= size and (piece := file.read(_PIECE)):
            values += piece
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name} is a damaged gzip file: {error}") from error
    if len(values) != size:
        raise DataError(f"{name} should have {size:,} bytes of data, and has {len(values):,}")
    return np.frombuffer(values, np.uint8).reshape(shape)
