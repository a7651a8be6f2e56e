"""Opening LMDB safely.

LMDB's locks belong to a (process, file) pair, so a process must open a file only once, and a forked
child must close what it inherited before it opens anything. No transaction may cross a fork.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Iterator

import lmdb

from torchbucket._errors import DataError

# Sparse, so it costs nothing; growing a map that several processes have open is not reliable.
_MAP_SIZE = 1 << 40
_LARGE_RECORD = 16 << 10

_open: weakref.WeakValueDictionary[tuple[int, int], Environment] = weakref.WeakValueDictionary()
_MOST_READERS = 2048
_LOCK_BYTES = 64 * (_MOST_READERS + 4)
_lock = threading.RLock()


class Environment:
    """`is_locked` is false where the lock file cannot be written, so writers do not see us."""

    def __init__(self, path: str, *, is_locked: bool) -> None:
        self.is_locked, self.is_closed = is_locked, False
        self.lmdb = self._open(path, readahead=False)
        # LMDB's own lock is not taken by those who cannot write, and they must be seen too.
        weakref.finalize(self, os.close, descriptor := os.open(path, os.O_RDONLY))
        with contextlib.suppress(OSError):  # some network file systems have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        # The kernel's read-ahead is a waste for small records, and a must for large ones.
        if self.size() > _LARGE_RECORD * (self.lmdb.stat()["entries"] // 2) > 0 or self.is_new():
            self.lmdb.close()
            self.lmdb = self._open(path, readahead=True)
        if is_locked:
            self.lmdb.reader_check()  # frees the slots of killed readers

    def size(self) -> int:
        return (self.lmdb.info()["last_pgno"] + 1) * self.lmdb.stat()["psize"]

    def is_new(self) -> bool:
        return self.lmdb.stat()["entries"] < 16

    @contextlib.contextmanager
    def writing(self) -> Iterator[lmdb.Transaction]:
        with _lock, self.lmdb.begin(write=True) as transaction:
            yield transaction

    def _open(self, path: str, *, readahead: bool) -> lmdb.Environment:
        return lmdb.open(
            path,
            subdir=False,  # a folder would be a class to an ImageFolder around it
            readonly=not self.is_locked,
            lock=self.is_locked,
            map_size=_MAP_SIZE,
            max_readers=_MOST_READERS,
            max_spare_txns=0,  # a spare one would cross a fork
            metasync=False,  # a power cut can lose the last batch, never the file
            readahead=readahead,
            mode=0o666,
            lib_version=0,  # the file format that every LMDB reads
        )


def open_environment(path: str, *, read_only: bool = False) -> Environment | None:
    """This process's environment for `path`; None if there is no file and none can be made."""
    folder, lock_path = os.path.dirname(path), f"{path}-lock"
    with _lock, contextlib.ExitStack() as stack:
        if os.path.exists(path) and (known := _open.get(_identity(path))):
            return known
        is_writable = not read_only and all(
            os.access(name if os.path.exists(name) else folder, os.W_OK)
            for name in (path, lock_path)
        )
        if is_writable:
            stack.enter_context(folder_locked(folder))
        if not os.path.exists(path):
            if not is_writable:
                return None
            # Left by a file that was deleted, it may describe that file to a job still running.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(lock_path)
        if is_writable and not _reserve(lock_path):
            if not os.path.exists(path):
                return None
            is_writable = False
        try:
            environment = Environment(path, is_locked=is_writable)
        except lmdb.Error as error:
            lacks_room = isinstance(error, lmdb.MemoryError)
            remedy = (
                "it maps 1 TiB of addresses, so lift `ulimit -v`" if lacks_room else "delete it"
            )
            raise DataError(f"cannot open the cache {path} ({error}); {remedy}") from error
        _open[_identity(path)] = environment
        return environment


def is_open_anywhere(path: str) -> bool:
    """In this process or any other. If the file system cannot tell, the answer is yes."""
    with _lock:
        if _identity(path) in _open:  # and closing its lock file below would drop our locks
            return True
        try:
            with open(path, "rb") as file, open(f"{path}-lock", "ab") as lock:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)  # every LMDB holds this byte
        except OSError:
            return True
        return False


def _reserve(lock_path: str) -> bool:
    """LMDB maps its lock file while it is sparse, which on a full disk ends in SIGBUS."""
    try:
        with open(lock_path, "ab") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, _LOCK_BYTES)
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return True


@contextlib.contextmanager
def folder_locked(folder: str) -> Iterator[None]:
    """Keeps a file and its lock file a pair, while others create or delete them."""
    with _lock:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no such locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _close_inherited() -> None:
    for environment in list(_open.values()):
        environment.is_closed = True
        environment.lmdb.close()
    _open.clear()
    _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_close_inherited
)
