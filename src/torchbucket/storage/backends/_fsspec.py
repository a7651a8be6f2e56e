"""Any other file system that fsspec has, such as HDFS or SFTP. One call is made at a time.

A file is written under a hidden name and then moved, so that it is whole or absent. The parts of an
upload wait in a temporary file until they are all there.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import IO, Any

import fsspec

from torchbucket._errors import AccessError, ConfigError, Error, NotFoundError, StoreError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._store import (
    BY_TIME,
    Checksum,
    Details,
    ObjectInfo,
    Page,
    Part,
    Store,
    Upload,
)
from torchbucket.storage.backends._local import is_partial, partial_path
from torchbucket.storage.http._messages import Body, Bytes, Op, views_of

_TAGS = ("etag", "ETag", "generation", "sha", "md5")
_TIMES = ("mtime", "last_modified", "LastModified", "modificationTime", "modify", "created")


class FsspecStore(Store):
    can_list = can_write = True

    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        super().__init__(scheme, bucket, config)
        self._connections: dict[tuple[int, int], Any] = {}
        self._uploads: dict[str, IO[bytes]] = {}

    def inspect(self, key: str) -> Op[Details]:
        yield from ()
        with self._connected(key) as (files, path):
            return self._describe(files, path, key)

    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> Op[bytes]:
        yield from ()
        with self._connected(info.key) as (files, path):
            data: bytes = files.cat_file(path, start=start, end=stop) if stop > start else b""
            now = self._describe(files, path, info.key).info  # afterwards, so no change is missed
        if now != info or len(data) != stop - start:
            raise self.changed(info, f"{now.etag} and {now.size} bytes")
        if into is None:
            return data
        into[:] = data
        return b""

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        waiting = [prefix[: prefix.rfind("/") + 1]]
        while waiting:
            folder, page = waiting.pop(), Page()
            with contextlib.suppress(NotFoundError), self._connected(folder) as (files, path):
                files.invalidate_cache(path)
                for row in sorted(files.ls(path, detail=True), key=lambda row: row["name"]):
                    if row["name"].strip("/") == path.strip("/"):
                        continue
                    key = folder + posixpath.basename(row["name"].rstrip("/"))
                    if row["type"] == "directory":
                        page.folders.append(f"{key}/")
                    elif row["type"] != "file" and recursive and files.isdir(row["name"]):
                        raise ConfigError(
                            f"{self.uri(key)} is a link to a folder, and might lead in a circle. "
                            "Name the folder that it leads to"
                        )
                    elif key.startswith(prefix) and not is_partial(key):
                        # As `read` will see it, since a listing's facts may be other ones.
                        with contextlib.suppress(FileNotFoundError):
                            (_, size, etag), seconds, *_ = self._describe(files, row["name"], key)
                            page.keys.append(key)
                            page.sizes.append(size)
                            page.etags.append(etag)
                            page.times.append(seconds)
            page = page.only(lambda name: name.startswith(prefix))
            if recursive:
                waiting, page.folders = waiting + page.folders[::-1], []
            yield page

    def put(
        self, key: str, data: Bytes, *, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[None]:
        yield from ()
        with self._replacing(key) as file:
            file.write(data)

    def create_upload(
        self, key: str, *, for_copy: bool = False, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[Upload]:
        yield from ()
        self._uploads[name := secrets.token_hex(8)] = tempfile.TemporaryFile()  # noqa: SIM115
        return Upload(key, name)

    def put_part(
        self, upload: Upload, number: int, offset: int, data: Body, checksum: Checksum = None
    ) -> Op[Part]:
        yield from ()
        (file := self._uploads[upload.upload_id]).seek(offset)
        file.writelines(views_of(data))
        return Part(number, "")

    def complete_upload(self, upload: Upload, parts: Sequence[Part]) -> Op[None]:
        yield from ()
        with self._uploads.pop(upload.upload_id) as source, self._replacing(upload.key) as file:
            source.seek(0)
            shutil.copyfileobj(source, file, 8 << 20)

    def abort_upload(self, upload: Upload) -> Op[None]:
        yield from ()
        if file := self._uploads.pop(upload.upload_id, None):
            file.close()

    def list_uploads(self, prefix: str) -> Op[list[Upload]]:
        yield from ()
        return []

    def delete(self, key: str) -> Op[None]:
        yield from ()
        with contextlib.suppress(NotFoundError), self._connected(key) as (files, path):
            files.rm_file(path)

    def _describe(self, files: Any, path: str, key: str) -> Details:
        files.invalidate_cache(path)
        if (facts := files.info(path))["type"] == "directory":
            raise FileNotFoundError("it is a folder")
        when = next(filter(None, map(facts.get, _TIMES)), 0)
        version = next(filter(None, map(facts.get, _TAGS)), f"{BY_TIME}{when}")
        seconds = when.timestamp() if isinstance(when, datetime) else when
        info = ObjectInfo(key, int(facts["size"]), str(version).strip('"'))
        return Details(info, seconds if isinstance(seconds, float) else 0.0, "")

    @contextlib.contextmanager
    def _replacing(self, key: str) -> Iterator[Any]:
        with self._connected(key) as (files, path):
            if files.isdir(path):
                raise StoreError(f"{self.uri(key)} is a folder")
            files.makedirs(posixpath.dirname(path), exist_ok=True)
            partial = partial_path(path, secrets.token_hex(8))
            try:
                with files.open(partial, "wb") as file:
                    yield file
                if type(files).mv is fsspec.AbstractFileSystem.mv:  # which takes names for patterns
                    files.cp_file(partial, path)
                    files.rm_file(partial)
                else:
                    files.mv(partial, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    files.rm_file(partial)
                raise

    @contextlib.contextmanager
    def _connected(self, key: str) -> Iterator[tuple[Any, str]]:
        """This thread's connection and the key's path there, with errors made ours."""
        user, uri = (os.getpid(), threading.get_ident()), self.uri(key)
        try:
            if user not in self._connections:
                self._connections[user] = fsspec.core.url_to_fs(self.uri(""))[0]
            yield self._connections[user], self._connections[user]._strip_protocol(uri)
        except (Error, MemoryError):
            raise
        except ImportError as error:
            raise ConfigError(f"{self.scheme}:// needs a package: {error}") from error
        except Exception as error:  # each file system has kinds of its own
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            kind = AccessError if isinstance(error, PermissionError) else StoreError
            raise (NotFoundError if is_missing else kind)(f"{uri}: {error!r}") from error
