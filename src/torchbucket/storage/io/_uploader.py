"""A multipart upload that moves in a thread of its own while the caller makes the next part.

The thread never completes the upload: only the caller does, in `finish`. So whatever becomes of
the thread, the object appears only if the caller saw every part arrive.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import warnings
from collections.abc import Iterator

from torchbucket._errors import Error
from torchbucket.storage._budget import Share
from torchbucket.storage._buffers import allocate
from torchbucket.storage._store import Part, Store, Upload
from torchbucket.storage.http._futures import Future, run, settle, wait_for_any

MOST_PARTS = 10_000
_ABORT_TIMEOUT_S = 10.0


class Uploader:
    def __init__(self, store: Store, key: str, first_buffer_size: int) -> None:
        self._store = store
        self._pid = os.getpid()
        self._upload = run(store.create_upload, key)
        self._share = Share()
        self._share.add(first_buffer_size)
        self._count = self._offset = 0
        self._parts: list[Part] = []
        self._filled: queue.SimpleQueue[tuple[int, int, memoryview, int] | None]
        self._filled = queue.SimpleQueue()
        self._emptied: queue.SimpleQueue[memoryview | BaseException] = queue.SimpleQueue()
        self._in_flight = 0
        self._is_stopped = False
        self._futures: dict[Future[Part], memoryview] = {}
        self._thread = threading.Thread(target=self._work, name="torchbucket-upload", daemon=True)
        # None can be started while the interpreter exits; the caller then drives as it waits.
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def send(self, buffer: memoryview, size: int) -> None:
        """Upload the first `size` bytes of a buffer as the next part. The buffer becomes ours."""
        self._count += 1
        self._in_flight += 1
        self._filled.put((self._count, self._offset, buffer, size))
        self._offset += size

    def next_buffer(self, size: int) -> memoryview:
        """A buffer to fill: one that has come back, a new one within the budget, or a wait."""
        while self._in_flight and (
            not self._emptied.empty() or not self._share.admits(size, self._store.budget)
        ):
            buffer = self._take_back()
            if len(buffer) == size:
                return buffer
            self._share.add(-len(buffer))
        self._share.add(size)
        return allocate(size, will_be_filled=True)

    def finish(self) -> None:
        while self._in_flight:
            self._take_back()
        self._stop()
        run(self._store.complete_upload, self._upload, sorted(self._parts))

    def abort(self) -> None:
        if os.getpid() == self._pid:  # a forked child must leave its parent's upload alone
            self._stop()
            abort_upload(self._store, self._upload)

    def _take_back(self) -> memoryview:
        if os.getpid() != self._pid:
            raise Error(
                f"{self._store.uri(self._upload.key)} is being written by the parent process"
            )
        while self._thread.ident is None and self._emptied.empty():
            self._advance()
        outcome = self._emptied.get()
        if isinstance(outcome, BaseException):
            raise outcome
        self._in_flight -= 1
        return outcome

    def _stop(self) -> None:
        self._is_stopped = True
        self._filled.put(None)
        if self._thread.ident is None:
            self._cancel()
        elif threading.current_thread() is not self._thread:
            self._thread.join(_ABORT_TIMEOUT_S)
        self._share.add(-self._share.held)

    def _work(self) -> None:
        try:
            while not self._is_stopped:
                self._advance()
        except BaseException as error:
            self._emptied.put(error)
        finally:
            self._cancel()

    def _advance(self) -> None:
        futures = self._futures
        if (not futures or not self._filled.empty()) and (filled := self._filled.get()):
            number, offset, buffer, size = filled
            future = Future(self._store.put_part, self._upload, number, offset, buffer[:size])
            futures[future.start()] = buffer
        for future in wait_for_any(futures, timeout_s=0.002):
            self._parts.append(future.result())
            self._emptied.put(futures.pop(future))

    def _cancel(self) -> None:
        for future in self._futures:
            future.cancel()
        settle()


@contextlib.contextmanager
def aborting_on_failure(store: Store, upload: Upload) -> Iterator[None]:
    try:
        yield
    except BaseException:
        abort_upload(store, upload)
        raise


def abort_upload(store: Store, upload: Upload) -> None:
    """Abort while another error is on its way up: briefly, and without hiding that error."""
    future = Future(store.abort_upload, upload).start()
    deadline = time.monotonic() + _ABORT_TIMEOUT_S
    try:
        while not wait_for_any([future], timeout_s=0.01):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {_ABORT_TIMEOUT_S:g} s")
        future.result()
    except OSError as error:
        warnings.warn(
            f"could not abort the upload to {store.uri(upload.key)} ({error}). The object is "
            "unchanged, but the parts take up space until a lifecycle rule removes them",
            stacklevel=2,
        )
    finally:
        future.cancel()
