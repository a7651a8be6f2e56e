"""Uploading the output while a job runs, and when it ends in any way that can be noticed."""

from __future__ import annotations

import atexit
import contextlib
import glob
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchbucket._util.exiting import exit_if_failed, fail_at_exit, flush_streams
from torchbucket._util.progress import warn
from torchbucket._util.ranks import find_ranks
from torchbucket.job._file_tracker import LOOK_EVERY_S, tracker_for
from torchbucket.job._output import Output
from torchbucket.job._places import OUTPUT_VARIABLE
from torchbucket.job._writing import flush_own_files, open_for_writing

_SETTLE_S = 2.0


class PeriodicUpload:
    """A thread that uploads every so often."""

    def __init__(self, output: Output, every_s: float) -> None:
        self.output, self._every_s = output, every_s
        self._has_ended, self._started_at = threading.Event(), time.time()
        threading.Thread(target=self._repeat, name="torchbucket-output", daemon=True).start()

    def end(self, torn: Callable[[str], bool] | None) -> bool:
        """Upload for the last time, and tell whether that worked."""
        self._has_ended.set()
        try:
            if not self.output.upload(torn=torn, is_end=True) and self._is_parent():
                warn(f"nothing was uploaded, since nothing new was written to {self.output.folder}")
        except (OSError, ValueError) as error:
            warn(f"the upload failed, so the output is only in {self.output.folder}: {error}")
            return False
        if self._is_parent() and (beside := _written_beside(self.output.folder, self._started_at)):
            warn(f"not uploaded, since a missing / put them beside the output folder: {beside[:5]}")
        return True

    def _is_parent(self) -> bool:
        return not os.environ.get(OUTPUT_VARIABLE) and find_ranks().rank == 0 and not _is_worker()

    def _repeat(self) -> None:
        due = time.monotonic() + self._every_s
        while not self._has_ended.wait(min(LOOK_EVERY_S, self._every_s)):
            self.output.notes.notice_ends()  # the sooner, the fewer files are in doubt
            if time.monotonic() < due:
                continue
            try:
                self.output.upload(settle_s=min(_SETTLE_S, self._every_s))
            except (OSError, ValueError) as error:
                warn(f"uploading the output failed, and will be tried again: {error}")
            due = time.monotonic() + self._every_s


class InProcessUpload(PeriodicUpload):
    """In the job's own process, which it ends with an error if the last upload fails."""

    def __init__(self, output: Output, every_s: float) -> None:
        super().__init__(output, every_s)
        self._pid = os.getpid()
        self._tracker = tracker_for(output.notes.folder, output.folder)
        os.environ.update(output.notes.variables(os.environ))
        # In the main thread, where a signal handler that uploads too would wait for itself.
        self._is_uploading = False
        self._put_off: list[int] = []
        self._earlier: dict[int, Any] = {}
        if _is_worker():  # multiprocessing's children skip the usual exit handlers
            sys.modules["multiprocessing.util"].Finalize(None, self._at_exit, exitpriority=0)
        atexit.register(self._at_exit)
        os.register_at_fork(before=lambda: output.inherited.update(self._own_open_files()))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._on_signal)

    def upload(self) -> None:
        if self._is_uploading and threading.current_thread() is threading.main_thread():
            return  # from a signal handler; what it has saved goes with the next upload
        with self._uploading():
            self.output.upload()

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        self._is_uploading |= is_main
        try:
            yield
        finally:
            if is_main:
                self._is_uploading = False
                while self._put_off:
                    signal.raise_signal(self._put_off.pop())

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or self._has_ended.is_set():
            return
        with self._uploading():
            if self._own_open_files():
                flush_own_files()
            self._tracker.end()
            has_worked = self.end((lambda _: False) if self._tracker.has_failed else None)
        if not has_worked:
            fail_at_exit()
            if _is_worker():
                exit_if_failed()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        earlier, is_ours = self._earlier[number], os.getpid() == self._pid
        if is_ours and self._is_uploading and number == signal.SIGTERM:
            self._put_off.append(number)
            return
        if is_ours:
            self._tracker.look()
        if callable(earlier):
            try:
                earlier(number, frame)
            except BaseException:  # which will close these files, finished or not
                if is_ours:
                    self._tracker.doubt_open_files()
                raise
            return
        # Here and now, while files that are half written can still be seen to be open.
        if is_ours and not self._has_ended.is_set():
            self._is_uploading = True
            self._tracker.doubt_open_files()
            self._tracker.end()
            self.end(open_for_writing(self.output.folder).__contains__)
            flush_streams()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process does not die of its own signal

    def _own_open_files(self) -> set[str]:
        return set(open_for_writing(self.output.folder, only_own=True))


def _written_beside(folder: str, since: float) -> list[str]:
    """Such as /tmp/outputmodel.pt, from `folder + "model.pt"`."""
    with contextlib.suppress(OSError):
        paths = filter(os.path.isfile, glob.glob(glob.escape(folder) + "?*"))
        return sorted(path for path in paths if os.path.getmtime(path) >= since - 1)
    return []


def _is_worker() -> bool:
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process())
