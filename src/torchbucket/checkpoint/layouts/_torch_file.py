"""`tb.save` and `tb.load`: torch's own file format, at any URI."""

from __future__ import annotations

import pickle
import re
from typing import Any

import torch

from torchbucket import storage
from torchbucket._errors import DataError
from torchbucket._util.safetensors_header import is_safetensors
from torchbucket.checkpoint.layouts._safetensors import read_safetensors, write_safetensors
from torchbucket.storage import Reader, StoreConfig, Uri

_REFUSED_TYPE = re.compile(
    r"(?:[Uu]nsupported (?:global: GLOBAL|GLOBAL|class) |but got <class ')([\w.]+)"
)


def save(
    state: Any, uri: Uri, *, size_hint_bytes: int | None = None, config: StoreConfig | None = None
) -> None:
    """`torch.save` straight to `uri`. If it fails, what was there before stays.

    A name that ends in `.safetensors` gets that format.
    """
    with storage.open(uri, "wb", config=config, size_hint_bytes=size_hint_bytes) as file:
        if file.key.lower().endswith(".safetensors"):
            write_safetensors(state, file)
        else:
            torch.save(state, file)  # type: ignore[arg-type]


def load(
    uri: Uri,
    *,
    map_location: Any = None,
    weights_only: bool = True,
    config: StoreConfig | None = None,
) -> Any:
    """`torch.load` straight from `uri`, with ranges fetched in parallel. Reads safetensors too.

    Raises:
        DataError: It is no such file, or holds a type that `weights_only` refuses.
    """
    remedy = "use tb.load(..., weights_only=False)"
    return load_from(storage.open(uri, config=config), map_location, weights_only, remedy)


def load_from(reader: Reader, map_location: Any, weights_only: bool, remedy: str) -> Any:
    """`remedy` says how the caller's user turns `weights_only` off."""
    # If a read has failed, leaving the `with` puts that failure in place of torch's.
    with reader:
        if is_safetensors(reader.peek(9)):
            return read_safetensors(reader, map_location)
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
