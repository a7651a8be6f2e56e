"""The format of whole objects: those in a folder, in pairs, or named by a table."""

from __future__ import annotations

from torchbucket.data._item import Item, whole_item
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.loading._large_items import LargeItem
from torchbucket.data.manifest._manifest import Manifest


class Objects(Format):
    name = "objects"
    _columns, _has_large_items = ("labels",), True

    def decode(self, data: bytes, chunk: Chunk) -> list[Item]:
        return [whole_item(data, chunk.store.bucket, chunk.info.key, chunk.uri)]

    def _open_large(self, chunk: Chunk) -> Item:
        return LargeItem(chunk.store, chunk.info)

    def _sample_name(self, manifest: Manifest, rows: range) -> str:
        return " ".join([manifest.key(manifest.object_of(row)) for row in rows])

    def _row_id(self, manifest: Manifest, row: int, uri: str, etag: str) -> str:
        return f"{uri} {etag} 0-{manifest.sizes[manifest.object_of(row)]}"
