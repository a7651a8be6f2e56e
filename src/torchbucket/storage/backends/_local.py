"""Local folders as a store. Keys are absolute paths, and a write is a rename."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import resource
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from torchbucket._errors import AccessError, NotFoundError, StoreError
from torchbucket.storage._store import Checksum, Details, ObjectInfo, Page, Part, Store, Upload
from torchbucket.storage.http._messages import Body, Bytes, Op, views_of

P = ParamSpec("P")
T = TypeVar("T")

_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{16}\.tb-partial", re.DOTALL)
_PIECE = 8 << 20
_ERRORS = {errno.ENOENT: NotFoundError, errno.EACCES: AccessError, errno.EPERM: AccessError}


def _operation(
    method: Callable[Concatenate[LocalStore, P], T],
) -> Callable[Concatenate[LocalStore, P], Op[T]]:
    """Turn a blocking method into an operation that has nothing to wait for."""

    @functools.wraps(method)
    def operation(store: LocalStore, /, *args: P.args, **kwargs: P.kwargs) -> Op[T]:
        yield from ()
        try:
            return method(store, *args, **kwargs)
        except OSError as error:
            raise translated(error, getattr(args[0], "key", None) or error.filename) from error

    return operation


def translated(error: OSError, path: Any) -> StoreError:
    """The system's error as ours, with the same `errno`. A lack of room gets cause and remedy."""
    if isinstance(error, StoreError):
        return error
    text = error.strerror or str(error)
    if error.errno == errno.ENOSPC:
        text = f"The disk is full ({text}); free some space, or choose another folder"
    elif error.errno == errno.EDQUOT:
        text = f"Your disk quota is used up ({text}); free some space, or choose another folder"
    elif error.errno == errno.EFBIG:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit == resource.RLIM_INFINITY:
            text = f"The file system's file size limit is reached ({text}); choose another disk"
        else:
            text = f"The file size limit of {limit:,} bytes is reached ({text}); raise `ulimit -f`"
    return _ERRORS.get(error.errno or 0, StoreError)(error.errno, text, path)


def partial_path(target: str, token: str) -> str:
    """Where a file is until it is whole. `token` is 16 hex digits. Listings skip such names."""
    folder, _, name = target.rpartition("/")
    return f"{folder}/.{os.fsencode(name)[:200].decode(errors='ignore')}.{token}.tb-partial"


def is_partial(path: str) -> bool:
    return path.endswith(".tb-partial") and bool(_PARTIAL.fullmatch(os.path.basename(path)))


class LocalStore(Store):
    is_local = can_copy_parts = can_list = can_write = True

    @_operation
    def inspect(self, key: str) -> Details:
        with _opened(key) as descriptor:
            status = os.fstat(descriptor)
        return Details(_describe(key, status), status.st_mtime, "")

    @_operation
    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> bytes:
        with _opened(info.key) as descriptor, open(descriptor, "rb", closefd=False) as file:
            file.seek(start)
            data = file.read(stop - start) if into is None else b""
            count = len(data) if into is None else file.readinto(into)
            # Checked afterwards, so that a write in the middle of the read is noticed too.
            found = _describe(info.key, os.fstat(descriptor))
        if found != info or count != stop - start:
            raise self.changed(info, f"ETag {found.etag} and {found.size} bytes")
        return data

    def put(
        self, key: str, data: Bytes, *, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[None]:
        yield from self._write_whole(key, lambda upload: self.put_part(upload, 1, 0, data))

    def copy(self, source: Store, info: ObjectInfo, key: str) -> Op[None]:
        yield from self._write_whole(
            key, lambda u: self.copy_part(u, 1, source, info, 0, info.size)
        )

    @_operation
    def create_upload(
        self, key: str, *, for_copy: bool = False, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Upload:
        if key.endswith("/") or os.path.isdir(key):
            raise StoreError(errno.EISDIR, "Is a folder, not a file", key)
        if os.path.exists(key) and not os.path.isfile(key):
            raise StoreError(f"{key} is a device or a pipe, and cannot be replaced by a file")
        target = os.path.realpath(key)  # write through a link, not over it
        os.makedirs(os.path.dirname(target), exist_ok=True)
        partial = partial_path(target, secrets.token_hex(8))
        os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        return Upload(key, partial)

    @_operation
    def put_part(
        self, upload: Upload, number: int, offset: int, data: Body, checksum: Checksum = None
    ) -> Part:
        with open(upload.upload_id, "r+b") as file:
            file.seek(offset)
            file.writelines(views_of(data))
        return Part(number, "")

    def copy_part(
        self, upload: Upload, number: int, source: Store, info: ObjectInfo, start: int, stop: int
    ) -> Op[Part]:
        for offset in range(start, stop, _PIECE):
            piece = yield from source.read(info, offset, min(stop, offset + _PIECE))
            yield from self.put_part(upload, number, offset, piece)
        return Part(number, "")

    @_operation
    def complete_upload(self, upload: Upload, parts: Sequence[Part]) -> None:
        target = os.path.realpath(upload.key)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.chmod(upload.upload_id, stat.S_IMODE(os.stat(target).st_mode))
        # The kernel's own stamp is too coarse to tell two quick writes apart.
        with contextlib.suppress(PermissionError):
            os.utime(upload.upload_id, ns=(time.time_ns(),) * 2)
        _sync(upload.upload_id)
        os.replace(upload.upload_id, target)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            _sync(os.path.dirname(target))

    def abort_upload(self, upload: Upload) -> Op[None]:
        return self.delete(upload.upload_id)

    @_operation
    def list_uploads(self, prefix: str) -> list[Upload]:
        uploads = []
        for path, _ in _walk(prefix.rpartition("/")[0] + "/", "", recursive=True):
            folder, name = os.path.split(path)
            match = _PARTIAL.fullmatch(name)
            if match and (key := os.path.join(folder, match[1])).startswith(prefix):
                uploads.append(Upload(key, path))
        return uploads

    @_operation
    def delete(self, key: str) -> None:
        try:
            os.rmdir(key) if key.endswith("/") else os.unlink(key)
        except OSError as error:
            # Like a bucket's folder marker, a folder goes without taking its contents along.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        folder, _, start = prefix.rpartition("/")
        page = Page()
        try:
            for path, status in _walk(f"{folder}/", start, recursive):
                if status is None:
                    page.folders.append(path)
                elif not is_partial(path):
                    page.keys.append(path)
                    page.sizes.append(status.st_size)
                    page.etags.append(_etag(status))
                    page.times.append(status.st_mtime)
                if len(page.keys) == 1000:
                    yield page
                    page = Page()
        except OSError as error:
            raise translated(error, error.filename) from error
        yield page

    def _write_whole(self, key: str, fill: Callable[[Upload], Op[Part]]) -> Op[None]:
        upload = yield from self.create_upload(key)
        try:
            yield from self.complete_upload(upload, [(yield from fill(upload))])
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(upload.upload_id)
            raise


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang us
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: str) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _etag(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns % 2**64:016x}{status.st_size:016x}"


def _describe(path: str, status: os.stat_result) -> ObjectInfo:
    if not stat.S_ISREG(status.st_mode):
        raise NotFoundError(f"{path} is a folder, a device or a pipe, not a file")
    return ObjectInfo(path, status.st_size, _etag(status))


def _walk(
    folder: str, start: str, recursive: bool, above: frozenset[tuple[int, int]] = frozenset()
) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield files in the order of a bucket, and folders (with None) unless `recursive`."""
    try:
        status = os.stat(folder)
        with os.scandir(folder) as entries:
            names = [e.name + "/" * e.is_dir() for e in entries if e.name.startswith(start)]
    except (FileNotFoundError, NotADirectoryError):
        return
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        return  # a link back to a folder that we are in
    for name in sorted(names):
        path = folder + name
        if not name.endswith("/"):
            with contextlib.suppress(FileNotFoundError):  # just deleted, or a dangling link
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield path, status
        elif recursive:
            yield from _walk(path, "", recursive, above | {identity})
        else:
            yield path, None
