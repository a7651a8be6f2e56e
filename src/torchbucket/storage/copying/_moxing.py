"""Copying through the platform's MoXing, which in a job reaches OBS without being given keys."""

from __future__ import annotations

import functools
import importlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from torchbucket._errors import AccessError, ConfigError, NotFoundError, StoreError
from torchbucket._util.platform_job import is_platform_job
from torchbucket._util.progress import say
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._connect import connect
from torchbucket.storage._store import Details, ObjectInfo, Page, Store
from torchbucket.storage._uri import Uri, as_folder, parse_uri
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.storage.http._messages import Bytes, Op, Pause

T = TypeVar("T")

MOST_THREADS = 16  # as in MoXing's own copy_parallel


def connect_to_copy(uri: Uri, config: StoreConfig | None) -> tuple[Store, str]:
    """As `connect`, but with MoXing for OBS in a platform's job that has no keys."""
    scheme, bucket, key = parse_uri(uri)
    settings = config or StoreConfig()
    if scheme != "obs" or not is_platform_job() or settings.anonymous or settings.credentials:
        return connect(uri, config)
    try:
        CredentialSource(scheme, settings).current()
    except AccessError as error:
        try:
            moxing = importlib.import_module("moxing")
            # Under `torchbucket run` that is our own, which knows the way to the real one.
            file = getattr(moxing, "__torchbucket__", lambda: moxing)().file
        except (ImportError, AttributeError):  # the package of that name on PyPI is unrelated
            raise AccessError(f"{error}. Nor is the platform's MoXing installed") from None
        _announce_once()
        return MoxingStore(bucket, settings, file), key
    return connect(uri, config)


@functools.cache
def _announce_once() -> None:
    say("Found no keys for OBS, so copies go through MoXing")


class MoxingStore(Store):
    """As much of a store as copying needs. A listing leaves sizes unknown, as -1."""

    can_list = can_write = True

    def __init__(self, bucket: str, config: StoreConfig, file: Any) -> None:
        super().__init__("obs", bucket, config)
        self.file = file

    def inspect(self, key: str) -> Op[Details]:
        uri = self.uri(key)
        status = yield from _in_thread(uri, lambda: self.file.exists(uri) and self.file.stat(uri))
        if not status or status.is_directory:
            raise NotFoundError(f"there is no file {uri}")
        info = ObjectInfo(key, status.length, f"t{status.mtime_nsec}")
        return Details(info, status.mtime_nsec / 1e9, "")

    def put(
        self, key: str, data: Bytes, *, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[None]:
        uri = self.uri(key)
        yield from _in_thread(uri, lambda: self.file.write(uri, bytes(data), binary=True))

    def delete(self, key: str) -> Op[None]:
        uri = self.uri(key)
        yield from _in_thread(uri, lambda: self.file.exists(uri) and self.file.remove(uri))

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        root = self.uri(prefix)
        try:
            for folder, inner, names in self.file.walk(root) if self.file.exists(root) else ():
                start = as_folder(parse_uri(folder).key)
                count, folders = len(names), [as_folder(start + name) for name in inner]
                keys = [start + name for name in names]
                yield Page(keys, [-1] * count, [""] * count, folders * (not recursive), [0] * count)
                if not recursive:
                    return
        except Exception as error:
            raise _translated(root, error) from error

    def refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError(
            "without keys for OBS, MoXing can copy only within it, and to or from disk"
        )

    read = refuse


def copy_by_moxing(source: Store, info: ObjectInfo, target: Store, key: str) -> Op[None]:
    moxing = source if isinstance(source, MoxingStore) else target
    assert isinstance(moxing, MoxingStore)
    if not all(store.is_local or isinstance(store, MoxingStore) for store in (source, target)):
        moxing.refuse()
    origin, goal = source.uri(info.key), target.uri(key)
    if not source.is_local:
        yield from _in_thread(origin, lambda: moxing.file.copy(origin, goal))
        if target.is_local and (size := os.path.getsize(key)) != info.size:
            raise source.changed(info, f"{size} bytes")
        return
    # From a snapshot, since MoXing would not notice that a file changes while it reads.
    with tempfile.NamedTemporaryFile(prefix="torchbucket-") as snapshot:
        yield from _in_thread(origin, lambda: shutil.copyfile(origin, snapshot.name))
        yield from source.read(info, 0, 0)
        yield from _in_thread(goal, lambda: moxing.file.copy(snapshot.name, goal))


def _in_thread(uri: str, work: Callable[[], T]) -> Op[T]:
    """Make a blocking call in a thread."""
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append((work(), None))
        except Exception as error:
            outcome.append((None, error))

    try:
        threading.Thread(target=run, name="torchbucket-moxing", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        run()
    while not outcome:
        yield Pause(0.002, False)
    value, failure = outcome[0]
    if failure:
        raise _translated(uri, failure) from failure
    return value  # type: ignore[no-any-return]


def _translated(uri: str, error: Exception) -> StoreError:
    return StoreError(f"MoXing failed on {uri}: {type(error).__name__}: {error}")
