"""The readers and writers that the two vendors' connectors hand out."""

from __future__ import annotations

import io
import os
import sys
import weakref
from typing import Any

from torchbucket._progress import warn
from torchbucket.storage import Writer


class ObjectReader(io.BufferedIOBase):
    """One object as a seekable binary file."""

    def __init__(self, file: Any) -> None:
        self._file, self.bucket, self.key = file, file.bucket, file.key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file,)

    def __exit__(self, *exc_info: Any) -> None:
        super().close()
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
        return self._file.seek(offset, whence)

    def tell(self) -> Any:
        return self._file.tell()

    def close(self) -> None:
        super().close()
        self._file.close()


class ObjectWriter(io.BufferedIOBase):
    """The object appears on closing, unless writing it has failed.

    Scripts write `torch.save(state, checkpoint.writer(uri))`, so a forgotten one is closed too.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer, self._earlier_error = writer, sys.exc_info()[1]
        weakref.finalize(self, _close_forgotten, writer, os.getpid())

    def __exit__(self, *exc_info: Any) -> None:
        self._writer.__exit__(*exc_info)

    def __del__(self) -> None:
        """The finalizer does it, since that also runs at exit while modules are still there."""

    @property
    def closed(self) -> bool:
        return self._writer.closed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        count = self._writer.write(data)
        self._writer.outlive_exit_handlers()
        return count

    def tell(self) -> int:
        return self._writer.tell()

    def flush(self) -> None:
        # torch.save flushes even when it fails, which is our only sign without a `with`.
        if sys.exc_info()[1] not in (None, self._earlier_error):
            self._writer.abort()

    def close(self) -> None:
        self._writer.close()


def _close_forgotten(writer: Writer, pid: int) -> None:
    if writer.closed or os.getpid() != pid:
        return
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # an exception ended the script
        writer.abort()
        return
    try:
        writer.close()
    except OSError as error:
        warn(f"{writer.uri} was never closed, and saving it now failed: {error}")
