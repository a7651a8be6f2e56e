"""Files with a CRC32 for each block, so that any range can be verified as it arrives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from torchbucket import storage
from torchbucket._errors import NotFoundError
from torchbucket.checkpoint._record import DamageError, FileSum
from torchbucket.storage import BLOCK, Future, Op, Reader, Store, Writer

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class SummingWriter(Writer):
    def __init__(self, store: Store, key: str) -> None:
        super().__init__(store, key)
        self._crc32s: list[int] = []

    @property
    def file_sum(self) -> FileSum:
        return FileSum(self.tell(), b"".join(crc.to_bytes(4, "big") for crc in self._crc32s))

    def write(self, data: ReadableBuffer, /) -> int:
        view = memoryview(data)
        count = view.nbytes
        view = view.cast("B") if count else memoryview(b"")
        while view:
            filled = self.tell() % BLOCK
            piece, view = view[: BLOCK - filled], view[BLOCK - filled :]
            self._crc32s.append(zlib_ng.crc32(piece, self._crc32s.pop() if filled else 0))
            super().write(piece)  # while the piece is still in the processor's cache
        return count


class VerifyingReader(Reader):
    @classmethod
    def open(cls, store: Store, key: str, expected: FileSum) -> VerifyingReader:
        try:
            return cls(store, storage.run(store.head, key), expected)
        except NotFoundError as error:
            raise DamageError(f"{store.uri(key)} is missing") from error

    def __init__(self, store: Store, info: storage.ObjectInfo, expected: FileSum) -> None:
        super().__init__(store, info)
        if info.size != expected.size:
            raise DamageError(f"{self.uri} has {info.size:,} bytes, not {expected.size:,}")
        self._crc32s = expected.crc32s

    def _fetch(self, start: int, into: memoryview) -> Future[bytes]:
        return Future(_read_verified, self._store, self._info, start, into, self._crc32s)


def _read_verified(
    store: Store, info: storage.ObjectInfo, start: int, into: memoryview, crc32s: bytes
) -> Op[bytes]:
    yield from store.read(info, start, start + len(into), into)
    for at in range(0, len(into), BLOCK):
        number = (start + at) // BLOCK
        if (
            zlib_ng.crc32(into[at : at + BLOCK]).to_bytes(4, "big")
            != crc32s[4 * number : 4 * number + 4]
        ):
            raise DamageError(f"{store.uri(info.key)} fails its checksum from byte {start + at:,}")
    return b""
