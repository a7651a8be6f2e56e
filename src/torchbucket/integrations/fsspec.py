"""fsspec file systems for buckets, for pandas, PyArrow, Lightning and others.

Installing torchbucket gives fsspec `bos://` and `obs://`, unless another package offers them. The
storage options are the settings of a `tb.StoreConfig`, or one such object as `config`. Appending
rewrites the object. A file that is closed because of an exception is not written, and the old
object stays.
"""

from __future__ import annotations

import contextlib
import io
import os
import pkgutil
import shutil
import weakref
from datetime import datetime, timezone
from importlib.metadata import entry_points
from typing import Any

import fsspec
from fsspec.compression import compr
from fsspec.core import get_compression

from torchbucket import storage
from torchbucket._errors import ConfigError, NotFoundError, StoreError, require_one_of
from torchbucket.storage import (
    Selection,
    Store,
    StoreConfig,
    Writer,
    as_folder,
    file_at,
    remove_tree,
    seconds_of,
)

__all__ = ["register"]

# Uploads in the background, by URI. Whoever asks about such a file first waits for it.
pending_writes: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_default_config: list[StoreConfig | None] = [None]


def register(config: StoreConfig | None = None) -> None:
    """Give fsspec a file system for each bucket scheme that no other package serves.

    That adds `s3://` if s3fs is not installed, for example.

    Args:
        config: The settings for those file systems when they are given no storage options. None
            keeps those of an earlier call, or else uses the defaults and the environment.
    """
    _default_config[0] = config or _default_config[0]
    for scheme, ours in _CLASSES.items():
        with contextlib.suppress(ImportError, ValueError):
            if fsspec.get_filesystem_class(scheme) is not ours:
                continue
        fsspec.register_implementation(scheme, ours, clobber=True)


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol: str
    cachable = False  # fsspec tells options apart by their text, in which keys are hidden

    def __init__(self, config: StoreConfig | None = None, **settings: Any) -> None:
        super().__init__()
        for name in ("auto_mkdir", "use_listings_cache", "listings_expiry_time"):
            settings.pop(name, None)
        if config and settings:
            raise ConfigError(f"give either config or the settings {list(settings)}")
        try:
            self._config = StoreConfig(**settings) if settings else config or _default_config[0]
        except TypeError as error:
            raise ConfigError(f"storage options are those of tb.StoreConfig: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.protocol, self._config)

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        entries = self._entries(path, recursive=False)
        if not entries and (own := self.info(path))["type"] == "file":
            entries = [own]
        return entries if detail else [entry["name"] for entry in entries]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        """One parallel listing, where fsspec's own makes one for each folder."""
        root = self._strip_protocol(path)
        entries = self._entries(path, recursive=maxdepth != 1)
        if not entries:
            entries = [self.info(path)] if self.exists(path) else []
        found = {entry["name"]: entry for entry in entries}
        for name in list(found):
            while len(name := name.rpartition("/")[0]) >= len(root) and name not in found:
                found[name] = _folder(name)
        names = sorted(
            name
            for name, entry in found.items()
            if (withdirs or entry["type"] == "file")
            and (maxdepth is None or name[len(root) :].count("/") <= maxdepth)
        )
        return {name: found[name] for name in names} if detail else names

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        store, key = self._connect(path)
        if details := file_at(store, key):
            return _file(store, details.info, details.modified_s)
        return _folder(self._strip_protocol(path))

    # fsspec's own take any failure for "no", which would let an outage restart a run.
    def exists(self, path: str, **kwargs: Any) -> bool:
        return self._kind(path) is not None

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime", 0), timezone.utc)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if not self.isdir(path1):
            self._copy(self._uri(path1), self._uri(path2))

    def get_file(self, rpath: str, lpath: Any, outfile: Any = None, **kwargs: Any) -> None:
        if outfile is not None or hasattr(lpath, "write"):
            super().get_file(rpath, lpath, outfile=outfile)
        elif self.isdir(rpath):
            os.makedirs(lpath, exist_ok=True)
        else:
            self._copy(self._uri(rpath), lpath)

    def put_file(self, lpath: str, rpath: str, mode: str = "overwrite", **kwargs: Any) -> None:
        if mode == "create" and self.exists(rpath):
            raise FileExistsError(self._uri(rpath))
        if not os.path.isdir(lpath):
            self._copy(lpath, self._uri(rpath))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:
            super().rm(path, recursive, maxdepth)
            return
        removed: tuple[str, ...] = ()
        for name in self.expand_path(path):  # sorted, so a folder comes before what is in it
            if f"{name}/".startswith(removed):
                continue
            store, key = self._connect(name)
            if file_at(store, key):
                storage.run(store.delete, key)
            elif not recursive:
                raise StoreError(f"{store.uri(key)} is a folder; pass recursive=True")
            else:
                list(remove_tree(store, as_folder(key), Selection(hidden=True), dry_run=False))
                removed += (as_folder(name),)

    def rm_file(self, path: str) -> None:
        store, key = self._connect(path)
        storage.run(store.delete, key)

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        packing = get_compression(path, compression) if "b" in mode and "r" not in mode else None
        if not packing:
            return super().open(path, mode, block_size, cache_options, compression, **kwargs)
        writer = super().open(path, mode, **kwargs)
        return _Compressing(compr[packing](writer, mode=mode[0]), writer)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        require_one_of(("rb", "wb", "xb", "ab"), mode=mode)
        if mode == "rb":
            return storage.open(self._uri(path), config=self._config)
        if mode == "xb" and self.exists(path):
            raise FileExistsError(self._uri(path))
        writer = (Writer if autocommit else _InTransaction)(*self._connect(path))
        if mode == "ab" and self.exists(path):  # an object cannot grow, so it is written anew
            with self._open(path) as old:
                shutil.copyfileobj(old, writer)
        return writer

    def _entries(self, path: str, *, recursive: bool) -> list[dict[str, Any]]:
        store, key = self._connect(path)
        entries = []
        for page in store.scan(as_folder(key), recursive=recursive):
            for info, modified in zip(page, page.times, strict=True):
                if not info.key.endswith("/"):
                    entries.append(_file(store, info, seconds_of(modified)))
                elif info.key != as_folder(key):
                    page.folders.append(info.key)
            entries += [_folder(f"{store.bucket}/{folder}") for folder in page.folders]
        return sorted(entries, key=lambda entry: entry["name"])

    def _kind(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except NotFoundError:
            return None

    def _copy(self, source: str, target: str) -> None:
        storage.copy(source, target, config=self._config, progress=False)

    def _connect(self, path: str) -> tuple[Store, str]:
        return storage.connect(self._uri(path), self._config)

    def _uri(self, path: str) -> str:
        if job := pending_writes.get(uri := f"{self.protocol}://{self._strip_protocol(path)}"):
            job.join()
        return uri


_CLASSES: dict[str, Any] = {
    scheme: type(f"_{scheme.title()}FileSystem", (_FileSystem,), {"protocol": scheme})
    for scheme in storage.bucket_schemes()
}


class _Compressing(io.BufferedIOBase):
    """Closes the writer too. fsspec leaves that to garbage collection, which aborts ours."""

    def __init__(self, packer: Any, writer: Writer) -> None:
        self._packer, self._writer = packer, writer
        self._dealloc_warn = writer._dealloc_warn

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._packer.tell())

    def write(self, data: Any, /) -> int:
        return int(self._packer.write(data))

    def close(self) -> None:
        if not self.closed:
            super().close()
            with contextlib.closing(self._writer):
                self._packer.close()

    def __del__(self) -> None:
        """See `Writer.__del__`."""


class _InTransaction(Writer):
    def _close_cleanly(self) -> None:
        """The object appears when the transaction ends well."""

    def commit(self) -> None:
        super()._close_cleanly()

    def discard(self) -> None:
        self.abort()


def _restore(scheme: str, config: StoreConfig | None) -> Any:
    return _CLASSES[scheme](config)


def _file(store: Store, info: storage.ObjectInfo, modified_s: float) -> dict[str, Any]:
    name = f"{store.bucket}/{info.key}"
    return {"name": name, "size": info.size, "type": "file", "mtime": modified_s, "ETag": info.etag}


def _folder(name: str) -> dict[str, Any]:
    return {"name": name.rstrip("/"), "size": 0, "type": "directory"}


def __getattr__(name: str) -> Any:
    """What our entry points name. fsspec takes the first for a scheme, so ours gives way."""
    if name[:1] != "_" or name[1:] not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for entry in entry_points(group="fsspec.specs", name=name[1:]):
        if not entry.value.startswith("torchbucket."):
            return pkgutil.resolve_name(entry.value)
    return _CLASSES[name[1:]]
