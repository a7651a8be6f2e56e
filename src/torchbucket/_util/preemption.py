"""Turning SIGTERM and Ctrl-C into a request that a training loop honours between steps."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torchbucket._util.collectives import RankGroup
from torchbucket._util.progress import say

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
            caught = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            self._earlier = {number: signal.signal(number, self._on_signal) for number in caught}

    def __exit__(self, *exc_info: object) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def is_agreed(self, ranks: RankGroup) -> bool:
        """Whether any rank has had a signal. Every rank must ask at the same step."""
        return bool(ranks.add_up(lambda: [self.is_requested], 1)[0])

    def _on_signal(self, number: int, _: object) -> None:
        self.is_requested = True
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True


def exit_once_saved(step: int, wait: Callable[[], None], ranks: RankGroup) -> NoReturn:
    """No rank may leave before the upload has ended, or torchrun kills the others."""
    ranks.each(wait)
    say(f"Stopped and saved at step {step}; run the same command to go on")
    raise SystemExit(EXIT_CODE) from None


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


def pass_over_signals() -> None:
    """For a worker. With a handler in place of the mask, programs that it starts can be stopped."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
