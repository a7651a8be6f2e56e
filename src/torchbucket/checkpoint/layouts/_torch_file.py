"""`tb.save` and `tb.load`: torch's own file format, at any URI."""

from __future__ import annotations

import pickle
import re
from typing import Any

import torch

from torchbucket import storage
from torchbucket._errors import DataError
from torchbucket._util.no_collection import no_collection
from torchbucket._util.safetensors_header import is_safetensors
from torchbucket.checkpoint.layouts._one_download import shared_by_machine
from torchbucket.checkpoint.layouts._safetensors import index_safetensors, safetensors_pieces
from torchbucket.checkpoint.layouts._torch_index import index_torch_file
from torchbucket.checkpoint.layouts._torch_pieces import (
    OwnLayoutError,
    PieceOf,
    piece_of,
    torch_pieces,
)
from torchbucket.checkpoint.layouts._unread import Unread, fill
from torchbucket.storage import Piece, Reader, StoreConfig, Uri

_REFUSED_TYPE = re.compile(
    r"(?:[Uu]nsupported (?:global: GLOBAL|GLOBAL|class) |but got <class ')([\w.]+)"
)


def save(
    state: Any, uri: Uri, *, size_hint_bytes: int | None = None, config: StoreConfig | None = None
) -> None:
    """Save a state as one file at any URI, as `torch.save` would.

    The file is sent from the tensors' own memory, and nothing touches the disk. If the save fails,
    what was at `uri` before stays.

    Args:
        state: Anything that `torch.save` takes. For safetensors, a flat dict of dense tensors.
        uri: The file. If its name ends in `.safetensors` it gets that format, and otherwise it is
            an ordinary file of `torch.save`.
        size_hint_bytes: The file's expected size, from which the size of the upload's parts is
            chosen. It is used only for tensors on a vendor's accelerator, such as an Ascend NPU,
            where the size is not known in advance. None leaves the choice to `config`.
        config: How to reach the store. None uses the defaults and the environment.

    Raises:
        ConfigError: `uri` names a folder, or safetensors cannot hold `state`.
        StoreError: The file cannot be written.
    """
    store, key = storage.connect(uri, config)
    try:
        pieces = pieces_for(state, store.uri(key))
    except OwnLayoutError:
        with storage.open(uri, "wb", config=config, size_hint_bytes=size_hint_bytes) as file:
            torch.save(state, file)  # type: ignore[arg-type]
    else:
        storage.write_pieces(store, key, pieces)


def pieces_for(state: Any, uri: str, place: PieceOf = piece_of) -> list[Piece]:
    is_flat = uri.lower().endswith(".safetensors")
    return safetensors_pieces(state, uri) if is_flat else torch_pieces(state, place)


def load(
    uri: Uri,
    *,
    map_location: Any = None,
    weights_only: bool = True,
    into: Any = None,
    config: StoreConfig | None = None,
) -> Any:
    """Load a file of `torch.save`, or a safetensors file, from any URI.

    The format is told from the content, and ranges of the file are fetched in parallel. The ranks
    of a machine that load one large file at about the same time share one download, for which the
    machine holds one more copy of the file in memory until they all have it.

    Args:
        uri: The file.
        map_location: Where to put the tensors, as for `torch.load`. For safetensors it must be a
            device. None means the devices that they were saved from, or the CPU for safetensors
            and with `into`.
        weights_only: Whether to load only tensors and plain data, as for `torch.load`. False lets
            the file run code. Before PyTorch 2.6, even True is not safe for a stranger's file.
        into: A state such as `model.state_dict()`, whose tensors are filled in place, which
            spares a second copy of them. Each must be in the file under the same keys and with
            the same shape, which is checked before anything changes. If the download fails later,
            they are partly filled. None makes new tensors.
        config: How to reach the store. None uses the defaults and the environment.

    Returns:
        The saved state. With `into` it has the tensors of `into`, whose dicts and lists are also
            given the file's other values.

    Raises:
        NotFoundError: There is no such file.
        DataError: The file is in neither format, is damaged, does not fit `into`, or holds a type
            that `weights_only` refuses.
        ConfigError: `into` holds a module or an optimizer in place of its `state_dict()`.
        StoreError: The file cannot be read.
    """
    remedy = "use tb.load(..., weights_only=False)"
    return load_from(storage.open(uri, config=config), map_location, weights_only, remedy, into)


def load_from(
    reader: Reader, map_location: Any, weights_only: bool, remedy: str, into: Any = None
) -> Any:
    """`remedy` says how the caller's user turns `weights_only` off."""
    map_location = "cpu" if into is not None and map_location is None else map_location
    with reader, shared_by_machine(reader) as file:
        with no_collection():
            if (unread := index_file(file, map_location)) and unread.read(file, into):
                return unread.state
        del unread
        state = _load_by_torch(file, map_location, weights_only, remedy)
        return state if into is None else fill(into, state, file.uri)


def index_file(reader: Reader, device: Any, *, allow_foreign: bool = False) -> Unread | None:
    if is_safetensors(reader.peek(9)):
        return index_safetensors(reader, device)
    is_device = isinstance(device, str | torch.device | None)
    return index_torch_file(reader, device, allow_foreign=allow_foreign) if is_device else None


def _load_by_torch(reader: Reader, map_location: Any, weights_only: bool, remedy: str) -> Any:
    # If a read has failed, leaving the `with` puts that failure in place of torch's.
    with reader:
        try:
            return torch.load(reader, map_location, weights_only=weights_only)  # type: ignore[arg-type]
        except MemoryError:
            raise
        except Exception as error:  # an unpickler can answer a wrong file with any of them
            if name := refused_type(error):
                raise DataError(
                    f"{reader.uri} holds a {name}, which weights_only=True does not load. If you "
                    "trust the file, allow that with torch.serialization.add_safe_globals "
                    f"(PyTorch 2.4), or {remedy}"
                ) from error
            if isinstance(error, pickle.UnpicklingError):  # torch would advise to drop the guard
                raise DataError(
                    f"torch cannot load {reader.uri}: it is no file of torch.save's, or holds what "
                    "weights_only=True does not load"
                ) from error
            raise DataError(f"torch cannot load {reader.uri}: {error!r}") from error


def refused_type(error: Exception) -> str | None:
    match = _REFUSED_TYPE.search(str(error))
    return match[1] if match else None
