"""The script that `run` starts: passing signals on, and what it may have left half written."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection

from torchbucket._errors import ConfigError
from torchbucket.job._writing import open_for_writing
from torchbucket.storage._sameness import CLOCK_TICK_S

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FATAL = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)
_ENDED_IN_ORDER = (0, 75)  # the second is the Executor's, after it has saved
_SHELLS = ("sh", "bash", "dash", "zsh")
_PF_EXITING = 0x4
_LONGEST_SAVE_S = 300


class Child:
    """Once it is dead, nothing shows which files it had open. So we keep looking while it lives."""

    def __init__(self, command: list[str], variables: dict[str, str], folder: str | None) -> None:
        self._folder, self._looked_at = folder, time.time()
        self._open: dict[str, set[int]] = {}  # and those whose writers ended before the next look
        self._open_at_signal: set[str] = set()
        self._signals: list[int] = []
        self._passed_on: set[int] = set()
        for number in (getattr(signal, name) for name in _PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        try:
            self._process = subprocess.Popen(command, env=variables)
        except OSError as error:
            raise ConfigError(f"cannot start {command[0]}: {error.strerror}") from error

    def wait(self) -> int:
        due, signalled = 0.0, set[int]()
        while (code := self._process.poll()) is None:
            signals = [self._signals.pop(0) for _ in range(len(self._signals))]
            if signals or time.monotonic() >= due:
                started_at = time.monotonic()
                self._look()
                due = started_at + max(0.2, 100 * (time.monotonic() - started_at))
            for number in signals:
                if number in (signal.SIGTERM, signal.SIGINT):
                    self._open_at_signal = {n for n in self._open if self._has_writer(n)}
                # A terminal has sent these to the script too, and twice means "at once".
                if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                    self._passed_on.add(number)
                    for pid in _with_what_shells_started(self._process.pid):
                        signalled.add(pid)
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, number)
            time.sleep(0.02)
        deadline = time.monotonic() + _LONGEST_SAVE_S
        while any(map(_name_of, signalled)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return code

    def torn(self, code: int, with_copies: Collection[str]) -> Callable[[str], bool] | None:
        """Which files the script may have left half written, or None if it ended in order."""
        if code in _ENDED_IN_ORDER:
            return None
        was_killed = code - 128 in _FATAL or (code < 0 and -code not in self._passed_on)
        if not was_killed and self._passed_on & {signal.SIGTERM, signal.SIGINT}:
            return self._open_at_signal.__contains__  # it had the chance to finish later files
        if not was_killed:
            # Perhaps only forgotten, but a launcher's code does not say how its scripts ended.
            return self._open_at_signal.union(self._open.keys() & with_copies).__contains__

        def is_torn(name: str) -> bool:
            with contextlib.suppress(OSError):
                if os.stat(f"{self._folder}/{name}").st_mtime >= self._looked_at - CLOCK_TICK_S:
                    return True
            return name in self._open

        return is_torn

    def _look(self) -> None:
        if not self._folder:
            return
        started_at, writers = time.time(), open_for_writing(self._folder)
        scripts = _with_what_shells_started(self._process.pid)
        if not any(map(_is_exiting, scripts)) and self._process.poll() is None:
            left = {name: pids for name, pids in self._open.items() if not self._has_writer(name)}
            self._looked_at, self._open = started_at, left | writers

    def _has_writer(self, name: str) -> bool:
        return any(_name_of(pid) and not _is_exiting(pid) for pid in self._open[name])


def _with_what_shells_started(pid: int) -> list[int]:
    """A shell dies of a signal without passing it on."""
    if _name_of(pid) not in _SHELLS:
        return [pid]
    children = []
    with contextlib.suppress(OSError):
        for other in filter(str.isdecimal, os.listdir("/proc")):
            if _status_of(int(other))[2:3] == [str(pid)]:
                children += _with_what_shells_started(int(other))
    return [pid, *children]


def _name_of(pid: int) -> str:
    """Empty once it has ended."""
    name, state, *_ = _status_of(pid) or ["", ""]
    return "" if state == "Z" else name


def _is_exiting(pid: int) -> bool:
    """Its files go out of sight before it counts as dead, by seconds if it had much memory."""
    return any(int(flags) & _PF_EXITING for flags in _status_of(pid)[7:8])


def _status_of(pid: int) -> list[str]:
    """Its name, state, parent and so on, as in proc(5)."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", errors="replace") as file:
        name, _, rest = file.read().partition("(")[2].rpartition(")")
        return [name, *rest.split()] if rest else []
    return []


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
