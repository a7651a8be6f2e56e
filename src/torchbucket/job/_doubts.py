"""Which output files may be half written, by the notes of `_file_tracker.py` in each process."""

from __future__ import annotations

import contextlib
import enum
import fcntl
import json
import os
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torchbucket.job import _file_tracker
from torchbucket.job._file_tracker import FINISHED, LOOK_EVERY_S, identity_of, version_of
from torchbucket.storage import CLOCK_TICK_S

_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")
_STALLED_S = 5  # a process that has not looked for so long is in native code, not in a handler


class Doubt(enum.IntEnum):
    NONE = 0
    FOR_NOW = 1  # a process that still runs is writing it, or is handling an exception
    UNLESS_THE_JOB_SUCCEEDS = 2  # a process was killed, which the job may have meant to do
    FOR_GOOD = 3


class _Span(NamedTuple):
    """Files last written in this time, and those in `open` if last written by their own time."""

    since: float
    until: float
    open: Mapping[str, float]
    doubt: Doubt


class Notes:
    """The folder of notes for one output. An ended process's note is renamed to tell when."""

    def __init__(self, folder: str, output_folder: str) -> None:
        self.folder, self._output_folder = folder, output_folder
        self.failed: set[int] = set()  # the ids of processes, other than workers

    def variables(self, others: Mapping[str, str]) -> dict[str, str]:
        """What to add to `others`, so that each Python that is started with them keeps a note."""
        told = json.loads(others.get(_file_tracker.VARIABLE) or "{}")
        folders = [folder for folder in others.get("PYTHONPATH", "").split(os.pathsep) if folder]
        return {
            _file_tracker.VARIABLE: json.dumps(told | {self.folder: self._output_folder}),
            "PYTHONPATH": os.pathsep.join([_STARTUP] * (_STARTUP not in folders) + folders),
        }

    def pids(self) -> set[int]:
        return {int(name.partition("-")[0]) for name in self.names(".running")}

    def notice_ends(self, *, is_late: bool = False) -> None:
        """`is_late`: nobody was watching, so what changed long after a note is not its doing."""
        for name in self.names(".running"):
            with contextlib.suppress(OSError), open(f"{self.folder}/{name}", "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if note := self._read(name):  # else it is just starting
                    ended_at = min(time.time(), note["at"] + _STALLED_S) if is_late else time.time()
                    stem = name.removesuffix(".running")
                    if not note["is_worker"]:
                        self.failed.add(int(name.partition("-")[0]))
                    os.rename(file.name, f"{self.folder}/{stem}-{ended_at}.ended")

    def read(self, since: float) -> Doubts:
        """Once every process has looked again after `since`, or has ended."""
        _file_tracker.look_now()
        deadline = time.monotonic() + _STALLED_S
        while True:
            self.notice_ends()
            # In this order, a note that is renamed meanwhile is not missed.
            running = [note for name in self.names(".running") if (note := self._read(name))]
            ended = {name: note for name in self.names(".ended") if (note := self._read(name))}
            stalled_at = time.time() - _STALLED_S
            is_behind = any(stalled_at < n["at"] < since and not n["has_ended"] for n in running)
            if not is_behind or time.monotonic() > deadline:
                return Doubts(self.folder, running, ended)
            time.sleep(LOOK_EVERY_S / 10)

    def forget(self, before: float) -> None:
        """The notes of processes that ended earlier, once their doubts are kept elsewhere."""
        for name in self.names(".ended"):
            if _end_of(name) < before:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}/{name}")

    def clear(self) -> None:
        self.forget(time.time())
        self.failed.clear()
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/{FINISHED}")

    def names(self, suffix: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in os.listdir(self.folder) if name.endswith(suffix)]
        return []

    def _read(self, name: str) -> Any:
        for _ in range(3):  # a read may meet a write
            with contextlib.suppress(OSError, ValueError), open(f"{self.folder}/{name}") as file:
                note = json.loads(file.readline())
                return note if note["version"] == 1 else None
        return None


class Doubts:
    def __init__(self, folder: str, running: list[Any], ended: dict[str, Any]) -> None:
        self._folder = folder
        self._spans = [span for note in running for span in _spans_of(note, None)]
        self._spans += [span for name in ended for span in _spans_of(ended[name], _end_of(name))]

    def about(self, path: str) -> Doubt:
        try:
            status = os.stat(path)
        except OSError:
            return Doubt.NONE
        # Some file systems count whole seconds, or every second one.
        at, lag_s = status.st_mtime, CLOCK_TICK_S if status.st_mtime % 1 else 2
        names = identity_of(status), os.path.realpath(path)
        return max(
            (
                span.doubt
                for span in self._spans
                if span.since - lag_s <= at <= span.until
                or any(name in span.open and at <= span.open[name] for name in names)
            ),
            default=Doubt.NONE,
        )

    def was_finished(self, path: str) -> bool:
        """Whether a process saw this very version closed while all was well."""
        with contextlib.suppress(OSError):
            return version_of(os.stat(path)) in self._finished
        return False

    @cached_property
    def _finished(self) -> set[str]:
        with contextlib.suppress(OSError), open(f"{self._folder}/{FINISHED}") as file:
            return set(file.read().split())
        return set()


def _spans_of(note: Any, ended_at: float | None) -> list[_Span]:
    is_over, end = ended_at is not None or note["has_ended"], ended_at or float("inf")
    spans = [
        _Span(
            cut["since"],
            cut["until"],
            {file: min(until, end) for file, until in cut["open"].items()},
            Doubt.FOR_GOOD if is_over else Doubt.FOR_NOW,
        )
        for cut in note["cuts"]
    ]
    if note["has_ended"]:
        return spans
    open_files = dict.fromkeys(note["open"], end)
    if ended_at is None:
        return [*spans, _Span(end, 0, open_files, Doubt.FOR_NOW)]
    # A pool kills its workers when they are done, and any process may have written meanwhile.
    unless = Doubt.UNLESS_THE_JOB_SUCCEEDS
    return [
        *spans,
        _Span(note["at"], end, {}, unless),
        _Span(end, 0, open_files, unless if note["is_worker"] else Doubt.FOR_GOOD),
    ]


def _end_of(name: str) -> float:
    return float(name.removesuffix(".ended").rpartition("-")[2])
