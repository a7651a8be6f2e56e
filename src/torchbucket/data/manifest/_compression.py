"""Reading a compressed object from its start, as its suffix says."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from torchbucket._errors import DataError, Error
from torchbucket._util.progress import format_bytes

_FED = 128 << 10
_AT_ONCE, _KEPT_BEHIND = 4 << 20, 512
_FREE_BYTES, _LARGEST_RATIO = 64 << 20, 500  # real text gives about 4, and gzip at most 1,032
_ZSTD_MAGIC, _LONGEST_WINDOW_LOG = b"\x28\xb5\x2f\xfd", 31


class _Gzip:
    """With the interface of the standard library's other decompressors."""

    def __init__(self) -> None:
        self._inflater = zlib_ng.decompressobj(31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        inflater = self._inflater
        result = inflater.decompress(data or inflater.unconsumed_tail, most)
        self.eof, self.unused_data = inflater.eof, inflater.unused_data
        self.needs_input = not inflater.unconsumed_tail and len(result) < most
        return result


def _zstd() -> Any:
    zstd = importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    options = {zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options)


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes
    start: Callable[[], Any]
    held_bytes: int  # by a decompressor, as these files are usually written


# A manifest stores each one's place here, plus 1. Some builds of Python lack bz2 or lzma.
CODECS = (
    Codec("gzip", (".gz", ".gzip", ".tgz"), b"\x1f\x8b", _Gzip, 0),
    Codec("zstd", (".zst", ".zstd", ".tzst"), _ZSTD_MAGIC, _zstd, 8 << 20),
    Codec("bzip2", (".bz2", ".tbz2"), b"BZh", lambda: __import__("bz2").BZ2Decompressor(), 4 << 20),
    Codec(
        "xz", (".xz", ".txz"), b"\xfd7zXZ", lambda: __import__("lzma").LZMADecompressor(), 9 << 20
    ),
)


def compression_of(key: str) -> int:
    """0 for none."""
    named = (n for n, codec in enumerate(CODECS, start=1) if key.lower().endswith(codec.suffixes))
    return next(named, 0)


def require_right_suffix(uri: str, start: bytes) -> None:
    named, found = compression_of(uri), _compression_in(start)
    is_skippable = named == 2 and start[1:4] == b"\x2a\x4d\x18"  # how pzstd begins a file
    if found and found != named:
        codec = CODECS[found - 1]
        raise DataError(
            f"{uri} is compressed with {codec.name}, so its name must end in {codec.suffixes[0]}"
        )
    if named and start and not (found or is_skippable):
        raise DataError(
            f"{uri} is named as if compressed with {CODECS[named - 1].name}, but starts with "
            f"{start[:8]!r}. If it is not compressed, take that suffix off its name"
        )


def refuse_compressed(uri: str, start: bytes) -> None:
    if found := _compression_in(start):
        program = CODECS[found - 1].name
        raise DataError(
            f"{uri} is compressed with {program}. Decompress it (`{program} -d`) and upload that"
        )


def _compression_in(start: bytes) -> int:
    if start.startswith(b"BZh") and start[4:10] not in (b"1AY&SY", b"\x17rE8P\x90"):
        return 0  # text may start so too
    return next((n for n, codec in enumerate(CODECS, 1) if start.startswith(codec.magic)), 0)


def held_bytes(compression: int, start: bytes) -> int:
    """The memory that its decompressor takes. A zstd frame says so, and it can be 2 GiB."""
    if start.startswith(_ZSTD_MAGIC) and len(start) > 12:
        if not start[4] & 0x20:
            return 1 << 10 + (start[5] >> 3)
        at = 5 + (0, 1, 2, 4)[start[4] & 3]  # its window is its whole content
        return int.from_bytes(start[at : at + (1 << (start[4] >> 6))], "little")
    return CODECS[compression - 1].held_bytes if compression else 0


class Unpacked:
    """The content of an object, as a file that can seek back by only 512 bytes.

    `read_stored` returns up to so many of the object's next bytes. The standard library's files
    would take a damaged later member for harmless padding, and end early without a word.
    """

    def __init__(self, read_stored: Callable[[int], bytes], uri: str, compression: int) -> None:
        self.uri, self._read_stored = uri, read_stored
        self._codec = CODECS[compression - 1] if compression else None
        self.key = uri.rpartition(".")[0] if compression else uri
        self._decompressor: Any = None
        self._position = self.stored_position = 0
        self._unused = self._latest = self._again = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:  # tarfile reads the block at the end twice
            if (back := self._position - position) > len(self._latest):
                raise DataError(f"{self.uri} is damaged: it refers back to byte {position:,}")
            self._again, self._latest, self._position = self._latest[-back:], b"", position
        while self._position < position and self.read(min(_AT_ONCE, position - self._position)):
            pass

    def read(self, size: int) -> bytes:
        pieces = []
        while size and (piece := self._next(min(size, _AT_ONCE))):
            pieces.append(piece)
            size -= len(piece)
            self._position += len(piece)
            if self._position > _FREE_BYTES + _LARGEST_RATIO * self.stored_position:
                raise DataError(
                    f"{self.uri} looks like a decompression bomb: its first "
                    f"{format_bytes(self.stored_position)} give {format_bytes(self._position)}. "
                    "If it is meant so, upload it decompressed"
                )
        self._latest = (data := b"".join(pieces))[-_KEPT_BEHIND:]
        return data

    def _next(self, most: int) -> bytes:
        if self._again:
            result, self._again = self._again[:most], self._again[most:]
            return result
        if self._codec is None:
            return self._stored(most)
        while True:
            data = b""
            if self._decompressor is None:  # between two members, where zeros may pad
                while not (data := self._unused.lstrip(b"\0")):
                    if not (more := self._stored(_FED)):
                        return b""
                    self._unused = more
                self._decompressor = self._codec.start()
            elif self._decompressor.needs_input and not (data := self._stored(_FED)):
                raise DataError(
                    f"{self.uri} is cut off: its {self._codec.name} data goes on after its last "
                    f"byte, {self.stored_position:,}"
                )
            try:
                result = self._decompressor.decompress(data, most)
            except (Error, MemoryError):
                raise
            except Exception as error:
                raise DataError(
                    f"{self.uri} is damaged before byte {self.stored_position:,}: {error}"
                ) from error
            if self._decompressor.eof:
                self._unused, self._decompressor = self._decompressor.unused_data, None
            if result:
                return bytes(result)

    def _stored(self, most: int) -> bytes:
        data = self._read_stored(most)
        self.stored_position += len(data)
        return data
