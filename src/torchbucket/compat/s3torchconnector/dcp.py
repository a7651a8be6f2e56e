"""s3torchconnector's classes for torch.distributed.checkpoint."""

from __future__ import annotations

import os
from typing import Any

from torchbucket.checkpoint.layouts.dcp import StorageReader
from torchbucket.compat._connector_dcp import (
    BinaryPrefixStrategy,
    DefaultPrefixStrategy,
    HexPrefixStrategy,
    NumericPrefixStrategy,
    PrefixStrategy,
    SpreadingWriter,
)
from torchbucket.compat._connectors import checked
from torchbucket.compat.s3torchconnector import S3ClientConfig, _store_config

__all__ = [
    "BinaryPrefixStrategy",
    "DefaultPrefixStrategy",
    "HexPrefixStrategy",
    "NumericPrefixStrategy",
    "S3PrefixStrategyBase",
    "S3StorageReader",
    "S3StorageWriter",
]

S3PrefixStrategyBase = PrefixStrategy


class S3StorageWriter(SpreadingWriter):
    """Stands in for `S3StorageWriter`: a writer for `torch.distributed.checkpoint`."""

    def __init__(
        self,
        region: str,
        path: str,
        s3client_config: S3ClientConfig | None = None,
        prefix_strategy: PrefixStrategy | None = None,
        thread_count: int = 1,
        **kwargs: Any,
    ) -> None:
        config = _store_config(region, None, s3client_config)
        super().__init__(checked(path, "s3"), config, prefix_strategy, **kwargs)


class S3StorageReader(StorageReader):
    """Stands in for `S3StorageReader`: as in the original, a checkpoint can run code."""

    def __init__(
        self,
        region: str,
        path: str | os.PathLike[str],
        s3client_config: S3ClientConfig | None = None,
        reader_constructor: object = None,
    ) -> None:
        config = _store_config(region, None, s3client_config)
        super().__init__(checked(os.fspath(path), "s3"), config=config, trust=True)
