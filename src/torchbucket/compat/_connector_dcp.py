"""What the two connectors' `dcp` modules have in common."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torchbucket._errors import require_at_least
from torchbucket._util.ranks import find_ranks
from torchbucket.checkpoint.layouts.dcp import StorageWriter
from torchbucket.storage import StoreConfig


class PrefixStrategy(ABC):
    """Says how a rank's file names start, to spread them over the store's partitions."""

    def __call__(self, rank: int) -> str:
        return self.generate_prefix(rank)

    @abstractmethod
    def generate_prefix(self, rank: int) -> str: ...


class DefaultPrefixStrategy(PrefixStrategy):
    """Stands in for the connectors' default: torch's own file names."""

    def generate_prefix(self, rank: int) -> str:
        return f"__{rank}_"


class NumericPrefixStrategy(PrefixStrategy):
    """A folder for each of `prefix_count` numbers, with the digit that varies most in front."""

    def __init__(
        self,
        base: int,
        epoch_num: int | None = None,
        min_prefix_length: int = 10,
        prefix_count: int | None = None,
    ) -> None:
        count = find_ranks().world_size if prefix_count is None else prefix_count
        require_at_least(1, min_prefix_length=min_prefix_length, prefix_count=count)
        require_at_least(2, base=base)
        self._base, self._count, self._width = base, count, min_prefix_length
        self._epoch = "" if epoch_num is None else f"epoch_{epoch_num}/"
        while base**self._width < count:
            self._width += 1

    def generate_prefix(self, rank: int) -> str:
        number, base = rank % self._count, self._base
        digits = "".join(f"{number // base**place % base:x}" for place in range(self._width))
        return f"{digits}/{self._epoch}__{rank}_"


class BinaryPrefixStrategy(NumericPrefixStrategy):
    """Stands in for the connectors' strategy of folders with binary numbers."""

    def __init__(
        self,
        epoch_num: int | None = None,
        min_prefix_length: int = 10,
        prefix_count: int | None = None,
    ) -> None:
        super().__init__(2, epoch_num, min_prefix_length, prefix_count)


class HexPrefixStrategy(NumericPrefixStrategy):
    """Stands in for the connectors' strategy of folders with hexadecimal numbers."""

    def __init__(
        self,
        epoch_num: int | None = None,
        min_prefix_length: int = 10,
        prefix_count: int | None = None,
    ) -> None:
        super().__init__(16, epoch_num, min_prefix_length, prefix_count)


class _Prefix(NamedTuple):
    prefix: str


class SpreadingWriter(StorageWriter):
    """`options` are those of torch's FileSystemWriter."""

    def __init__(
        self, uri: str, config: StoreConfig, strategy: PrefixStrategy | None, **options: Any
    ) -> None:
        options["sync_files"] = False
        super(StorageWriter, self).__init__(".", **options)
        self._attach(uri, config)
        self.prefix_strategy = strategy or DefaultPrefixStrategy()

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [
            dataclasses.replace(plan, storage_data=_Prefix(self.prefix_strategy(rank)))
            for rank, plan in enumerate(plans)
        ]
