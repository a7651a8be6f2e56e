"""The bytes of a zip's member: finding, unpacking and checking them."""

from __future__ import annotations

import struct
import zipfile

from zlib_ng import zlib_ng

from torchbucket._errors import DataError

HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, lengths of name and extra field


def read_header(head: bytes | memoryview, uri: str) -> tuple[int, int]:
    """A member's method, and where its data starts."""
    if len(head) < HEADER.size or head[:4] != b"PK\3\4":
        raise DataError(f"{uri} is damaged: it is not where the archive's directory says")
    _, method, name_length, extra_length = HEADER.unpack_from(head)
    return method, HEADER.size + name_length + extra_length


def unzip(zipped: memoryview, size: int, crc32: int, uri: str) -> bytes:
    """`zipped` starts with the member's header."""
    method, skip = read_header(zipped, uri)
    try:
        if method == zipfile.ZIP_STORED:
            data = bytes(zipped[skip : skip + size])
        else:  # limited, since the stated size may be a lie
            data = zlib_ng.decompressobj(-15).decompress(zipped[skip:], size + 1)
    except zlib_ng.error as error:  # type: ignore[misc]
        raise DataError(f"{uri} is damaged: {error}") from None
    if len(data) != size or zlib_ng.crc32(data) != crc32:
        raise wrong_checksum(uri)
    return data


def wrong_checksum(uri: str) -> DataError:
    return DataError(f"{uri} is damaged: its size or checksum is not the one recorded")
