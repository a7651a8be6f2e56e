"""The names of bostorchconnector 1.0.0. The differences are listed in docs/migrating.md."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from torchbucket import storage
from torchbucket._errors import ConfigError, StoreError
from torchbucket.data import Item, ObjectDataset, ObjectStream
from torchbucket.data._indexing import index_objects, index_string_prefix
from torchbucket.data._read_ahead import read_together
from torchbucket.storage import Reader, StoreConfig, Writer

__all__ = [
    "BosCheckpoint",
    "BosClientConfig",
    "BosException",
    "BosIterableDataset",
    "BosMapDataset",
    "BosReader",
    "BosWriter",
]

BosException = StoreError
BosWriter = Writer
_D = TypeVar("_D", bound="_BosDataset")


@dataclass
class BosClientConfig:
    """The settings for logs, prefetching and threads are accepted, and have nothing to act on."""

    credentials_path: str = "~/.baidubce/credentials"
    log_level: int = 1
    log_path: str = ""
    part_size: int = 16 << 20
    prefect_limit_mb: int | None = None
    pool_threads_num: int | None = None
    max_attempts: int | None = None


class BosReader(io.BufferedIOBase):
    """One object as a seekable binary file."""

    def __init__(self, file: Item | Reader) -> None:
        self._file, self.bucket, self.key = file, file.bucket, file.key

    def __reduce__(self) -> tuple[Any, ...]:
        return BosReader, (self._file,)

    def __exit__(self, *exc_info: Any) -> None:
        super().close()
        self._file.__exit__(*exc_info)

    def __del__(self) -> None:
        """The file may live on in a copy, and closes itself."""

    def prefetch(self) -> None:
        """Nothing to do: reading ahead is always on."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        return self._file.read(size)

    def read1(self, size: int = -1, /) -> bytes:
        return self._file.read1(size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._file.readline(size)

    def readinto(self, buffer: Any, /) -> int:
        return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        super().close()
        self._file.close()


def identity(reader: BosReader) -> BosReader:
    return reader


class _BosDataset:
    def __init__(
        self, objects: ObjectDataset, endpoint: str | None, transform: Callable[[BosReader], Any]
    ) -> None:
        self._objects, self.endpoint, self._transform = objects, endpoint, transform
        objects._files.is_pinned = False

    @classmethod
    def from_prefix(
        cls: type[_D],
        bos_uri: str,
        *,
        endpoint: str | None = None,
        transform: Callable[[BosReader], Any] = identity,
        bos_client_config: BosClientConfig | None = None,
        **options: Any,
    ) -> _D:
        config = _store_config(endpoint, bos_client_config)
        manifest = index_string_prefix(_checked(bos_uri), config)
        return cls(ObjectDataset(manifest, config=config), endpoint, transform, **options)

    @classmethod
    def from_objects(
        cls: type[_D],
        object_uris: str | Iterable[str],
        *,
        endpoint: str | None = None,
        transform: Callable[[BosReader], Any] = identity,
        bos_client_config: BosClientConfig | None = None,
        **options: Any,
    ) -> _D:
        config = _store_config(endpoint, bos_client_config)
        uris = [object_uris] if isinstance(object_uris, str) else object_uris
        manifest = index_objects(map(_checked, uris), config, pin=False)
        return cls(ObjectDataset(manifest, config=config), endpoint, transform, **options)


class BosMapDataset(_BosDataset, Dataset[Any]):
    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, index: int) -> Any:
        return self._transform(BosReader(self._objects[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return read_together(self, indices)

    def prefetch(self, indices: Iterable[int]) -> None:
        self._objects.prefetch(indices)

    def sample_id(self, index: int) -> str:
        return self._objects.sample_id(index)

    def fingerprint(self) -> str:
        return self._objects.fingerprint()


class BosIterableDataset(_BosDataset, IterableDataset[Any]):
    def __init__(
        self,
        objects: ObjectDataset,
        endpoint: str | None,
        transform: Callable[[BosReader], Any],
        enable_sharding: bool = True,
    ) -> None:
        super().__init__(objects, endpoint, transform)
        self._source = ObjectStream(objects, tail="exact") if enable_sharding else objects

    def __iter__(self) -> Iterator[Any]:
        return (self._transform(BosReader(item)) for item in self._source)


class BosCheckpoint:
    def __init__(
        self, endpoint: str | None = None, bos_client_config: BosClientConfig | None = None
    ) -> None:
        self.endpoint = endpoint
        self._config = _store_config(endpoint, bos_client_config)

    def reader(self, bos_uri: str) -> BosReader:
        return BosReader(storage.open(_checked(bos_uri), config=self._config))

    def writer(self, bos_uri: str) -> BosWriter:
        return storage.open(_checked(bos_uri), "wb", config=self._config)


def _store_config(endpoint: str | None, settings: BosClientConfig | None) -> StoreConfig:
    settings = settings or BosClientConfig()
    return StoreConfig(
        endpoint=endpoint,
        credentials_file=settings.credentials_path,
        part_size_mib=max(5, -(-settings.part_size // (1 << 20))),
        max_attempts=settings.max_attempts or StoreConfig.max_attempts,
    )


def _checked(uri: str) -> str:
    if not isinstance(uri, str) or not uri.startswith("bos://"):
        raise ConfigError(f"expected a URI such as bos://bucket/key, not {uri!r}")
    return uri
