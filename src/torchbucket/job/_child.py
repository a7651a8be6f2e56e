"""The script that `run` starts: passing signals on, and what it may have left half written."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from torchbucket._errors import ConfigError
from torchbucket.job._file_tracker import IN_ORDER
from torchbucket.job._output import Output
from torchbucket.job._restarts import Restarts
from torchbucket.job._writing import open_for_writing

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SHELLS = ("sh", "bash", "dash", "zsh")
_PF_EXITING = 0x4
_LONGEST_SAVE_S = 300
_LAUNCHERS_DELAY_S = 60  # from a program's failure until the command that started it fails


class Child:
    """A Python process reports its own files (`_file_tracker.py`). Others are watched here."""

    def __init__(
        self, command: list[str], variables: dict[str, str], output: Output | None
    ) -> None:
        self._output = output
        self._open: dict[str, set[int]] = {}
        self._left: dict[str, float] = {}  # when a file's writers were first seen to have ended
        self._open_at_signal: set[str] = set()
        self._signals: list[int] = []
        self._was_stopped = False
        for number in (getattr(signal, name) for name in _PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        self._restarts = output and Restarts(output)
        if self._restarts:
            variables = variables | self._restarts.variables()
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
                    self._open_at_signal, self._was_stopped = set(self._open), True
                # A terminal has sent these to the script too, and twice means "at once".
                if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                    for pid in _with_what_shells_started(self._process.pid):
                        signalled.add(pid)
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, number)
            if self._restarts:
                self._restarts.answer()
            time.sleep(0.02)
        deadline = time.monotonic() + _LONGEST_SAVE_S
        while any(map(_name_of, signalled)) and time.monotonic() < deadline:
            if self._restarts:
                self._restarts.answer()
            time.sleep(0.02)
        return code

    def has_just_left(self, name: str) -> bool:
        """Whether the file's writer has ended, and we may yet learn that it has failed."""
        if name in self._open and not self._has_writer(name):
            return True
        return time.time() - self._left.get(name, 0) < _LAUNCHERS_DELAY_S

    def torn(self, code: int) -> Callable[[str], bool] | None:
        """Which files may be half written. None: it ended in order."""
        if code in IN_ORDER or not self._output:
            return None
        self._output.notes.notice_ends()
        is_explained = bool(self._output.notes.failed) or self._was_stopped
        folder, since = self._output.folder, time.time() - _LAUNCHERS_DELAY_S

        def is_torn(name: str) -> bool:
            if name in self._open_at_signal or self.has_just_left(name):
                return True
            with contextlib.suppress(OSError):
                return not is_explained and os.path.getmtime(f"{folder}/{name}") >= since
            return False

        return is_torn

    def _look(self) -> None:
        if not self._output:
            return
        tracked = self._output.notes.pids()
        found = open_for_writing(self._output.folder)
        tracked |= self._output.notes.pids()
        self._left |= {name: time.time() for name in self._open if not self._has_writer(name)}
        self._open = {name: others for name in found if (others := found[name] - tracked)}

    def _has_writer(self, name: str) -> bool:
        return any(_name_of(pid) and not _is_exiting(pid) for pid in self._open.get(name, ()))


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
