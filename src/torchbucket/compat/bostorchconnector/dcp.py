"""bostorchconnector's classes for torch.distributed.checkpoint."""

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
from torchbucket.compat.bostorchconnector import BosClientConfig, _store_config

__all__ = [
    "BinaryPrefixStrategy",
    "BosPrefixStrategyBase",
    "BosStorageReader",
    "BosStorageWriter",
    "DefaultPrefixStrategy",
    "HexPrefixStrategy",
    "NumericPrefixStrategy",
]

BosPrefixStrategyBase = PrefixStrategy


class BosStorageWriter(SpreadingWriter):
    """Stands in for `BosStorageWriter`: a writer for `torch.distributed.checkpoint`."""

    def __init__(
        self,
        endpoint: str,
        path: str,
        bos_client_config: BosClientConfig | None = None,
        prefix_strategy: PrefixStrategy | None = None,
        thread_count: int = 1,
        **kwargs: Any,
    ) -> None:
        config = _store_config(endpoint, bos_client_config)
        super().__init__(checked(path, "bos"), config, prefix_strategy, **kwargs)


class BosStorageReader(StorageReader):
    """Stands in for `BosStorageReader`: as in the original, a checkpoint can run code."""

    def __init__(
        self,
        endpoint: str,
        path: str | os.PathLike[str],
        bos_client_config: BosClientConfig | None = None,
        reader_constructor: object = None,
    ) -> None:
        config = _store_config(endpoint, bos_client_config)
        super().__init__(checked(os.fspath(path), "bos"), config=config, trust=True)
