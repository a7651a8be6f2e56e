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
    """Open an object in a store, or a local file, for reading or writing.

    A file that is opened for reading can seek. It fetches ranges in parallel, and reads further
    ahead the longer you read in sequence. It stays with the version that it opened, and a read
    raises `ChangedError` if it needs more of an object that has been replaced.

    A file that is opened for writing uploads parts in parallel, and cannot seek. The object appears
    when the file is closed, and `close` raises the error if that fails. What was there before
    stays in these cases:

    - You call the file's `abort()`, which closes it without writing.
    - The file is never closed.
    - An exception or Ctrl-C is under way when it is closed, whether by its `with` block, a wrapper
      or your own `except` or `finally`. To keep what you have written, close it after that block.
      A file that is both opened and closed inside such a block is written as usual.

    Args:
        uri: The object's URI, such as "s3://bucket/key", or a local path.
        mode: "rb" or "r" to read bytes or text, and "wb" or "w" to write them.
        config: The store's settings. None means the defaults.
        size_hint_bytes: About how many bytes will be written, so that the parts are large enough.
            None is enough for 7.8 TiB, or for 625 GiB on a store that needs parts of one size,
            such as Cloudflare R2.
        encoding: The encoding of text. None means UTF-8, and skips a byte order mark on reading.
        newline: How the ends of lines are translated in text, as in the built-in `open`.

    Returns:
        A file object, which is also a context manager. Its `name` is the URI. One that reads bytes
            also has the object's `size` in bytes.

    Raises:
        NotFoundError: There is nothing to read at `uri`.
        AccessError: The store does not let these credentials read the object.
        UnavailableError: The store cannot be reached.
        ConfigError: The URI or the mode is wrong, an argument does not suit the mode, or a file to
            write names a folder or lies in a store that can only be read.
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
