"""What bostorchconnector and s3torchconnector have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset

from torchbucket import storage
from torchbucket._errors import ConfigError, StoreError
from torchbucket.compat._connector_files import ObjectReader, Unreadable
from torchbucket.data import (
    ObjectDataset,
    ObjectStream,
    ReadTogether,
    index_objects,
    index_string_prefix,
    read_in_order,
)
from torchbucket.storage import Reader, StoreConfig, Writer

Transform = Callable[[Any], Any]
Uris = str | Iterable[str]


def identity(reader: Any) -> Any:
    return reader


def checked(uri: str, scheme: str) -> str:
    if not isinstance(uri, str) or not uri.startswith(f"{scheme}://"):
        raise ConfigError(f"expected a URI such as {scheme}://bucket/key, not {uri!r}")
    return uri


def whole_mib(size: int) -> int:
    return max(5, -(-size // (1 << 20)))


class ReaderConstructor:
    """Stands in for the connectors' choice of a reader. It is accepted, and ignored."""

    @staticmethod
    def sequential() -> str:
        return "sequential"

    @staticmethod
    def range_based(buffer_size: int | None = None) -> str:
        return "range_based"

    @staticmethod
    def dcp_optimized(max_gap_size: float = 32 << 20) -> str:
        return "dcp_optimized"

    @staticmethod
    def default() -> str:
        return "sequential"

    @staticmethod
    def get_reader_type_string(constructor: str | None) -> str:
        return constructor or "sequential"


class _LateFailures(ObjectDataset):
    """A sample that cannot be fetched raises only when it is read, as in the connectors."""

    def __getitem__(self, index: int) -> Any:
        try:
            return super().__getitem__(index)
        except StoreError as error:
            store, info = self._fetcher.locate(self._checked(index))
            return Unreadable(store.bucket, info.key, error)


class Objects:
    """A prefix is a plain string, nothing is filtered, and a read gets the current version."""

    _scheme: ClassVar[str]
    _reader: ClassVar[type[ObjectReader]]
    _config: ClassVar[Callable[..., StoreConfig]]  # from the vendor's own keyword arguments

    @classmethod
    def from_objects(cls, object_uris: Uris, **options: Any) -> Any:
        """Make a dataset of the objects at these URIs."""
        return cls(uris=object_uris, **options)

    def __init__(
        self,
        *,
        prefix: str = "",
        uris: Uris | None = None,
        transform: Transform = identity,
        reader_constructor: object = None,
        **settings: Any,
    ) -> None:
        config = type(self)._config(**settings)
        if uris is None:
            manifest = index_string_prefix(checked(prefix, self._scheme), config)
        else:
            given = [uris] if isinstance(uris, str) else uris
            manifest = index_objects([checked(u, self._scheme) for u in given], config, pin=False)
        self._objects, self._transform = _LateFailures(manifest, config=config), transform
        self._objects._fetcher.is_pinned = False
        self.endpoint, self.region = config.endpoint, config.region


class MapObjects(Objects, Dataset[Any]):
    __getitems__ = ReadTogether()

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._reader(self._objects[index]))

    def __iter__(self) -> Iterator[Any]:
        return read_in_order(self)

    def prefetch(self, indices: Iterable[int]) -> None:
        self._objects.prefetch(indices)

    def sample_id(self, index: int) -> str:
        return self._objects.sample_id(index)

    def fingerprint(self) -> str:
        return self._objects.fingerprint()


class StreamedObjects(Objects, IterableDataset[Any]):
    _is_sharded: ClassVar[bool]  # by default

    def __init__(self, *, enable_sharding: bool | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._source: Iterable[Any] = self._objects
        if self._is_sharded if enable_sharding is None else enable_sharding:
            # Over ranks only inside a process group, whatever RANK says.
            is_grouped = dist.is_available() and dist.is_initialized()
            rank, size = (dist.get_rank(), dist.get_world_size()) if is_grouped else (0, 1)
            self._source = ObjectStream(self._objects, tail="exact", rank=rank, world_size=size)

    def __iter__(self) -> Iterator[Any]:
        return (self._transform(self._reader(item)) for item in self._source)


class Checkpoint:
    _scheme: ClassVar[str]

    def __init__(self, config: StoreConfig) -> None:
        self._config, self.endpoint, self.region = config, config.endpoint, config.region

    def _open_to_read(self, uri: str) -> Reader:
        return storage.open(checked(uri, self._scheme), config=self._config)

    def _open_to_write(self, uri: str) -> Writer:
        return storage.open(checked(uri, self._scheme), "wb", config=self._config)
