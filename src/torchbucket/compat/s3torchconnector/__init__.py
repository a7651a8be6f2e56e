"""The names of s3torchconnector 1.5.0. The differences are in docs/migrating.md."""

from __future__ import annotations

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
_Map = TypeVar("_Map", bound="S3MapDataset")
_Stream = TypeVar("_Stream", bound="S3IterableDataset")


@dataclass(frozen=True)
class S3ClientConfig:
    """`throughput_target_gbps` is accepted, and has nothing to act on."""

    throughput_target_gbps: float = 10.0
    part_size: int = 8 << 20
    unsigned: bool = False
    force_path_style: bool = False
    max_attempts: int = 10
    profile: str | None = None


def _store_config(
    region: str, endpoint: str | None, settings: S3ClientConfig | None
) -> StoreConfig:
    settings = settings or S3ClientConfig()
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
    pass


class S3Writer(ObjectWriter):
    pass


class S3MapDataset(MapObjects):
    _scheme, _reader = "s3", S3Reader

    @classmethod
    def from_prefix(
        cls: type[_Map],
        s3_uri: str,
        *,
        region: str,
        endpoint: str | None = None,
        transform: Transform = identity,
        s3client_config: S3ClientConfig | None = None,
        reader_constructor: object = None,
    ) -> _Map:
        return cls(_store_config(region, endpoint, s3client_config), transform, prefix=s3_uri)

    @classmethod
    def from_objects(
        cls: type[_Map],
        object_uris: Uris,
        *,
        region: str,
        endpoint: str | None = None,
        transform: Transform = identity,
        s3client_config: S3ClientConfig | None = None,
        reader_constructor: object = None,
    ) -> _Map:
        return cls(_store_config(region, endpoint, s3client_config), transform, uris=object_uris)


class S3IterableDataset(StreamedObjects):
    _scheme, _reader = "s3", S3Reader

    @classmethod
    def from_prefix(
        cls: type[_Stream],
        s3_uri: str,
        *,
        region: str,
        endpoint: str | None = None,
        transform: Transform = identity,
        s3client_config: S3ClientConfig | None = None,
        enable_sharding: bool = False,
        reader_constructor: object = None,
    ) -> _Stream:
        config = _store_config(region, endpoint, s3client_config)
        return cls(config, transform, prefix=s3_uri, is_sharded=enable_sharding)

    @classmethod
    def from_objects(
        cls: type[_Stream],
        object_uris: Uris,
        *,
        region: str,
        endpoint: str | None = None,
        transform: Transform = identity,
        s3client_config: S3ClientConfig | None = None,
        enable_sharding: bool = False,
        reader_constructor: object = None,
    ) -> _Stream:
        config = _store_config(region, endpoint, s3client_config)
        return cls(config, transform, uris=object_uris, is_sharded=enable_sharding)


class S3Checkpoint(Checkpoint):
    _scheme = "s3"

    def __init__(
        self,
        region: str,
        endpoint: str | None = None,
        s3client_config: S3ClientConfig | None = None,
    ) -> None:
        super().__init__(_store_config(region, endpoint, s3client_config))

    def reader(self, s3_uri: str) -> S3Reader:
        return S3Reader(self._open_to_read(s3_uri))

    def writer(self, s3_uri: str) -> S3Writer:
        return S3Writer(self._open_to_write(s3_uri))
