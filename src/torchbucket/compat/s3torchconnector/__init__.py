"""Stands in for s3torchconnector 1.5.0."""

from __future__ import annotations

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
    "S3Checkpoint",
    "S3ClientConfig",
    "S3Exception",
    "S3IterableDataset",
    "S3MapDataset",
    "S3Reader",
    "S3ReaderConstructor",
    "S3Writer",
]
__version__ = "1.5.0"

S3Exception = StoreError
S3ReaderConstructor = ReaderConstructor


@dataclass(frozen=True)
class S3ClientConfig:
    """Stands in for `S3ClientConfig`: `throughput_target_gbps` is accepted, and ignored."""

    throughput_target_gbps: float = 10.0
    part_size: int = 8 << 20
    unsigned: bool = False
    force_path_style: bool = False
    max_attempts: int = 10
    profile: str | None = None


def _store_config(
    region: str, endpoint: str | None = None, s3client_config: S3ClientConfig | None = None
) -> StoreConfig:
    settings = s3client_config or S3ClientConfig()
    return StoreConfig(
        endpoint=endpoint or None,
        region=region,
        profile=settings.profile,
        anonymous=settings.unsigned,
        addressing="path" if settings.force_path_style else "auto",
        part_size_mib=whole_mib(settings.part_size),
        max_attempts=settings.max_attempts,
    )


class S3Reader(ObjectReader):
    """Stands in for `S3Reader`: one object as a seekable binary file."""


class S3Writer(ObjectWriter):
    """Stands in for `S3Writer`: a binary file whose object appears when it is closed."""


class _S3Objects(Objects):
    _scheme, _reader, _config = "s3", S3Reader, _store_config

    @classmethod
    def from_prefix(cls, s3_uri: str, **options: Any) -> Any:
        """Make a dataset of all objects whose URIs start with `s3_uri`."""
        return cls(prefix=s3_uri, **options)


class S3MapDataset(_S3Objects, MapObjects):
    """Stands in for `S3MapDataset`: a map-style dataset of objects."""


class S3IterableDataset(_S3Objects, StreamedObjects):
    """Stands in for `S3IterableDataset`: a stream of objects."""

    _is_sharded = False


class S3Checkpoint(Checkpoint):
    """Stands in for `S3Checkpoint`: files for `torch.save` and `torch.load`."""

    _scheme = "s3"

    def __init__(
        self,
        region: str,
        endpoint: str | None = None,
        s3client_config: S3ClientConfig | None = None,
    ) -> None:
        super().__init__(_store_config(region, endpoint, s3client_config))

    def reader(self, s3_uri: str) -> S3Reader:
        """Open the object at `s3_uri` to read. A missing one raises at once."""
        return S3Reader(self._open_to_read(s3_uri))

    def writer(self, s3_uri: str) -> S3Writer:
        """Open the object at `s3_uri` to write. After an error, the old object stays."""
        return S3Writer(self._open_to_write(s3_uri))
