"""The bytes of a zip's member: finding, unpacking and checking them."""

from __future__ import annotations

import struct
import zipfile
from bisect import bisect_right
from operator import itemgetter

from zlib_ng import zlib_ng

from torchbucket._errors import DataError

HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, lengths of name and extra field


class Checksum:
    """A member's CRC32, gathered from reads that come in any order and may overlap."""

    def __init__(self, size: int, expected: int) -> None:
        self._size, self._expected = size, expected
        self._spans = [(0, 0, 0)]  # start, stop and CRC32 of what was read; sorted, and apart

    def add(self, start: int, data: memoryview) -> bool:
        """Return False once all of the member has been read, if it is damaged."""
        spans, stop = self._spans, start + len(data)
        at = bisect_right(spans, start, key=itemgetter(0)) - 1
        if spans[at][1] < start < stop:
            spans.insert(at := at + 1, (start, start, 0))
        first, last, crc32 = spans[at]
        while data and last < stop:
            following = spans[at + 1] if at + 1 < len(spans) else (self._size + 1, 0, 0)
            end = min(stop, following[0])
            last, crc32 = end, zlib_ng.crc32(data[last - start : end - start], crc32)
            if end == following[0]:
                last = following[1]
                crc32 = zlib_ng.crc32_combine(crc32, following[2], last - end)
                del spans[at + 1]
        spans[at] = first, last, crc32
        return spans[0][1] < self._size or spans[0][2] == self._expected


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
