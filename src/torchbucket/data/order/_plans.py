"""Plans: which sample stands at each position of an epoch, and who reads it.

A plan is a pure function of the seed, the epoch and the position. A position counts the samples of
an epoch over all ranks, so it means the same whatever the number of ranks or workers. A new order
is a subclass of `Plan` with a `name` and `indices`, and a case in `Planner.plan`.
"""

from __future__ import annotations

import hashlib
import operator
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbucket._errors import ConfigError
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import derive, generators_restored, seed_generators
from torchbucket.data.order._permutation import ROUNDS, permute
from torchbucket.data.order._shards import Shard, Tail, in_arrays, padded_length

BatchOrder = Callable[[int, int], Iterable[Iterable[int]]]

_INDICES_AT_ONCE = 8192  # to spread NumPy's overhead


class IndexBatch(NamedTuple):
    """One rank's part of a step."""

    positions: Sequence[int]
    indices: list[int]
    next_position: int  # where the epoch stands once every rank has had its part


class Plan(ABC):
    """One epoch of `size` positions. A stream's worker takes `block_size` of them in a row."""

    has_size = True  # or else `size` is only a number that no position reaches
    reads_windows = False  # whether a reader will want all the rows of the chunks that it touches
    round_size = 0  # within so many positions, each open window is read from
    keeps_windows_apart = False  # or else a reader may come back to one at any time

    def __init__(self, size: int, seed: int = 0, epoch: int = 0, *, block_size: int = 1) -> None:
        self.size, self.seed, self.epoch, self.block_size = size, seed, epoch, block_size

    @property
    def reading(self) -> tuple[bool, bool]:
        """What a worker needs to know of it."""
        return self.reads_windows, self.keeps_windows_apart

    @property
    @abstractmethod
    def name(self) -> str:
        """A saved state holds it, and is refused by a plan of another name."""

    @abstractmethod
    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The samples at positions below `size`."""

    def at(self, positions: NDArray[np.int64]) -> list[int]:
        """Positions past the end, which pad the epoch, start over from its beginning."""
        indices: list[int] = self.indices(positions % self.size).tolist()
        return indices

    def count_steps(self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0) -> int:
        steps, left = divmod(self.size - position, global_size)
        return steps + {"pad": left > 0, "drop": False, "exact": left > ranks.rank}[tail]

    def position_after(self, steps: int, global_size: int, ranks: Ranks, tail: Tail) -> int:
        return (
            self.size
            if 0 < self.count_steps(global_size, ranks, tail) <= steps
            else steps * global_size
        )

    def batches(
        self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0
    ) -> Iterator[IndexBatch]:
        """This rank's batches from `position` to the end of the epoch."""
        steps = self.count_steps(global_size, ranks, tail, position)
        at_once = max(1, _INDICES_AT_ONCE * ranks.world_size // global_size)
        for first in range(0, steps, at_once):
            parts, ends = [], []
            for step in range(first, min(first + at_once, steps)):
                start = position + step * global_size
                length = min(global_size, self.size - start)
                if tail == "pad":
                    length = min(global_size, padded_length(length, ranks.world_size, tail))
                parts.append(part_of(range(start, start + length), ranks))
                ends.append(self.size if step == steps - 1 else start + length)
            indices = iter(self.at(np.fromiter(chain.from_iterable(parts), np.int64)))
            for part, end in zip(parts, ends, strict=True):
                yield IndexBatch(part, list(islice(indices, len(part))), end)

    def in_turns(self, batches: Iterable[IndexBatch], workers: int) -> Iterator[IndexBatch | None]:
        """Workers take these in turn, and pass where there is None."""
        return iter(batches)

    def shard(self, ranks: Ranks, tail: Tail) -> Shard:
        """This rank's positions in a stream."""
        return Shard(padded_length(self.size, ranks.world_size, tail), self.block_size, *ranks)

    def stream(
        self, ranks: Ranks, tail: Tail, worker: int, num_workers: int, skip: int = 0
    ) -> Iterator[NDArray[np.int64]]:
        """One worker's positions, without the first `skip` of them."""
        of_rank = self.shard(ranks, tail)
        of_worker = Shard(of_rank.size, self.block_size, worker, num_workers)
        for places in in_arrays(range(skip, of_worker.size)):
            yield of_rank.positions(of_worker.positions(places))


class InOrder(Plan):
    keeps_windows_apart = True

    @property
    def name(self) -> str:
        return "sequential" + f" in blocks of {self.block_size}" * (self.block_size > 1)

    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return positions


class FullShuffle(Plan):
    name = "shuffled"

    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return permute(positions, self.size, self.seed, self.epoch)


class BlockShuffle(Plan):
    """Runs of `block_size` neighbours, shuffled as wholes. Each epoch cuts them at other places."""

    @property
    def name(self) -> str:
        return f"shuffled in blocks of {self.block_size}"

    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        blocks, inside = np.divmod(positions, self.block_size)
        count = self.size // self.block_size
        is_whole = blocks < count  # a short one comes last
        blocks[is_whole] = permute(blocks[is_whole], count, self.seed, self.epoch)
        shift = derive(self.seed, self.epoch, ROUNDS) % self.size
        return np.asarray((blocks * self.block_size + inside + shift) % self.size)


class GivenBatches(Plan):
    """The global batches that a function made, such as length buckets, of any sizes."""

    argument = "batch_order"

    def __init__(self, make: BatchOrder, dataset_size: int, seed: int, epoch: int) -> None:
        with generators_restored():  # seeded, in case the function draws from them
            seed_generators(derive(seed, epoch))
            self._batches = list(map(self._as_array, make(seed, epoch)))
        digest = hashlib.sha256()
        for number, batch in enumerate(self._batches):
            if not len(batch) or batch.min() < 0 or batch.max() >= dataset_size:
                raise ConfigError(
                    f"batch {number} from {self.argument} must hold one or more indices from 0 to "
                    f"{dataset_size - 1}, not {batch.tolist()[:20]}"
                )
            digest.update(batch.astype("<i8").tobytes() + b"\xff" * 8)
        self._digest = digest.hexdigest()[:16]
        self._known_ends: dict[tuple[Ranks, Tail], list[int]] = {}
        self.starts = list(accumulate(map(len, self._batches), initial=0))
        super().__init__(self.starts[-1], seed, epoch)

    @property
    def name(self) -> str:
        return f"{self.argument} {self._digest}"

    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.concatenate(self._batches)[positions]

    def count_steps(self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0) -> int:
        return len(ends := self._ends(ranks, tail)) - bisect_right(ends, position)

    def position_after(self, steps: int, global_size: int, ranks: Ranks, tail: Tail) -> int:
        return [0, *self._ends(ranks, tail)[:steps]][-1]

    def _as_array(self, batch: Iterable[int]) -> NDArray[np.int64]:
        try:
            return np.fromiter(map(operator.index, batch), np.int64)
        except TypeError as error:
            raise ConfigError(f"{self.argument} must give lists of indices: {error}") from error

    def _ends(self, ranks: Ranks, tail: Tail) -> list[int]:
        if (ranks, tail) not in self._known_ends:
            ends = [batch.next_position for batch in self.batches(0, ranks, tail)]
            self._known_ends[ranks, tail] = ends
        return self._known_ends[ranks, tail]

    def batches(
        self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0
    ) -> Iterator[IndexBatch]:
        parts, start = [], 0
        for batch in self._batches:
            if start >= position:
                whole = np.resize(batch, padded_length(len(batch), ranks.world_size, tail))
                own = part_of(range(start, start + len(whole)), ranks)
                indices = whole[own.start - start : own.stop - start].tolist()
                parts.append(IndexBatch(own, indices, start + len(batch)))
            start += len(batch)
        parts = [part for part in parts if part.indices]
        yield from parts[:-1]
        yield from (last._replace(next_position=self.size) for last in parts[-1:])


def part_of(batch: range, ranks: Ranks) -> range:
    """This rank's positions."""
    share, extra = divmod(len(batch), ranks.world_size)
    first = ranks.rank * share + min(ranks.rank, extra)
    return batch[first : first + share + (ranks.rank < extra)]
