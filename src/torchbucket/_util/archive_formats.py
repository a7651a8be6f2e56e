"""What `zipfile` and `tarfile` leave to us: the encoding of names, and members lost to damage."""

from __future__ import annotations

import contextlib
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator

from torchbucket._util.text import not_decodable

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


def zip_entries(
    archive: zipfile.ZipFile, encoding: str, uri: str
) -> Iterator[tuple[zipfile.ZipInfo, str]]:
    """Each entry with its name, in the order of their data.

    `encoding` is that of the names which are not marked as UTF-8.
    """
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    # zipfile never compares what it has found with the count, so damage could hide members.
    assert archive.fp
    archive.fp.seek(max(0, archive.fp.seek(0, os.SEEK_END) - _LONGEST_ZIP_END))
    end = archive.fp.read().rpartition(b"PK\5\6")[2]
    if int.from_bytes(end[6:8], "little") not in (len(entries) & 0xFFFF, 0xFFFF):
        raise zipfile.BadZipFile("its directory does not hold as many members as it says")
    for entry in entries:
        name = _zip_name(entry, encoding, uri)
        # Some Windows tools write backslashes.
        yield entry, name if entry.create_system == _UNIX else name.replace("\\", "/")


def zip_mode(entry: zipfile.ZipInfo) -> int:
    return entry.external_attr >> 16 if entry.create_system == _UNIX else 0


def tar_entries(archive: tarfile.TarFile, encoding: str, uri: str) -> Iterator[tarfile.TarInfo]:
    """Of an archive that was opened with the encoding UTF-8, in constant memory.

    `encoding` is that of the names which are not marked as UTF-8.
    """
    while entry := archive.next():
        entry.name = _tar_name(entry.name, "path" in entry.pax_headers, encoding, uri)
        entry.linkname = _tar_name(entry.linkname, "linkpath" in entry.pax_headers, encoding, uri)
        yield entry
        archive.members.clear()  # type: ignore[attr-defined]
    # tarfile takes a cut or a damaged header for the end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it breaks off before its end")
    for _ in range(64):  # which also reaches the checksum of a compressed one
        if archive.fileobj.read(1 << 20).strip(b"\0"):
            raise tarfile.ReadError("more follows its end, as when two are joined with cat")


def _zip_name(entry: zipfile.ZipInfo, encoding: str, uri: str) -> str:
    if entry.flag_bits & _UTF8_FLAG:
        return entry.orig_filename
    raw, extra = entry.orig_filename.encode("cp437"), entry.extra
    while len(extra) >= 4:
        tag, size = struct.unpack("<HH", extra[:4])
        if tag == _UNICODE_PATH and extra[5:9] == struct.pack("<I", zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    return _decode_name(raw, encoding, uri)


def _tar_name(name: str, is_pax: bool, encoding: str, uri: str) -> str:
    """A pax header is UTF-8, unless its writer could not convert the name and kept the bytes."""
    raw = name.encode(errors="surrogateescape")
    if name.isascii() or (is_pax and raw == name.encode(errors="replace")):
        return name
    return _decode_name(raw, encoding, uri)


def _decode_name(raw: bytes, encoding: str, uri: str) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        shown = raw.decode("ascii", "backslashreplace")
        raise not_decodable(f"{uri}: the name of its member {shown}", encoding) from None
