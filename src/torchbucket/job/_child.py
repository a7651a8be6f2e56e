"""The script that `run` starts: passing signals on, and what it may have left half written."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping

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
        self._open: dict[str, set[int]] = {}
        self._left: set[str] = set()  # open at the last look before their writers ended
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
                    self._open_at_signal = set(self._open)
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

    def torn(self, code: int, sizes: Mapping[str, int]) -> Callable[[str], bool] | None:
        """Which files may be half written, given their copies' sizes. None: it ended in order."""
        if code in _ENDED_IN_ORDER:
            return None
        # A shell tells of a fatal signal in its code. Other launchers just fail.
        was_killed = code - 128 in _FATAL or (code < 0 and -code not in self._passed_on)

        def is_torn(name: str) -> bool:
            try:
                status = os.stat(f"{self._folder}/{name}")
            except OSError:
                return False
            if status.st_size < sizes.get(name, 0) and (name in self._left or name in self._open):
                return True
            if was_killed:
                return name in self._open or status.st_mtime >= self._looked_at - CLOCK_TICK_S
            return name in self._open_at_signal  # it had the chance to finish later files

        return is_torn

    def _look(self) -> None:
        if not self._folder:
            return
        started_at, writers = time.time(), open_for_writing(self._folder)
        scripts = _with_what_shells_started(self._process.pid)
        if not any(map(_is_exiting, scripts)) and self._process.poll() is None:
            self._left |= {name for name in self._open if not self._has_writer(name)}
            self._left -= writers.keys()
            self._looked_at, self._open = started_at, writers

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
