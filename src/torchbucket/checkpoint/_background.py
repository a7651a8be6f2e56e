"""One piece of work at a time in a thread, whose failure cannot go unnoticed."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from torchbucket._util.exiting import fail_at_exit
from torchbucket._util.progress import warn

_SWITCH_INTERVAL_S = 0.0002

_unreported: dict[int, BaseException] = {}
_intervals: list[float] = []  # the interpreter's own, and then one entry for each thread at work
_counting = threading.Lock()


class Background:
    def __init__(self, work: Callable[[], None], title: str = "saving a checkpoint") -> None:
        self._title = title
        self._work: Callable[[], None] | None = work
        self._pid = os.getpid()
        self._error: BaseException | None = None
        self._is_done = threading.Event()  # a join that Ctrl-C interrupts cannot be repeated
        try:
            # Not a daemon, so that the interpreter waits for it.
            threading.Thread(target=self._run, name="torchbucket-save", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting already
            self._run()
        if not threading.main_thread().is_alive():  # and will not wait for threads again
            self.wait()

    def join(self) -> None:
        """Wait for the work, and leave its failure to whoever started it."""
        if os.getpid() == self._pid:
            self._is_done.wait()

    def wait(self) -> None:
        """Wait for the work, and raise its failure the first time."""
        self.join()
        if os.getpid() == self._pid:
            error, self._error = self._error, None
            if error:
                _unreported.pop(id(error), None)
                raise error

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work
            with _short_switch_interval():
                work()
        except BaseException as error:
            self._error = _unreported[id(error)] = error
            # Said now too: the next call may be hours away, and some processes exit without hooks.
            warn(f"{self._title} failed: {error}")
        finally:
            self._is_done.set()


@contextlib.contextmanager
def _short_switch_interval() -> Iterator[None]:
    """A request needs the GIL dozens of times, and beside a busy loop waits 5 ms for each."""
    with _counting:
        if not _intervals:
            _intervals.append(sys.getswitchinterval())
            sys.setswitchinterval(min(_intervals[0], _SWITCH_INTERVAL_S))
        _intervals.append(0)
    try:
        yield
    finally:
        with _counting:
            _intervals.pop()
            if len(_intervals) == 1:
                sys.setswitchinterval(_intervals.pop())


def _start_child() -> None:
    global _counting
    _counting = threading.Lock()
    _unreported.clear()
    if _intervals:
        sys.setswitchinterval(_intervals[0])
        _intervals.clear()


os.register_at_fork(after_in_child=_start_child)


@atexit.register
def _report_at_exit() -> None:
    for error in _unreported.values():
        traceback.print_exception(error)
        fail_at_exit()
