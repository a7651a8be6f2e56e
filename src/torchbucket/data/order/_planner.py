"""Choosing the plan for each epoch, from the arguments of a loader or a stream."""

from __future__ import annotations

from typing import Any

from torchbucket._errors import ConfigError, require_at_least
from torchbucket.data._stacks import holds_objects
from torchbucket.data.order._lanes import Shape, WindowShuffle
from torchbucket.data.order._plans import (
    BatchOrder,
    BlockShuffle,
    FullShuffle,
    GivenBatches,
    InOrder,
    Plan,
)
from torchbucket.data.order._windows import windows_of


class Planner:
    """`run` is the block size without a shuffle."""

    _shape: Shape | None

    def __init__(
        self,
        *,
        shuffle: bool,
        block_size: int | None,
        batch_order: BatchOrder | None = None,
        lanes: int | None = None,
        run: int = 1,
    ) -> None:
        given = {"block_size": block_size, "lanes": lanes}
        require_at_least(1, **{name: value for name, value in given.items() if value is not None})
        if batch_order and shuffle:
            raise ConfigError("batch_order makes the order itself; leave shuffle out")
        if (block_size or 1) > 1 and not shuffle:
            raise ConfigError("block_size is a way to shuffle; pass shuffle=True too")
        if lanes and (block_size or not shuffle):
            raise ConfigError("lanes goes with shuffle=True, and without block_size")
        self._shuffle, self._block_size, self._run = shuffle, int(block_size or 1), run
        self._batch_order, self._width = batch_order, lanes and int(lanes)
        self._by_windows, self._shape = block_size is None, None

    def follow(self, name: object) -> None:
        """Go on in the order of a saved state, if that is one that `shuffle=True` has stood for."""
        shape = Shape.named(name)
        if shape or name == FullShuffle.name:
            self._by_windows, self._shape = bool(shape), shape

    def plan(
        self, dataset: Any, seed: int, epoch: int, *, batch_size: int = 0, readers: int = 0
    ) -> Plan:
        """A loader gives its global `batch_size`, and a stream its `readers` over all ranks."""
        size = len(dataset)
        if self._batch_order:
            return GivenBatches(self._batch_order, size, seed, epoch)
        if not self._shuffle:
            return InOrder(size, seed, epoch, block_size=self._run)
        if self._block_size > 1:
            return BlockShuffle(size, seed, epoch, block_size=self._block_size)
        windows = (
            windows_of(dataset) if self._by_windows and size and holds_objects(dataset) else None
        )
        if windows is None:
            return FullShuffle(size, seed, epoch)
        if readers:  # each takes its turn as a rank does with its part of a batch
            shape = Shape(1, windows.lanes, windows.lanes * readers)
            return WindowShuffle(windows, shape, seed, epoch, block_size=windows.lanes)
        shape = self._shape or Shape.choose(windows.lanes, batch_size, self._width)
        plan = WindowShuffle(windows, shape, seed, epoch)
        plan.keeps_windows_apart = shape.batch_size == batch_size
        return plan
