"""What the processes of one machine agree on about a folder: locks, and small notes.

They are kept outside the folder, which scripts list. Losing them costs only time.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from torchbucket._util.private_folder import private_folder

_VERSION = 1


class SharedNote:
    """One subject's note, its lock, and which living processes have joined it."""

    def __init__(self, *subject: object) -> None:
        folder = private_folder()
        self._path = os.path.join(folder, hashlib.sha256(ascii(subject).encode()).hexdigest()[:24])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The wait ends with the holder's work, which is bounded, or with its process."""
        with open(f"{self._path}.lock", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile has the file open too

    def join(self, work: Callable[[], None]) -> None:
        """Do `work`, unless a process that still lives has. Others wait for it meanwhile."""
        with self.locked():
            if self._path not in _joined:
                descriptor = os.open(f"{self._path}.members", os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    if _is_alone(descriptor):
                        work()
                    fcntl.lockf(descriptor, fcntl.LOCK_SH)
                except BaseException:
                    os.close(descriptor)
                    raise
                _joined[self._path] = descriptor

    def is_joined(self) -> bool:
        """Whether a process that still lives has joined."""
        if self._path in _joined:
            return True  # and closing the file once more would end this process's lock
        with open(f"{self._path}.members", "ab") as file:
            return not _is_alone(file.fileno())

    def leave(self) -> bool:
        """Inside `locked`. Tell whether this was the last member."""
        descriptor = _joined.pop(self._path, None)
        if descriptor is None:
            return False
        try:
            return _is_alone(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self) -> str:
        """For notes that several processes write."""
        os.makedirs(folder := f"{self._path}.notes", exist_ok=True)
        return folder

    def read(self) -> Any:
        try:
            with open(f"{self._path}.json", "rb") as file:
                document = json.load(file)
            return document["note"] if document["version"] == _VERSION else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def written_at(self) -> float:
        return os.path.getmtime(f"{self._path}.json")

    def write(self, note: Any) -> None:
        with open(f"{self._path}.new", "w") as file:
            json.dump({"version": _VERSION, "note": note}, file)
        os.replace(f"{self._path}.new", f"{self._path}.json")


def _is_alone(descriptor: int) -> bool:
    """By the kind of lock that a forked worker does not inherit."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


_joined: dict[str, int] = {}
os.register_at_fork(after_in_child=_joined.clear)
