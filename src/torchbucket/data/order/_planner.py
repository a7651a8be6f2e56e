"""Choosing the plan for each epoch, from the arguments of a loader or a stream."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchbucket._errors import ConfigError, DataError, require_at_least
from torchbucket.data._stacks import has_lanes, holds_objects, is_mixture
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._draws import large_windows
from torchbucket.data.order._lanes import Shape
from torchbucket.data.order._marks import Marks
from torchbucket.data.order._mixed_order import MixedOrder
from torchbucket.data.order._plans import (
    BatchOrder,
    BlockShuffle,
    FullShuffle,
    GivenBatches,
    InOrder,
    Plan,
)
from torchbucket.data.order._samplers import Sampled, WholeBatches, drawn_from, for_all_ranks
from torchbucket.data.order._shares import Changes
from torchbucket.data.order._through_lanes import Settings, ThroughLanes
from torchbucket.data.order._window_shuffle import WindowShuffle
from torchbucket.data.order._windows import power_of_two, windows_of

_STREAM_BLOCK = 64  # so that each reader of a stream gets all of a mixture's sources


class Planner:
    """Without a shuffle, a stream's worker reads `run` neighbours in a row."""

    def __init__(
        self,
        *,
        shuffle: bool,
        block_size: int | None,
        batch_order: BatchOrder | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        lanes: int | None = None,
        run: int = 1,
    ) -> None:
        given = {"block_size": block_size, "lanes": lanes}
        require_at_least(1, **{name: value for name, value in given.items() if value is not None})
        makers = {"batch_order": batch_order, "sampler": sampler, "batch_sampler": batch_sampler}
        makers = {name: maker for name, maker in makers.items() if maker is not None}
        if len(makers) + bool(shuffle) > 1:
            first, *others = *makers, "shuffle"
            raise ConfigError(f"{first} makes the order itself; leave {others[0]} out")
        self.maker = next(iter(makers), "")  # the argument that gives the indices
        self._sampler = None
        if self.maker.endswith("sampler"):
            self._sampler = for_all_ranks(makers[self.maker], self.maker)
        if (block_size or 1) > 1 and not shuffle:
            raise ConfigError("block_size is a way to shuffle; pass shuffle=True too")
        if lanes and (block_size or not shuffle):
            raise ConfigError("lanes goes with shuffle=True, and without block_size")
        self._shuffle, self._block_size, self._run = shuffle, int(block_size or 1), run
        self._batch_order, self._width = batch_order, lanes and int(lanes)
        self._is_by_index = bool(makers or block_size)
        self._by_windows = block_size is None
        self._shape: Shape | None = None
        self._mixture: tuple[int, Changes] | None = None  # the size of an epoch, and the weights
        self._marks: dict[int, Marks] = {}  # by the epoch, or under 0 for endless lanes

    def uses_lanes(self, dataset: Any) -> bool:
        """Whether it is read without being counted first."""
        if self._is_by_index and (is_mixture(dataset) or not hasattr(dataset, "__len__")):
            raise ConfigError(
                "a mixture or a pack takes neither block_size nor batch_order, nor a sampler"
            )
        return has_lanes(dataset) and not self._is_by_index

    def follow(
        self, dataset: Any, saved: Mapping[str, Any], cursor: Cursor, new_weights: bool
    ) -> None:
        """Go on in a saved order, if that is one that the same arguments have stood for.

        Raises:
            DataError: A mixture has other weights, and that is not allowed.
        """
        self._shape = Shape.named(name := saved.get("order"))
        if self._shape or name == FullShuffle.name:
            self._by_windows = bool(self._shape)
        marks = Marks(saved.get("marks", ()), saved.get("lane_ends"))
        self._marks, self._mixture = {0 if is_mixture(dataset) else cursor.epoch: marks}, None
        if is_mixture(dataset) and saved.get("sources") == list(dataset.weights):
            size, changes = saved["epoch_size"], [tuple(each) for each in saved["weights"]]
            then, now = changes[-1][1], list(dataset.weights.values())
            if then != now and not new_weights:
                raise DataError(
                    f"the state was saved with other weights: {_shown(dataset, then)} then, "
                    f"{_shown(dataset, now)} now. To go on with the new ones, pass "
                    "allow_new_weights=True to tb.mix"
                )
            if then != now:
                start = cursor.epoch * size + cursor.position
                changes = [*(each for each in changes if each[0] < start), (start, now)]
            self._mixture = size, changes

    def describe(self, dataset: Any, plan: Plan) -> dict[str, Any]:
        """What `follow` takes, but for the marks."""
        if not is_mixture(dataset):
            return {"order": plan.name}
        weights = [[start, list(each)] for start, each in self._changes(dataset)]
        names = list(dataset.weights)
        return {"order": plan.name, "epoch_size": plan.size, "sources": names, "weights": weights}

    def plan(
        self, dataset: Any, seed: int, epoch: int, *, batch_size: int = 0, readers: int = 0
    ) -> Plan:
        """A loader gives its global `batch_size`, and a stream its `readers` over all ranks."""
        if self.uses_lanes(dataset) and not readers:
            return self._through_lanes(dataset, seed, epoch, batch_size)
        if is_mixture(dataset):
            return self._mixed(dataset, seed, epoch, batch_size, readers)
        size = len(dataset)
        if self._batch_order:
            return GivenBatches(self._batch_order, size, seed, epoch)
        if self.maker == "sampler":
            return Sampled(self._sampler, size, seed, epoch)
        if self.maker:
            return WholeBatches(partial(drawn_from, self._sampler), size, seed, epoch)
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

    def _changes(self, mixture: Any) -> Changes:
        return self._mixture[1] if self._mixture else [(0, list(mixture.weights.values()))]

    def _name(self, dataset: Any, shape: Shape | None) -> str:
        name = "shuffled" if self._shuffle else "sequential"
        name += f" {shape}" if shape and self._shuffle else ""
        return name + (f", mixed with epoch={dataset.epoch!r}" if is_mixture(dataset) else "")

    def _through_lanes(self, dataset: Any, seed: int, epoch: int, batch_size: int) -> ThroughLanes:
        shape = Shape(1, 1, batch_size)
        if self._shuffle:
            shape = self._shape or dataset._lane_fit().shape(batch_size, self._width)
        name = self._name(dataset, shape)
        if not is_mixture(dataset):
            self._marks = {n: each for n, each in self._marks.items() if abs(n - epoch) <= 1}
            marks = self._marks.setdefault(epoch, Marks())
            return ThroughLanes(Settings(shape, seed, self._shuffle, epoch), marks, epoch, name)
        size = self._mixture[0] if self._mixture else -(-len(dataset) // batch_size) * batch_size
        settings = Settings(shape, seed, self._shuffle, 0, True, self._changes(dataset))
        return ThroughLanes(settings, self._marks.setdefault(0, Marks()), epoch, name, size)

    def _mixed(self, mixture: Any, seed: int, epoch: int, batch_size: int, readers: int) -> Plan:
        sources = list(mixture.datasets.values())
        windows = [large_windows(source) if self._shuffle else None for source in sources]
        count = len(large := list(filter(None, windows)))
        # The sources share the memory for open chunks.
        windows = [w and w._replace(lanes=power_of_two(w.lanes / count)) for w in windows]
        shape = Shape(1, 1, _STREAM_BLOCK * readers or batch_size)
        if large and not readers:
            lanes = max(each.lanes for each in windows if each)
            shape = self._shape or Shape.choose(lanes, batch_size, self._width)
        if self._width:
            windows = [w and w._replace(lanes=power_of_two(2 * shape.lanes - 1)) for w in windows]
        name = self._name(mixture, shape if large else None)
        return MixedOrder(
            list(map(len, sources)),
            windows,
            self._changes(mixture),
            size=self._mixture[0] if self._mixture else len(mixture),
            shape=shape,
            seed=seed,
            epoch=epoch,
            shuffle=self._shuffle,
            name=name + "".join(f" {w.lanes} of {w.digest()}" for w in windows if w),
            block_size=_STREAM_BLOCK if readers else 1,
        )


def _shown(mixture: Any, weights: Any) -> dict[str, float]:
    return {name: round(weight, 6) for name, weight in zip(mixture.weights, weights, strict=True)}
