"""The header of a safetensors file, which manifests and weights share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

LONGEST_HEADER = 100_000_000


def encode_header(
    metadata: Mapping[str, str], tensors: Iterable[tuple[str, str, Sequence[int], int]]
) -> tuple[bytes, dict[str, slice]]:
    """From each tensor's name, type, shape and size. Also returns where each lies in the data."""
    header: dict[str, Any] = {"__metadata__": metadata}
    spans, at = {}, 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size]}
        spans[name], at = slice(at, at + size), at + size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, spans


def is_safetensors(start: bytes) -> bool:
    """By a file's first nine bytes."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= LONGEST_HEADER
