"""Turning SIGTERM and Ctrl-C into a request that the loop honours between steps."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from typing import Any

EXIT_CODE = 75  # EX_TEMPFAIL: everything is saved, so try again
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Preempted(BaseException):
    """All ranks have agreed to stop here."""


class Preemption:
    """Inside `with`, a signal only sets `is_requested`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.is_requested = self._was_interrupted = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> None:
        self.is_requested = self._was_interrupted = False
        if threading.current_thread() is threading.main_thread():
            heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            self._earlier = {number: signal.signal(number, self._note) for number in heeded}

    def __exit__(self, *exc_info: object) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        self.is_requested = True
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True


# torchrun, Slurm and terminals signal a whole group of processes. A loader's worker that died of
# it would raise in the middle of a step, before anything is saved.
@contextlib.contextmanager
def workers_shielded() -> Iterator[None]:
    """Processes started inside inherit a mask that blocks the signals from their first moment."""
    # A fork server would pass the mask on to processes that are not ours.
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def ignore_signals(_worker_id: int) -> None:
    """For workers that come from a fork server, and so inherit no mask."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
