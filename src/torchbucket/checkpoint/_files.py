"""`tb.save` and `tb.load`: torch's own file format, at any URI."""

from __future__ import annotations

import pickle
import re
from typing import Any

import torch

from torchbucket import storage
from torchbucket._errors import DataError
from torchbucket.storage import Reader, StoreConfig, Uri

_REFUSED_TYPE = re.compile(r"Unsupported (?:global|class):? (?:GLOBAL )?(\S+)")


class RefusedTypeError(DataError):
    """The file is sound, but `weights_only` will not build something in it."""


def save(state: Any, uri: Uri, *, config: StoreConfig | None = None) -> None:
    """`torch.save` straight to `uri`. If it fails, what was there before stays."""
    with storage.open(uri, "wb", config=config) as file:
        torch.save(state, file)  # type: ignore[arg-type]


def load(
    uri: Uri,
    *,
    map_location: Any = None,
    weights_only: bool = True,
    config: StoreConfig | None = None,
) -> Any:
    """`torch.load` straight from `uri`, with ranges fetched in parallel.

    Raises:
        DataError: It is no such file, or holds a type that `weights_only` refuses.
    """
    return load_from(storage.open(uri, config=config), map_location, weights_only)


def load_from(reader: Reader, map_location: Any, weights_only: bool) -> Any:
    # If a read has failed, leaving the `with` puts that failure in place of torch's.
    with reader:
        try:
            return torch.load(reader, map_location, weights_only=weights_only)  # type: ignore[arg-type]
        except (pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
            if name := refused_type(error):
                raise RefusedTypeError(
                    f"{reader.uri} holds a {name}, which weights_only=True does not load. If you "
                    "trust the file, pass weights_only=False"
                ) from error
            raise DataError(f"torch cannot load {reader.uri}: {error}") from error


def refused_type(error: Exception) -> str | None:
    match = _REFUSED_TYPE.search(str(error))
    return match[1] if match else None
