"""What `zipfile` and `tarfile` leave to us: names in Chinese, and members lost to damage."""

from __future__ import annotations

import contextlib
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator

_UTF8_FLAG, _UNICODE_PATH = 0x800, 0x7075
_UNIX = 3
_LONGEST_ZIP_END = 22 + 0x10000

ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
# What the two libraries raise, at one place or another, on bytes that make no sense.
DAMAGE: tuple[type[Exception], ...] = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, struct.error, EOFError,
    MemoryError, OverflowError, RuntimeError, ValueError,
)  # fmt: skip
with contextlib.suppress(ImportError):  # some builds of Python lack it
    from lzma import LZMAError

    DAMAGE += (LZMAError,)


def zip_entries(archive: zipfile.ZipFile) -> Iterator[tuple[zipfile.ZipInfo, str]]:
    """Each entry with its name, in the order of their data."""
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    # zipfile never compares what it has found with the count, so damage could hide members.
    assert archive.fp
    archive.fp.seek(max(0, archive.fp.seek(0, os.SEEK_END) - _LONGEST_ZIP_END))
    end = archive.fp.read().rpartition(b"PK\5\6")[2]
    if int.from_bytes(end[6:8], "little") not in (len(entries) & 0xFFFF, 0xFFFF):
        raise zipfile.BadZipFile("its directory does not hold as many members as it says")
    unmarked = [e.orig_filename.encode("cp437") for e in entries if not e.flag_bits & _UTF8_FLAG]
    encoding = _encoding_of(b"\n".join(unmarked))
    for entry in entries:
        name = _zip_name(entry, encoding)
        # Some Windows tools write backslashes.
        yield entry, name if entry.create_system == _UNIX else name.replace("\\", "/")


def zip_mode(entry: zipfile.ZipInfo) -> int:
    return entry.external_attr >> 16 if entry.create_system == _UNIX else 0


def tar_entries(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Of an archive that was opened with the encoding UTF-8, in constant memory."""
    while entry := archive.next():
        entry.name, entry.linkname = _tar_name(entry.name), _tar_name(entry.linkname)
        yield entry
        archive.members.clear()  # type: ignore[attr-defined]
    # tarfile takes a cut or a damaged header for the end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it breaks off before its end")
    for _ in range(64):  # which also reaches the checksum of a compressed one
        if archive.fileobj.read(1 << 20).strip(b"\0"):
            raise tarfile.ReadError("more follows its end, as when two are joined with cat")


def _zip_name(entry: zipfile.ZipInfo, encoding: str) -> str:
    if entry.flag_bits & _UTF8_FLAG:
        return entry.orig_filename
    raw, extra = entry.orig_filename.encode("cp437"), entry.extra
    while len(extra) >= 4:
        tag, size = struct.unpack("<HH", extra[:4])
        if tag == _UNICODE_PATH and extra[5:9] == struct.pack("<I", zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    return raw.decode(encoding)


def _tar_name(name: str) -> str:
    if name.isascii():
        return name
    raw = name.encode(errors="surrogateescape")
    return raw.decode(_encoding_of(raw))


def _encoding_of(names: bytes) -> str:
    """Windows writes names in its own code page, and does not say which."""
    for encoding in ("utf-8", "gb18030"):
        with contextlib.suppress(UnicodeDecodeError):
            names.decode(encoding)
            return encoding
    return "cp437"
