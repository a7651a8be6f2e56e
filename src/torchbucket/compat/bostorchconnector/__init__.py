"""The names of bostorchconnector 1.0.0 and 1.5.0. The differences are in docs/migrating.md."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TypeVar

from torchbucket._errors import StoreError
from torchbucket.compat._connector_files import ObjectReader, ObjectWriter
from torchbucket.compat._connectors import (
    Checkpoint,
    MapObjects,
    ReaderConstructor,
    StreamedObjects,
    Transform,
    Uris,
    identity,
    whole_mib,
)
from torchbucket.storage import StoreConfig

__all__ = [
    "BosCheckpoint",
    "BosClientConfig",
    "BosException",
    "BosIterableDataset",
    "BosMapDataset",
    "BosReader",
    "BosReaderConstructor",
    "BosWriter",
]
__version__ = "1.5.0"

BosException = StoreError
BosReaderConstructor = ReaderConstructor
_Map = TypeVar("_Map", bound="BosMapDataset")
_Stream = TypeVar("_Stream", bound="BosIterableDataset")


@dataclass
class BosClientConfig:
    """The settings for logs, prefetching and threads are accepted, and have nothing to act on."""

    credentials_path: str = "~/.baidubce/credentials"
    log_level: int = 1
    log_path: str = ""
    part_size: int = 16 << 20
    pool_threads_num: int = 64
    max_attempts: int = StoreConfig.max_attempts
    prefect_limit_mb: int | None = None


def _store_config(endpoint: str | None, settings: BosClientConfig | None) -> StoreConfig:
    settings = settings or BosClientConfig()
    is_there = os.path.exists(os.path.expanduser(settings.credentials_path))  # else it looks on
    return StoreConfig(
        endpoint=endpoint,
        credentials_file=settings.credentials_path if is_there else None,
        part_size_mib=whole_mib(settings.part_size),
        max_attempts=settings.max_attempts,
    )


class BosReader(ObjectReader):
    pass


class BosWriter(ObjectWriter):
    pass


class BosMapDataset(MapObjects):
    _scheme, _reader = "bos", BosReader

    @classmethod
    def from_prefix(
        cls: type[_Map],
        bos_uri: str,
        *,
        endpoint: str | None = None,
        transform: Transform = identity,
        bos_client_config: BosClientConfig | None = None,
        reader_constructor: object = None,
    ) -> _Map:
        return cls(_store_config(endpoint, bos_client_config), transform, prefix=bos_uri)

    @classmethod
    def from_objects(
        cls: type[_Map],
        object_uris: Uris,
        *,
        endpoint: str | None = None,
        transform: Transform = identity,
        bos_client_config: BosClientConfig | None = None,
        reader_constructor: object = None,
    ) -> _Map:
        return cls(_store_config(endpoint, bos_client_config), transform, uris=object_uris)


class BosIterableDataset(StreamedObjects):
    _scheme, _reader = "bos", BosReader

    @classmethod
    def from_prefix(
        cls: type[_Stream],
        bos_uri: str,
        *,
        endpoint: str | None = None,
        transform: Transform = identity,
        bos_client_config: BosClientConfig | None = None,
        enable_sharding: bool = True,
        reader_constructor: object = None,
    ) -> _Stream:
        config = _store_config(endpoint, bos_client_config)
        return cls(config, transform, prefix=bos_uri, is_sharded=enable_sharding)

    @classmethod
    def from_objects(
        cls: type[_Stream],
        object_uris: Uris,
        *,
        endpoint: str | None = None,
        transform: Transform = identity,
        bos_client_config: BosClientConfig | None = None,
        enable_sharding: bool = True,
        reader_constructor: object = None,
    ) -> _Stream:
        config = _store_config(endpoint, bos_client_config)
        return cls(config, transform, uris=object_uris, is_sharded=enable_sharding)


class BosCheckpoint(Checkpoint):
    _scheme = "bos"

    def __init__(
        self, endpoint: str | None = None, bos_client_config: BosClientConfig | None = None
    ) -> None:
        super().__init__(_store_config(endpoint, bos_client_config))

    def reader(self, bos_uri: str) -> BosReader:
        return BosReader(self._open_to_read(bos_uri))

    def writer(self, bos_uri: str) -> BosWriter:
        return BosWriter(self._open_to_write(bos_uri))
