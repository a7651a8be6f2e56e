"""Items that are too large to hold many of, and so are fetched as they are read."""

from __future__ import annotations

import zipfile
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torchbucket import storage
from torchbucket._errors import StoreError
from torchbucket.data._item import Item
from torchbucket.data.formats._zip_members import (
    HEADER,
    Checksum,
    read_header,
    unzip,
    wrong_checksum,
)
from torchbucket.data.loading._bad_samples import noted
from torchbucket.data.loading._waiting import wait_for_store
from torchbucket.storage import Future, ObjectInfo, Reader, Store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Member(NamedTuple):
    """A file in an archive. In a zip, the stored bytes start with the member's own header."""

    name: str
    offset: int
    length: int
    size: int
    crc32: int


class LargeItem(Item, Reader):
    """`origin` says how another process can open it again; see `_fetch.py`."""

    origin: Any = None
    checked: Checksum | None = None

    def __init__(self, store: Store, info: ObjectInfo, member: Member | None = None) -> None:
        Reader.__init__(self, store, info)
        self.label, self._offset = None, 0
        if member:
            self._offset, self.size = member.offset, member.size
            self.key, self.uri = f"{self.key}/{member.name}", f"{self.uri}/{member.name}"

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        try:
            view = memoryview(buffer)
            return self._read_into(view.cast("B") if view.nbytes else memoryview(bytearray()))
        except StoreError as error:
            self._failure = noted.failure = error
            raise

    def _read_into(self, view: memoryview) -> int:
        return wait_for_store(super().readinto, view)

    def _fetch(self, start: int, into: memoryview) -> Future[bytes]:
        return super()._fetch(self._offset + start, into)


class LargeZipItem(LargeItem):
    """A stored member is checked by the read after which all of it has been read, in any order.

    A deflated one cannot be read from the middle, so its first read unpacks it into memory.
    """

    def __init__(self, store: Store, info: ObjectInfo, member: Member) -> None:
        super().__init__(store, info, member)
        self._member, self.checked = member, Checksum(member.size, member.crc32)

    def _read_into(self, view: memoryview) -> int:
        self._require_open()
        start = self.tell()
        if (unpacked := self._unpacked) is not None:
            count = len(piece := unpacked[start : start + len(view)])
            view[:count] = piece
            self.seek(start + count)
            return count
        count = super()._read_into(view)
        if self.checked and not self.checked.add(start, view[:count]):
            self._failure = wrong_checksum(self.uri)  # which `with` puts in place of torch's error
            raise self._failure
        return count

    def close(self) -> None:
        self.__dict__.pop("_unpacked", None)
        super().close()

    @cached_property
    def _unpacked(self) -> memoryview | None:
        """None for a stored member, whose offset then is that of its data."""
        store, info, member = self._store, self._info, self._member
        head = storage.run(store.read, info, member.offset, member.offset + HEADER.size)
        method, skip = read_header(head, self.uri)
        if method == zipfile.ZIP_STORED:
            self._offset += skip
            return None
        with LargeItem(store, info, member._replace(size=member.length)) as zipped:
            return memoryview(unzip(memoryview(zipped.read()), self.size, member.crc32, self.uri))
