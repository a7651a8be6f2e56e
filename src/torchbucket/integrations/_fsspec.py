"""As much of an fsspec file system as Lightning needs to look at a folder of checkpoints."""

from __future__ import annotations

import contextlib
from typing import Any

import fsspec

from torchbucket import storage
from torchbucket._errors import NotFoundError
from torchbucket.storage import StoreConfig


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol: str
    config: StoreConfig | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.protocol, self.config)

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        store, key = storage.connect(self._uri(path), self.config)
        entries = []
        for page in store.scan(storage.as_folder(key), recursive=False):
            entries += [_entry(store, info.key, info.size) for info in page if info.key[-1] != "/"]
            entries += [_entry(store, folder, None) for folder in page.folders]
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        store, key = storage.connect(self._uri(path), self.config)
        with contextlib.suppress(NotFoundError):
            if key:
                return _entry(store, key, storage.run(store.head, key).size)
        first_page = next(store.scan(storage.as_folder(key), recursive=False))
        if not (first_page.keys or first_page.folders):
            raise NotFoundError(f"there is nothing at {store.uri(key)}")
        return _entry(store, key, None)

    def exists(self, path: str, **kwargs: Any) -> bool:
        # fsspec's own takes any failure for "no", which would let an outage restart a run.
        try:
            self.info(path)
        except NotFoundError:
            return False
        return True

    def _open(self, path: str, mode: Any = "rb", **kwargs: Any) -> Any:
        return storage.open(self._uri(path), mode, config=self.config)

    def _uri(self, path: str) -> str:
        return f"{self.protocol}://{self._strip_protocol(path)}"


def serve_unclaimed_schemes(config: StoreConfig | None) -> None:
    for scheme in ("bos", "obs", "s3"):
        with contextlib.suppress(ImportError, ValueError):
            if not issubclass(fsspec.get_filesystem_class(scheme), _FileSystem):
                continue
        fsspec.register_implementation(scheme, _class_for(scheme, config), clobber=True)


def _class_for(scheme: str, config: StoreConfig | None) -> type:
    return type("FileSystem", (_FileSystem,), {"protocol": scheme, "config": config})


def _restore(scheme: str, config: StoreConfig | None) -> Any:
    serve_unclaimed_schemes(config)
    return _class_for(scheme, config)()


def _entry(store: storage.Store, key: str, size: int | None) -> dict[str, Any]:
    name = f"{store.bucket}/{key}".rstrip("/")
    return {"name": name, "size": size or 0, "type": "directory" if size is None else "file"}
