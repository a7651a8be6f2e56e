"""Reading and writing what is in a file."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from torchbucket import storage
from torchbucket._errors import ConfigError, NotFoundError
from torchbucket.compat._endings import (
    is_failure,
    is_flush_of_a_failure,
    warn_of_discarding,
    when_forgotten,
)
from torchbucket.compat.moxing._access import config, falling_back_to_moxing, is_remote, uri_of
from torchbucket.compat.moxing._folders import exists
from torchbucket.storage import errors_under_way, translated

_PIECE = 8 << 20


@falling_back_to_moxing
def read(url: str, client_id: int = 0, binary: bool = False, exist_check: bool = True) -> Any:
    """Return a file's content: bytes with `binary`, and otherwise UTF-8 text."""
    with storage.open(uri_of(url), config=config()) as file:
        return file.read() if binary else file.read().decode("utf-8-sig")


@falling_back_to_moxing
def write(url: str, data: str | bytes, binary: bool = False) -> None:
    """Replace a file's content. Text is written as UTF-8."""
    with storage.open(uri_of(url), "wb", config=config()) as file:
        file.write(data.encode() if isinstance(data, str) else data)


@falling_back_to_moxing
def append(url: str, data: str | bytes, binary: bool = False) -> None:
    """Add `data` to the end of a file. An object is uploaded again whole."""
    with File(url, "ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)


@falling_back_to_moxing
def append_remote(src_url: str, dst_url: str) -> None:
    """Add the content of `src_url` to the end of `dst_url`."""
    with storage.open(uri_of(src_url), config=config()) as source, File(dst_url, "ab") as file:
        shutil.copyfileobj(source, file, _PIECE)


@falling_back_to_moxing
def File(name: str, mode: str = "r") -> Any:
    """Open a file. An object that is written to is uploaded whole at each `flush` and `close`."""
    return OpenFile(name, mode, "utf-8", None, "")


class OpenFile:
    """An object that is written to lives in a temporary file, and is uploaded at each flush."""

    def __init__(
        self, name: str, mode: str, encoding: str | None, errors: str | None, newline: str | None
    ) -> None:
        kind = mode.replace("b", "", 1).replace("t", "", 1).replace("+", "", 1)
        if kind not in ("r", "w", "a", "x"):
            raise ConfigError(f"mode must be r, w or a, with b or + if need be, not {mode!r}")
        self._upload: _Upload | None = None
        self.name, self.mode = name, mode
        binary_mode = kind + "b" + "+" * ("+" in mode)
        binary: Any
        if not is_remote(name):
            try:
                binary = open(name, binary_mode)  # noqa: SIM115
            except OSError as error:
                raise translated(error, name) from None
        elif binary_mode == "rb":
            binary = storage.open(uri_of(name), config=config())
        else:
            self._upload = _Upload(uri_of(name), kind)
            binary = open(os.dup(self._upload.file.fileno()), binary_mode.replace("x", "w"))  # noqa: SIM115
            binary.seek(0, os.SEEK_END if kind == "a" else os.SEEK_SET)
        if "b" not in mode and binary_mode == "rb" and encoding in (None, "utf-8"):
            encoding = "utf-8-sig"
        self._binary: IO[bytes] = binary
        self._file: Any = binary
        if "b" not in mode:
            self._file = io.TextIOWrapper(binary, encoding or "utf-8", errors, newline)
        if self._upload:
            when_forgotten(self, name, partial(self._upload.finish, self._file))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.readline, b"" if "b" in self.mode else "")

    def __next__(self) -> Any:
        return next(iter(self))

    def __enter__(self) -> OpenFile:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        if self._upload:
            self._upload.finish(self._file, is_failure(exc_info[1]))
        self._file.close()
        if isinstance(self._binary, storage.Reader):  # it knows why torch.load has failed
            self._binary.__exit__(*exc_info)

    def size(self) -> int:
        if isinstance(self._binary, storage.Reader):
            return self._binary.size
        self._file.flush()
        return os.fstat(self._binary.fileno()).st_size

    def flush(self) -> None:
        self._file.flush()
        if self._upload and is_flush_of_a_failure():
            self._upload.discard()
        # A wrapper flushes before it closes, so then the close decides.
        if self._upload and not self._upload.may_be_cut_short():
            self._upload.send()

    def close(self) -> None:
        if self._upload:
            self._upload.finish(self._file, self._upload.may_be_cut_short())
        self._file.close()


class _Upload:
    def __init__(self, uri: str, kind: str) -> None:
        self.uri, self._is_appending, self._is_discarded = uri, kind == "a", False
        self._errors_at_opening = errors_under_way()
        if kind == "x" and exists(uri):
            raise FileExistsError(errno.EEXIST, "exists already", uri)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sent: int | None = None
        if kind in "ra":
            try:
                with storage.open(uri, config=config()) as old:
                    shutil.copyfileobj(old, self.file, _PIECE)
                self._mark_as_sent()
            except NotFoundError:
                if kind == "r":
                    raise

    def may_be_cut_short(self) -> bool:
        """Whether an exception is under way that was raised after the file was opened."""
        new = [error for error in errors_under_way()[:1] if error not in self._errors_at_opening]
        return bool(new) and is_failure(new[0][0]) and not self._is_appending

    def discard(self) -> None:
        """What was appended before an error is still worth having."""
        if not (self._is_appending or self._is_discarded):
            self._is_discarded = True
            warn_of_discarding(self.uri)

    def finish(self, wrapper: IO[Any], has_failed: bool) -> None:
        wrapper.close()
        if not self.file.closed:
            with self.file:
                if has_failed:
                    self.discard()
                self.send()

    def send(self) -> None:
        descriptor, at = self.file.fileno(), 0
        if self._is_discarded or self._sent == os.fstat(descriptor).st_mtime_ns:
            return
        with storage.open(self.uri, "wb", config=config()) as writer:
            while piece := os.pread(descriptor, _PIECE, at):
                at += writer.write(piece)
        self._mark_as_sent()

    def _mark_as_sent(self) -> None:
        """By a time in the past, which any write changes."""
        os.utime(self.file.fileno(), ns=(0, 0))
        self._sent = 0
