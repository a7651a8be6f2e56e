"""The formats of tar and zip files, in which each member is a chunk. `_archives.py` finds them."""

from __future__ import annotations

from typing import ClassVar

from torchbucket.data._item import Item, whole_item
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.formats._zip_members import unzip
from torchbucket.data.loading._large_items import LargeItem, LargeZipItem, Member
from torchbucket.data.manifest._manifest import Manifest


class TarMembers(Format):
    name = "tar"
    _columns: ClassVar[tuple[str, ...]] = ("labels", "objects", "offsets", "lengths", "names")
    _has_large_items = _can_narrow = True

    def decode(self, data: bytes, chunk: Chunk) -> list[Item]:
        name = chunk.note
        key, uri = f"{chunk.info.key}/{name}", f"{chunk.uri}/{name}"
        return [whole_item(data, chunk.store.bucket, key, uri)]

    def _open_large(self, chunk: Chunk) -> Item:
        size = chunk.manifest.columns["lengths"][chunk.number]
        return LargeItem(chunk.store, chunk.info, Member(chunk.note, chunk.offset, size, size, 0))

    def _sample_name(self, manifest: Manifest, rows: range) -> str:
        member = manifest.text("names", rows[0])
        if manifest.field_names:  # the stem, whichever of its members comes first
            member = member[: member.find(".", member.rfind("/") + 1)]
        return f"{manifest.key(manifest.object_of(rows[0]))}/{member}"

    def _row_id(self, manifest: Manifest, row: int, uri: str, etag: str) -> str:
        start, stop = manifest.range_of(row)
        return f"{uri}/{manifest.text('names', row)} {etag} {start}-{stop}"


class ZipMembers(TarMembers):
    name = "zip"
    _columns = (*TarMembers._columns, "unzipped_sizes", "crc32s")

    def decode(self, data: bytes, chunk: Chunk) -> list[Item]:
        name, _, _, size, crc32 = _zip_member(chunk)
        return super().decode(unzip(memoryview(data), size, crc32, f"{chunk.uri}/{name}"), chunk)

    def _open_large(self, chunk: Chunk) -> Item:
        return LargeZipItem(chunk.store, chunk.info, _zip_member(chunk))


def _zip_member(chunk: Chunk) -> Member:
    columns, number = chunk.manifest.columns, chunk.number
    size, crc32 = columns["unzipped_sizes"][number], columns["crc32s"][number] & 0xFFFFFFFF
    return Member(chunk.note, chunk.offset, columns["lengths"][number], size, crc32)
