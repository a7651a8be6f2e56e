"""`tb.open`."""

from __future__ import annotations

import io
from typing import Literal, overload

from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._connect import connect
from torchbucket.storage._uri import Uri
from torchbucket.storage.http._futures import run
from torchbucket.storage.io._reader import Reader
from torchbucket.storage.io._writer import TextWriter, Writer


@overload
def open(uri: Uri, mode: Literal["rb"] = "rb", *, config: StoreConfig | None = None) -> Reader: ...
@overload
def open(
    uri: Uri,
    mode: Literal["wb"],
    *,
    config: StoreConfig | None = None,
    size_hint_bytes: int | None = None,
) -> Writer: ...
@overload
def open(
    uri: Uri,
    mode: Literal["r"],
    *,
    config: StoreConfig | None = None,
    encoding: str | None = None,
    newline: str | None = None,
) -> io.TextIOWrapper: ...
@overload
def open(
    uri: Uri,
    mode: Literal["w"],
    *,
    config: StoreConfig | None = None,
    size_hint_bytes: int | None = None,
    encoding: str | None = None,
    newline: str | None = None,
) -> TextWriter: ...
def open(
    uri: Uri,
    mode: str = "rb",
    *,
    config: StoreConfig | None = None,
    size_hint_bytes: int | None = None,
    encoding: str | None = None,
    newline: str | None = None,
) -> Reader | Writer | io.TextIOWrapper:
    """Open an object or a local file.

    A reader can seek, and sees the version that was there when it was opened. A writer's object
    appears when it is closed. The old one stays after `abort()`, after garbage collection, and if
    an exception closes the writer, also through a wrapper or a `finally`.

    Args:
        mode: "rb", "wb", "r" or "w".
        size_hint_bytes: About how many bytes will be written. Needed only beyond 625 GiB, on a
            store that demands equal parts.
        encoding: For text. UTF-8 by default; a byte order mark is skipped on reading.
        newline: For text, as in the built-in `open`.

    Raises:
        NotFoundError: There is nothing to read at `uri`.
    """
    require_one_of(("rb", "wb", "r", "w"), mode=mode)
    if "b" in mode and (encoding or newline is not None):
        raise ConfigError(f"mode {mode!r} takes no encoding or newline")
    if size_hint_bytes is not None:
        if "r" in mode:
            raise ConfigError("size_hint_bytes is for writing")
        require_at_least(0, size_hint_bytes=size_hint_bytes)
    store, key = connect(uri, config)
    if "w" in mode:
        writer = Writer(store, key, size_hint_bytes=size_hint_bytes)
        return writer if mode == "wb" else TextWriter(writer, encoding or "utf-8", newline)
    reader = Reader(store, run(store.head, key))
    if mode == "rb":
        return reader
    return io.TextIOWrapper(reader, encoding=encoding or "utf-8-sig", newline=newline)
