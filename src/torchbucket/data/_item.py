"""What a dataset yields, or hands to its transform."""

from __future__ import annotations

import io
import threading
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from torchbucket._errors import Error


class Item(io.BufferedIOBase):
    """An object, a member of an archive or a line, as a seekable binary file.

    A dataset makes these, and hands them to its transform. Most are in memory already. An object
    of over 16 MiB, or such a member of a zip or an uncompressed tar, is fetched as you read it.
    An item pickles with its bytes and without credentials, and torch's default collate function
    makes a list of items.

    Attributes:
        bucket: The name of its bucket. It is empty for a local file.
        key: Its object's key, or a local file's path. For a member of an archive, a slash and the
            member's name follow.
        uri: Its whole address. That of a line ends in a colon and the line's number.
        size: Its length in bytes.
        label: The index of its class in the dataset's `classes`, or None if it has none.
    """

    bucket: str
    key: str
    uri: str
    size: int
    label: int | None

    def __repr__(self) -> str:
        return f"<Item {self.uri}>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        try:
            position = self.tell()
            self.seek(0)
            data = self.read()
            self.seek(position)
        except (Error, ValueError) as error:
            if threading.current_thread().name != "QueueFeederThread":
                raise
            # That thread would drop a worker's batch, and the DataLoader would wait for ever.
            return _raise, (error,)
        return whole_item, (data, self.bucket, self.key, self.uri, self.label, position)


class _WholeItem(io.BytesIO, Item):
    pass


def _raise(error: Exception) -> None:
    raise error


def whole_item(
    data: bytes, bucket: str, key: str, uri: str, label: int | None = None, position: int = 0
) -> Item:
    item = _WholeItem(data)
    item.bucket, item.key, item.uri, item.size, item.label = bucket, key, uri, len(data), label
    if position:
        item.seek(position)
    return item


# PyTorch's documented way to teach default_collate a type.
default_collate_fn_map[Item] = lambda batch, *, collate_fn_map=None: list(batch)
