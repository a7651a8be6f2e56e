"""The file of `torch.save`, as pieces that point at the tensors' own memory."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbucket._util.no_collection import no_collection
from torchbucket._util.tensor_bytes import memory_of
from torchbucket._util.zip_layout import LOCAL_CRC_AT, lay_out
from torchbucket.storage import Piece

PieceOf = Callable[[Tensor], Piece]  # for a flat tensor of bytes


class OwnLayoutError(Exception):
    """A device may hold its tensors in a layout that only its own patched `torch.save` knows."""


def piece_of(data: Tensor) -> Piece:
    """A GPU's bytes are copied only when their turn comes."""
    if data.device.type == "cpu":
        return Piece(len(data), memory_of(data))
    return Piece(len(data), lambda: memory_of(data.cpu()))


@no_collection()
def torch_pieces(state: Any, place: PieceOf = piece_of) -> list[Piece]:
    pickler = _Pickler(file := io.BytesIO(), 2)
    pickler.found = {}
    pickler.dump(state)
    storages = []
    for key, storage in pickler.found.values():
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        storages.append((f"data/{key}", place(data)))
    return zipped(file.getvalue(), storages)


class _Pickler(pickle.Pickler):
    found: dict[tuple[int, torch.dtype], tuple[str, Any]]

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch.storage.TypedStorage):
            storage, dtype = value._untyped_storage, value.dtype
            kind = getattr(torch, value._pickle_storage_type())  # type: ignore[no-untyped-call]
        elif isinstance(value, torch.UntypedStorage):
            storage, dtype, kind = value, torch.uint8, torch.UntypedStorage
        else:
            return None
        if storage.device.type not in ("cpu", "cuda", "mps"):
            raise OwnLayoutError
        key, _ = self.found.setdefault((storage._cdata, dtype), (str(len(self.found)), storage))
        count = storage.nbytes() // torch._utils._element_size(dtype)  # type: ignore[no-untyped-call]
        return "storage", kind, key, str(storage.device), count


def zipped(pickled: bytes, storages: list[tuple[str, Piece]]) -> list[Piece]:
    notes = {"data.pkl": pickled, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    entries = [*((name, Piece(len(data), data)) for name, data in notes.items()), *storages]
    headers, directory, places = lay_out([(f"archive/{name}", each.size) for name, each in entries])
    pieces: list[Piece] = []
    for header, (_, piece) in zip(headers, entries, strict=True):
        pieces += Piece(len(header), header, [(LOCAL_CRC_AT, 1)]), piece
    holes = [(at, 2 * number + 1 - len(pieces)) for number, at in enumerate(places)]
    return [*pieces, Piece(len(directory), directory, holes)]
