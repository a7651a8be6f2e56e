"""The readers and writers that the two vendors' connectors hand out."""

from __future__ import annotations

import io
import os
import sys
from functools import partial
from typing import Any, NoReturn

from torchbucket.compat._endings import (
    is_failure,
    is_flush_of_a_failure,
    warn_of_discarding,
    when_forgotten,
)
from torchbucket.storage import Writer


class ObjectReader(io.BufferedIOBase):
    """One object as a seekable binary file. Like the originals, it still reads after closing."""

    def __init__(self, file: Any) -> None:
        self._file, self.bucket, self.key = file, file.bucket, file.key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file,)

    def __exit__(self, *exc_info: Any) -> None:
        self.close()
        if exc_info[0]:  # it knows why torch.load has failed
            self._file.__exit__(*exc_info)

    def __del__(self) -> None:
        """The file may live on in a copy, and closes itself."""

    def prefetch(self) -> None:
        """Nothing to do: reading ahead is always on."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> Any:
        return self._file.read(size)

    def read1(self, size: int = -1, /) -> Any:
        return self._file.read1(size)

    def readline(self, size: int | None = -1, /) -> Any:
        return self._file.readline(size)

    def readinto(self, buffer: Any, /) -> Any:
        return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> Any:
        position = self._file.seek(offset, whence)
        return position if position <= self._file.size else self._file.seek(self._file.size)

    def tell(self) -> Any:
        return self._file.tell()


class Unreadable:
    """What stands for an object that could not be fetched, since transforms catch that."""

    def __init__(self, bucket: str, key: str, error: Exception) -> None:
        self.bucket, self.key, self._error = bucket, key, error

    def _fail(self, *arguments: object) -> NoReturn:
        raise self._error

    read = read1 = readline = readinto = seek = _fail

    def tell(self) -> int:
        return 0

    def __exit__(self, *exc_info: object) -> None:
        """Nothing is open."""


class ObjectWriter(io.BufferedIOBase):
    """The object appears on closing or when it is forgotten, unless writing it has failed."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        when_forgotten(self, writer.uri, partial(_finish, writer))

    def __exit__(self, *exc_info: Any) -> None:
        if not is_failure(exc_info[1]):
            exc_info = None, None, None
        elif not self.closed:
            warn_of_discarding(self._writer.uri)
        self._writer.__exit__(*exc_info)

    def __del__(self) -> None:
        """`when_forgotten` does it, since that also runs at exit while modules are still there."""

    @property
    def closed(self) -> bool:
        return self._writer.closed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        count = self._writer.write(data)
        self._writer._outlive_exit_handlers()
        return count

    def tell(self) -> int:
        return self._writer.tell()

    def flush(self) -> None:
        if is_flush_of_a_failure():
            _finish(self._writer, True)

    def close(self) -> None:
        if is_failure(sys.exc_info()[1]):
            self._writer.close()  # which tells an error that cut the writing short from older ones
        else:
            self._writer.__exit__(None, None, None)


def _finish(writer: Writer, has_failed: bool) -> None:
    if writer.closed:
        return
    if has_failed:
        warn_of_discarding(writer.uri)
        writer.abort()
    else:
        writer.__exit__(None, None, None)
