"""Stands in for bostorchconnector 1.0.0 and 1.5.0."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from torchbucket._errors import StoreError
from torchbucket.compat._connector_files import ObjectReader, ObjectWriter
from torchbucket.compat._connectors import (
    Checkpoint,
    MapObjects,
    Objects,
    ReaderConstructor,
    StreamedObjects,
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


@dataclass
class BosClientConfig:
    """Stands in for `BosClientConfig`: settings for logs, prefetching and threads are ignored."""

    credentials_path: str = "~/.baidubce/credentials"
    log_level: int = 1
    log_path: str = ""
    part_size: int = 16 << 20
    pool_threads_num: int = 64
    max_attempts: int = StoreConfig.max_attempts
    prefect_limit_mb: int | None = None


def _store_config(
    endpoint: str | None = None, bos_client_config: BosClientConfig | None = None
) -> StoreConfig:
    settings = bos_client_config or BosClientConfig()
    is_there = os.path.exists(os.path.expanduser(settings.credentials_path))  # else it looks on
    return StoreConfig(
        endpoint=endpoint,
        credentials_file=settings.credentials_path if is_there else None,
        part_size_mib=whole_mib(settings.part_size),
        max_attempts=settings.max_attempts,
    )


class BosReader(ObjectReader):
    """Stands in for `BosReader`: one object as a seekable binary file."""


class BosWriter(ObjectWriter):
    """Stands in for `BosWriter`: a binary file whose object appears when it is closed."""


class _BosObjects(Objects):
    _scheme, _reader, _config = "bos", BosReader, _store_config

    @classmethod
    def from_prefix(cls, bos_uri: str, **options: Any) -> Any:
        """Make a dataset of all objects whose URIs start with `bos_uri`."""
        return cls(prefix=bos_uri, **options)


class BosMapDataset(_BosObjects, MapObjects):
    """Stands in for `BosMapDataset`: a map-style dataset of objects."""


class BosIterableDataset(_BosObjects, StreamedObjects):
    """Stands in for `BosIterableDataset`: a stream of objects."""

    _is_sharded = True


class BosCheckpoint(Checkpoint):
    """Stands in for `BosCheckpoint`: files for `torch.save` and `torch.load`."""

    _scheme = "bos"

    def __init__(
        self, endpoint: str | None = None, bos_client_config: BosClientConfig | None = None
    ) -> None:
        super().__init__(_store_config(endpoint, bos_client_config))

    def reader(self, bos_uri: str) -> BosReader:
        """Open the object at `bos_uri` to read. A missing one raises at once."""
        return BosReader(self._open_to_read(bos_uri))

    def writer(self, bos_uri: str) -> BosWriter:
        """Open the object at `bos_uri` to write. After an error, the old object stays."""
        return BosWriter(self._open_to_write(bos_uri))
