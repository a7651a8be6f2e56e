"""Inside each Python process of a job: noting which files a kill or an error may have cut short.

From outside, a file that an exception closes looks like one that was finished, and a launcher may
report a failure late or never. So each process keeps a note, which `_doubts.py` reads. Five times a
second, and whenever it opens or renames an output file, it writes down the time and its open files.

| What happens | What the note then says is in doubt |
|---|---|
| An exception is being handled | What was open or written between the looks before and after it |
| The script gets over that exception | Nothing |
| It ends with an exception or a failing status | As for an exception, and for good |
| It is killed | What was open at the last look, or written since |
| It ends in order | Nothing; the note is removed |

`_startup/sitecustomize.py` loads this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import contextlib
import fcntl
import functools
import json
import math
import os
import signal
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

VARIABLE = "TORCHBUCKET_TRACKED"  # JSON: for each folder of notes, the output folder
# JSON: the folder of notes, the process id of `run`, and the LOCAL_RANK that has asked it to start.
LAUNCH_VARIABLE = "TORCHBUCKET_LAUNCH"
STARTING, REFUSED = ".starting", ".refused"  # among the notes: see `_restarts.py`
FINISHED = "finished"  # among the notes: a line for each version that was closed without an error
IN_ORDER = (None, 0, 75)  # exit statuses; the last is the Executor's, after it has saved
LOOK_EVERY_S = 0.2
_WRITING = os.O_WRONLY | os.O_RDWR
_SHARE_OF_TIME, _BURST_S = 0.01, 0.2  # for the looks that the script waits for

_trackers: dict[str, FileTracker] = {}


class _Interruption:
    """The files that one failure may have cut short. `open` has until when each was open."""

    def __init__(self, since: float, until: float, files: Iterable[str]) -> None:
        self.since, self.until = since, until
        self.open = dict.fromkeys(files, math.inf)

    def still_open(self) -> set[str]:
        return {file for file, until in self.open.items() if until == math.inf}


class FileTracker:
    """Keeps this process's note for one output folder.

    A file is known by its inode, and also by its path if Python has opened it.
    """

    def __init__(self, notes: str, folder: str, *, is_forked: bool) -> None:
        self.notes, self.root = notes, os.path.join(os.path.realpath(folder), "")
        self.has_failed = self._has_ended = self._is_looking = False
        self._is_worker = is_forked or "--multiprocessing-fork" in sys.orig_argv
        self._inherited = _open_files() if is_forked else set()
        self._main, self._lock = _thread.get_ident(), _thread.RLock()
        self._earlier_errors = _errors_of(self._main).keys()
        self._at, self._open = time.time(), _open_files() - self._inherited
        self._passing: dict[object, _Interruption] = {}  # by exception
        self._lasting: list[_Interruption] = []
        self._busy_until = 0.0
        self._path = os.path.join(notes, f"{os.getpid()}-{os.urandom(4).hex()}.running")
        self.descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._identity = identity_of(os.fstat(self.descriptor))
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)  # which ends with the process
        self._write()
        _thread.start_new_thread(self._keep_looking, ())

    def look(self, *, pause_s: float = 0, opening: str = "", renaming: str = "") -> None:
        """Update the note. A version that is neither open nor near an error was finished."""
        # The order matters: versions first, then the open files, then the exceptions.
        started_at = time.time()
        paths = [file for file in (*self._open, renaming) if file.startswith("/")]
        statuses = {path: status for path in paths if (status := _status_of(path))}
        now_open = _open_files() - self._inherited
        now_open |= {path for path, s in statuses.items() if identity_of(s) in now_open}
        if pause_s:  # an exception shows only once it has reached a handler
            time.sleep(pause_s)
        with self._lock:
            if self._has_ended or started_at < self._at:
                return
            now = time.time()
            self._passing = {
                key: self._passing.get(key) or _Interruption(self._at, now, self._open | now_open)
                for key in _errors_of(self._main)
                if key not in self._earlier_errors
            }
            unfinished = set(now_open)
            for cut in (*self._passing.values(), *self._lasting):
                unfinished |= (files := cut.still_open())
                cut.open.update(dict.fromkeys(files - now_open, now))
            self._at, self._open = started_at, now_open | ({opening} if opening else set())
            self._note_finished([s for path, s in statuses.items() if path not in unfinished])
            self._write()

    def doubt_open_files(self) -> None:
        """The script is being stopped, which will close the files of the last look."""
        with self._lock:
            self._lasting.append(_Interruption(math.inf, 0, self._open))
            self._write()

    def on_write(self, opening: str, renaming: str) -> None:
        """The extra look tells files apart that are written in quick succession."""
        started_at = time.monotonic()
        if self._inherited and (status := _status_of(opening)):
            self._inherited = self._inherited - {identity_of(status)}
        if self._is_looking or self._busy_until > started_at + _BURST_S / _SHARE_OF_TIME:
            return
        self._is_looking = True
        try:
            self.look(opening=opening, renaming=renaming)
        finally:
            self._is_looking = False
        cost_s = (time.monotonic() - started_at) / _SHARE_OF_TIME
        self._busy_until = max(self._busy_until, started_at) + cost_s

    def on_exit_call(self, status: object) -> None:
        if _thread.get_ident() != self._main:
            return
        with self._lock:
            self.has_failed = status not in IN_ORDER
            if self.has_failed:  # its cause may have been handled already, as multiprocessing does
                files = self._open | (_open_files() - self._inherited)
                self._lasting.append(_Interruption(self._at, time.time(), files))
            self.look()
            errors = _errors_of(self._main).values()
            if self.has_failed or any(isinstance(error, KeyboardInterrupt) for error in errors):
                self._lasting += self._passing.values()
            elif _is_in_signal_handler():
                self.doubt_open_files()
            self._passing = {}

    def end(self, *, after_look: bool = True) -> None:
        with self._lock:
            if after_look:
                self.look()
            if self._has_ended:
                return
            self.has_failed |= bool(self._passing)
            self._has_ended = True
            if self.has_failed or self._lasting:
                self._write()
            else:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)

    def _keep_looking(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the script's
        while not self._has_ended:
            time.sleep(LOOK_EVERY_S / 2)
            self.look(pause_s=LOOK_EVERY_S / 2)

    def _note_finished(self, statuses: list[os.stat_result]) -> None:
        if statuses:
            with contextlib.suppress(OSError), open(f"{self.notes}/{FINISHED}", "ab", 0) as file:
                file.write("".join(f"{version_of(status)}\n" for status in statuses).encode())

    def _write(self) -> None:
        """In place, which works on a full disk too. Only the first line counts."""
        note = {
            "version": 1,
            "at": self._at,
            "open": list(self._open),
            "cuts": [vars(cut) for cut in (*self._passing.values(), *self._lasting)],
            "is_worker": self._is_worker,
            "has_ended": self._has_ended,
        }
        with contextlib.suppress(OSError):
            if self.holds_its_note():
                os.pwrite(self.descriptor, f"{json.dumps(note)}\n".encode(), 0)

    def holds_its_note(self) -> bool:
        """A script that closes all descriptors may have given ours to a file of its own."""
        status = _status_of(self.descriptor)
        return status is not None and identity_of(status) == self._identity


def tracker_for(notes: str, folder: str) -> FileTracker:
    """This process's tracker for an output folder, which starts at the first call."""
    if notes not in _trackers:
        _trackers[notes] = FileTracker(notes, folder, is_forked=False)
        _install_hooks()
    return _trackers[notes]


def look_now() -> None:
    """From any other thread, a look could fall between an exception and its handler."""
    for each in list(_trackers.values()):
        if each._main == _thread.get_ident():
            each.look()


def start_as_told() -> None:
    with contextlib.suppress(OSError):  # the job is over, or on another machine
        _ask_to_start()
    for notes, folder in json.loads(os.environ.get(VARIABLE) or "{}").items():
        with contextlib.suppress(OSError):
            tracker_for(notes, folder)


def _ask_to_start() -> None:
    """What a script or a rank starts in its turn does not ask again."""
    rank = os.environ.get("LOCAL_RANK", "")
    notes, runner, asked = json.loads(os.environ.get(LAUNCH_VARIABLE) or "null") or ("", 0, rank)
    if asked == rank:
        return
    os.environ[LAUNCH_VARIABLE] = json.dumps([notes, runner, rank])
    path = f"{notes}/{os.getpid()}-{zlib.crc32(ascii(sys.orig_argv[1:]).encode())}{STARTING}"
    with open(path, "wb"):
        pass
    while os.path.exists(path):
        os.kill(runner, 0)  # raises once `run` is gone
        time.sleep(0.01)
    if os.path.exists(path + REFUSED):
        os.unlink(path + REFUSED)
        os._exit(1)


def identity_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


def version_of(status: os.stat_result) -> str:
    return f"{identity_of(status)}:{status.st_size}:{status.st_mtime_ns}"


@functools.cache
def _install_hooks() -> None:
    sys.addaudithook(_on_event)
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(_at_exit)
    notice_exits(_on_exit_call)


def notice_exits(notice: Callable[[object, bool], None]) -> None:
    """Have `notice` told the status, which exit handlers never learn, and whether they are run."""

    def wrap(module: Any, name: str, usual: Callable[..., Any]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            notice(next(iter((*args, *kwargs.values())), None), module is not os)
            return usual(*args, **kwargs)

        call.__module__, call.__qualname__ = module.__name__, name  # for pickle
        setattr(module, name, call)

    for module, name in [(sys, "exit"), (builtins, "exit"), (builtins, "quit"), (os, "_exit")]:
        if usual := getattr(module, name, None):
            wrap(module, name, usual)


def _on_exit_call(status: object, runs_handlers: bool) -> None:
    for each in list(_trackers.values()):
        each.on_exit_call(status)
        if not runs_handlers:
            each.end(after_look=False)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & _WRITING:
        target, source = arguments[0], None
    elif event == "os.rename":
        source, target = arguments[:2]
    else:
        return
    with contextlib.suppress(OSError, TypeError, ValueError):  # the call itself will say so
        path = os.path.realpath(os.fsdecode(target))
        for each in list(_trackers.values()):
            if path.startswith(each.root) and not path.startswith(each.notes):
                renamed = os.path.realpath(os.fsdecode(source)) if source else ""
                each.on_write("" if source else path, renamed)


def _at_exit() -> None:
    for each in list(_trackers.values()):
        each.end()


def _after_fork() -> None:
    for notes, parents in list(_trackers.items()):
        del _trackers[notes]
        with contextlib.suppress(OSError, RuntimeError):
            if parents.holds_its_note():
                os.close(parents.descriptor)  # or its lock would outlive the parent
            _trackers[notes] = FileTracker(notes, parents.root, is_forked=True)


def _errors_of(thread: int) -> dict[object, BaseException]:
    """Those that it is handling, or that ended the script. The keys keep no frame alive."""
    handled: Any = sys._current_exceptions().get(thread)
    found: dict[object, BaseException] = {}
    for error in handled[1] if type(handled) is tuple else handled, vars(sys).get("last_value"):
        while error is not None and (key := _key_of(error)) not in found:
            if isinstance(error, SystemExit) and error.code in IN_ORDER:
                break
            found[key], error = error, error.__context__
    return found


def _key_of(error: BaseException) -> object:
    """The next exception often gets the same address, so the place of raising is part of it."""
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    return id(error), type(error), origin and (id(origin.tb_frame.f_code), origin.tb_lasti)


def _is_in_signal_handler() -> bool:
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals]
    frame: Any = sys._getframe()
    while frame and frame.f_code not in handlers:
        frame = frame.f_back
    return bool(frame)


def _open_files() -> set[str]:
    """The regular files that this process has open for writing."""
    found = set()
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # closed meanwhile
                status = os.fstat(number)
                if stat.S_ISREG(status.st_mode) and fcntl.fcntl(number, fcntl.F_GETFL) & _WRITING:
                    found.add(identity_of(status))
    return found


def _status_of(file: str | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except OSError:
        return None
