"""A write-only file whose object appears on a clean close, and otherwise never.

A wrapper or a `finally` calls the same `close` whether the writing ended well or not. So a close
is clean only if no exception is under way, apart from those that were when the file was opened.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import weakref
from types import TracebackType
from typing import TYPE_CHECKING

from torchbucket._errors import ConfigError, StoreError
from torchbucket._util.progress import warn
from torchbucket.storage._buffers import allocate
from torchbucket.storage._config import LARGEST_PART_MIB, StoreConfig
from torchbucket.storage._store import Store
from torchbucket.storage.http._futures import run
from torchbucket.storage.io._uploader import MOST_PARTS, Uploader

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PARTS_BETWEEN_DOUBLINGS = 1000
_EQUAL_PARTS_IN_BUDGET = 6  # a writer gets half: one to fill and two on their way


def part_size(number: int, first_mib: int, *, equal: bool) -> int:
    """Parts double every thousand, so that 10,000 of them hold terabytes."""
    doublings = 0 if equal else (number - 1) // _PARTS_BETWEEN_DOUBLINGS
    return min(first_mib << doublings, LARGEST_PART_MIB) << 20


def first_part_mib(store: Store, size_hint_bytes: int | None) -> int:
    config = store.config
    if size_hint_bytes is not None:  # a tenth to spare, since a hint is often an estimate
        return max(config.part_size_mib, -(-size_hint_bytes * 11 // (10 * MOST_PARTS << 20)))
    if store.needs_equal_parts and config.part_size_mib == StoreConfig.part_size_mib:
        # They cannot grow later, so they start as large as the budget allows.
        return max(config.part_size_mib, config.memory_budget_mib // _EQUAL_PARTS_IN_BUDGET)
    return config.part_size_mib


def require_writable(store: Store, key: str) -> None:
    if not store.can_write:
        store.refuse()
    if not key or key.endswith("/"):
        raise ConfigError(f"{store.uri(key)} names a folder; expected the name of a file")


class Writer(io.BufferedIOBase):
    """A binary file whose object appears when it is closed. `tb.open` returns it for "wb"."""

    def __init__(self, store: Store, key: str, *, size_hint_bytes: int | None = None) -> None:
        self._uploader: Uploader | None = None
        self._position = 0
        require_writable(store, key)
        self._store, self.bucket, self.key, self.uri = store, store.bucket, key, store.uri(key)
        self._first_mib = first_part_mib(store, size_hint_bytes)
        self._number = 1
        self._buffer = allocate(self._part_size())
        self._filled = 0
        self._failure: BaseException | None = None
        self._pid = os.getpid()
        self._errors_at_opening = errors_under_way()
        self._is_wrapper_dropped = False

    @property
    def name(self) -> str:
        return self.uri

    @property
    def mode(self) -> str:
        return "wb"

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: ReadableBuffer, /) -> int:
        self._require_open()
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        try:
            at = 0
            while at < len(view):
                if self._filled == len(self._buffer):
                    self._send_part()
                count = min(len(view) - at, len(self._buffer) - self._filled)
                self._buffer[self._filled : self._filled + count] = view[at : at + count]
                self._filled += count
                at += count
        except BaseException as error:
            self._failure = error
            self.abort()
            raise
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        """Make the object appear, unless an exception has cut the writing short.

        After a failed `write`, raise that failure instead.
        """
        if self._is_wrapper_dropped:
            self._is_wrapper_dropped = False
            return
        # `except StopIteration` is how a loop ends well.
        errors = [each for each in errors_under_way() if type(each[0]) is not StopIteration][:1]
        if errors and errors[0] not in self._errors_at_opening and not self.closed:
            self.abort()
            warn(
                f"{self.uri} is not written, since it was closed during an exception "
                f"({type(errors[0][0]).__name__}). What was there before stays. If the file is "
                "whole, close it after the except or finally block"
            )
        self._close_cleanly()

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io`'s wrappers call this before the `close` with which they are collected.

        That is no sign of a whole file, so it is left to whoever else holds this one.
        """
        self._is_wrapper_dropped = True

    def _close_cleanly(self) -> None:
        if self._failure:
            raise self._failure
        if self.closed:
            return
        try:
            if self._uploader is None:
                run(self._store.put, self.key, self._buffer[: self._filled])
            else:
                self._uploader.send(self._buffer, self._filled)
                self._uploader.finish()
                self._abort_upload.detach()
        finally:
            self.abort()

    def abort(self) -> None:
        """Close without writing the object. What was there before stays."""
        self._buffer, self._errors_at_opening = memoryview(b""), []
        super().close()
        if self._uploader is not None:
            self._uploader = None
            self._abort_upload()

    def _outlive_exit_handlers(self) -> None:
        """For an owner that closes or aborts it in an exit handler of its own."""
        if self._uploader is not None:
            self._abort_upload.atexit = False

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self._close_cleanly()
            return
        self.abort()
        # torch.save answers a failed write with an error of its own that hides the cause.
        if self._failure and self._failure is not error:
            raise self._failure from None

    def __del__(self) -> None:
        """Unlike other files, a forgotten one is not closed: it may be incomplete."""
        with contextlib.suppress(Exception):  # at exit, modules may be gone
            if self._position and not self.closed and self._pid == os.getpid():
                warn(f"{self.uri} is not written, since it was never closed")

    def _require_open(self) -> None:
        if self._failure:
            raise self._failure
        if self.closed:
            raise ValueError(f"write to the closed file {self.uri}")

    def _part_size(self) -> int:
        return part_size(self._number, self._first_mib, equal=self._store.needs_equal_parts)

    def _send_part(self) -> None:
        if self._number == MOST_PARTS:
            raise StoreError(
                f"{self.uri} needs more than {MOST_PARTS} parts. Pass size_hint_bytes, "
                f"or raise part_size_mib from {self._first_mib}"
            )
        if self._uploader is None:
            self._uploader = Uploader(self._store, self.key, len(self._buffer))
            # Runs once: on abort, when the writer is collected, or at exit.
            self._abort_upload = weakref.finalize(self, self._uploader.abort)
        self._uploader.send(self._buffer, self._filled)
        self._number += 1
        self._buffer, self._filled = self._uploader.next_buffer(self._part_size()), 0


class TextWriter(io.TextIOWrapper):
    """A `Writer` for text. A plain wrapper would close it, and so commit, whatever happened."""

    def __init__(self, writer: Writer, encoding: str, newline: str | None) -> None:
        self._writer = writer
        super().__init__(writer, encoding=encoding, newline=newline, write_through=True)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Close without writing the object. What was there before stays."""
        self._writer.abort()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._writer.__exit__(kind, error, traceback)

    def __del__(self) -> None:
        """See `Writer.__del__`."""


def errors_under_way() -> list[tuple[BaseException, TracebackType | None]]:
    """The exception being handled, then those during which it was raised.

    The traceback tells apart two raisings of one exception object.
    """
    errors: list[tuple[BaseException, TracebackType | None]] = []
    error = sys.exc_info()[1]
    while error is not None and not any(error is seen for seen, _ in errors):
        errors.append((error, error.__traceback__))
        error = error.__context__
    return errors
