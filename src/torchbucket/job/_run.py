"""`torchbucket run`: a job's staging and uploading around any script."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from shutil import which

from torchbucket._errors import ConfigError, require_at_least
from torchbucket._progress import warn
from torchbucket.job._failures import watching_copies
from torchbucket.job._inputs import Staging
from torchbucket.job._places import (
    CODE,
    DATASET,
    OUTPUT,
    OUTPUT_VARIABLE,
    PRETRAINED,
    as_spelt,
    find_place,
    unpack_only_if_told,
    work_folder,
)
from torchbucket.job._prepare import stage
from torchbucket.job._watching import Watch
from torchbucket.job._writing import open_for_writing
from torchbucket.storage._sameness import CLOCK_TICK_S

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ENDED_IN_ORDER = (0, 75)  # the second is the Executor's, after it has saved
_SHELLS = ("sh", "bash", "dash", "zsh")
_PF_EXITING = 0x4
_LONGEST_SAVE_S = 300
_PLACEHOLDERS = ("{dataset_path}", "{pretrain_model_path}", "{code_path}", "{output_path}")


def run_script(
    command: Sequence[str],
    *,
    data: str | None,
    pretrained: str | None,
    output: str | None,
    output_dir: str | None,
    restore: bool | Iterable[str],
    keep_rotated: bool,
    upload_every_s: float,
    staging: Staging,
    more_variables: Mapping[str, str],
) -> int:
    """Returns the exit code.

    Input flags among the script's arguments are left to the script, which would fetch them again.
    """
    require_at_least(0.01, upload_every_s=upload_every_s, max_expansion=staging.max_expansion)
    launcher, work = _launcher(command[0]), work_folder()
    given = {DATASET: data, PRETRAINED: pretrained, CODE: None}
    unpack_only_if_told(kind for kind, uri in given.items() if uri is None)
    places = {kind: find_place(kind, uri, [], work) for kind, uri in given.items()}
    out = find_place(OUTPUT, output, command[1:] if output_dir else [], work, output_dir)
    if output_dir and not out.sources:
        warn(f"{out.folder} is not uploaded anywhere; name a place with --output")
    inputs = [place for place in places.values() if place.is_named]
    uploaded = stage(inputs, out if out.is_named else None, staging, restore, keep_rotated)

    variables, arguments = {**os.environ, **more_variables}, list(command[1:])
    for (kind, place), placeholder in zip(
        [*places.items(), (OUTPUT, out)], _PLACEHOLDERS, strict=True
    ):
        if place.is_named:
            variables |= dict.fromkeys(kind.folder_variables, as_spelt(kind, place.folder))
        arguments = [argument.replace(placeholder, place.folder) for argument in arguments]
    if uploaded:
        variables[OUTPUT_VARIABLE] = uploaded.uri
    with watching_copies(variables) as failures:
        child = _Child([*launcher, *arguments], variables, uploaded.folder if uploaded else None)
        watch = Watch(uploaded, upload_every_s) if uploaded else None
        code = child.wait()
        has_worked = watch.end(child.torn(code)) if watch else True
    for what, reason in failures.items() if not code else ():
        warn(f"the job has failed, since the script went on after copying {what} failed: {reason}")
    return (128 - code if code < 0 else code) or int(bool(failures) or not has_worked)


def _launcher(script: str) -> list[str]:
    if os.path.isfile(script) and script.endswith((".py", ".sh")):
        return [sys.executable if script.endswith(".py") else "bash", script]
    if program := which(script) or which(script, path=os.path.dirname(sys.executable)):
        return [program]
    raise ConfigError(f"there is no script or program {script!r}")


class _Child:
    """Once it is dead, nothing shows which files it had open. So we keep looking while it lives."""

    def __init__(self, command: list[str], variables: dict[str, str], folder: str | None) -> None:
        self._folder, self._looked_at = folder, time.time()
        self._open: set[str] = set()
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
                    self._open_at_signal = self._open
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

    def torn(self, code: int) -> Callable[[str], bool] | None:
        if code in _ENDED_IN_ORDER:
            return None
        if code > 0 or -code in self._passed_on:  # it had the chance to finish later files
            return self._open_at_signal.__contains__

        def is_torn(name: str) -> bool:
            with contextlib.suppress(OSError):
                if os.stat(f"{self._folder}/{name}").st_mtime >= self._looked_at - CLOCK_TICK_S:
                    return True
            return name in self._open

        return is_torn

    def _look(self) -> None:
        if self._folder:
            started_at, names = time.time(), set(open_for_writing(self._folder))
            if not _is_exiting(self._process.pid) and self._process.poll() is None:
                self._looked_at, self._open = started_at, names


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
