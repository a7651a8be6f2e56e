"""What a dataset yields, or hands to its transform."""

from __future__ import annotations

import io
import threading
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from torchbucket._errors import Error


class Item(io.BufferedIOBase):
    """An object, a member of an archive or a line, as a seekable binary file.

    It pickles with its bytes and without credentials. `label` is its class's index, or None.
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
