"""Writing many local files, each whole or absent, and none outside the destination."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets

from torchbucket._errors import StoreError
from torchbucket.storage.backends._local import partial_path
from torchbucket.storage.http._messages import Bytes

_MOST_FOLDERS_KNOWN = 10_000


class Destination:
    """A local folder that is filled from names that someone else chose."""

    def __init__(self, root: str) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._checked: set[str] = set()

    def holds(self, path: str) -> bool:
        return os.path.join(os.path.realpath(path), "").startswith(self._root)

    def make_folder(self, folder: str) -> None:
        if folder in self._checked:
            return
        if not self.holds(folder):
            raise StoreError(f"{folder} is a link that leads out of {self._root}")
        try:
            os.makedirs(folder, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            while not os.path.lexists(folder):
                folder = os.path.dirname(folder)
            raise _clash(folder) from None
        if len(self._checked) == _MOST_FOLDERS_KNOWN:
            self._checked.clear()
        self._checked.add(folder)

    def create(self, path: str) -> PartialFile:
        self.make_folder(os.path.dirname(path))
        return PartialFile(path)


def safe_name(name: str) -> str:
    """A key or member as a relative path, without empty parts and "."."""
    parts = name.split("/")
    if ".." in parts or "\0" in name:
        raise StoreError(f"{name!r} would be written outside the destination")
    return "/".join(part for part in parts if part not in ("", "."))


class PartialFile:
    """A hidden file that gets its name at `commit`, and is removed if `with` ends without one.

    Its own name is always the same, so that what a killed process left is reused and not piled up.
    Unlike a checkpoint it is not synced: that would take many times longer than the copy.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self.path = partial_path(target, "0" * 16)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        if not self._claim():
            os.close(self._descriptor)
            self.path = partial_path(target, secrets.token_hex(8))
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, data: Bytes, offset: int) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self._descriptor, view, offset)
            view, offset = view[count:], offset + count

    def commit(self, modified_ns: int, mode: int | None = None) -> None:
        os.close(os.dup(self._descriptor))  # a network file system reports a failed write here
        with contextlib.suppress(PermissionError):
            os.utime(self.path, ns=(modified_ns, modified_ns))
            if mode is not None:
                os.chmod(self.path, mode)
        try:
            os.replace(self.path, self._target)
        except IsADirectoryError:
            raise _clash(self._target) from None
        self.path = ""

    def __enter__(self) -> PartialFile:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.path:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        os.close(self._descriptor)

    def _claim(self) -> bool:
        """False if another process is writing the same file, or has just finished it."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(self._descriptor)
            if not os.path.samestat(status, os.lstat(self.path)):
                return False
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:  # this file system has no locks
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            return False
        if status.st_size:
            os.ftruncate(self._descriptor, 0)
        return True


def _clash(path: str) -> StoreError:
    return StoreError(f"{path} would have to be both a file and a folder; exclude or rename one")
