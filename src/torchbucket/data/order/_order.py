"""Which samples each step takes, as arithmetic on (seed, epoch, position).

A position counts the samples of an epoch over all ranks, so it means the same whatever the number
of ranks or workers. Saved positions depend on the permutation; a change needs a new ORDER_VERSION.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbucket._errors import ConfigError
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import derive

ORDER_VERSION = 1
Tail = Literal["pad", "drop", "exact"]
TAILS = ("pad", "drop", "exact")

_ROUNDS = 8
_AT_ONCE = 8192  # positions permuted at once, to spread NumPy's overhead


def permute(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Map positions below `size` to a shuffled order, in constant memory.

    A Feistel network permutes a square just larger than `size`; values that land outside are sent
    through it again.
    """
    side = np.uint64(max(4, math.isqrt(max(size - 1, 0)) + 1))
    keys = [np.uint64(derive(seed, epoch, round_)) for round_ in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for key in keys:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, (left + (mixed >> np.uint64(32))) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class Order(NamedTuple):
    """One epoch's order. Positions past the end, which pad it, start over from the beginning.

    With a `block_size`, runs of that many neighbours are shuffled as wholes. Each epoch cuts them
    at other places.
    """

    size: int
    shuffle: bool
    seed: int
    epoch: int
    block_size: int = 1

    def at(self, positions: range) -> Iterator[int]:
        for some in in_arrays(positions):
            yield from self.of(some).tolist()

    def of(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        indices = positions % self.size
        if not self.shuffle:
            return indices
        if self.block_size == 1:
            return permute(indices, self.size, self.seed, self.epoch)
        blocks, inside = np.divmod(indices, self.block_size)
        count = self.size // self.block_size
        is_whole = blocks < count  # a short one comes last
        blocks[is_whole] = permute(blocks[is_whole], count, self.seed, self.epoch)
        shift = derive(self.seed, self.epoch, _ROUNDS) % self.size
        return np.asarray((blocks * self.block_size + inside + shift) % self.size)

    @property
    def name(self) -> str:
        """For a saved state."""
        kind = "shuffled" if self.shuffle else "sequential"
        return kind if self.block_size == 1 else f"{kind} in blocks of {self.block_size}"


class IndexBatch(NamedTuple):
    """One rank's part of a step."""

    positions: Sequence[int]
    indices: list[int]
    next_position: int  # where the epoch stands once every rank has had its part


def in_arrays(numbers: range) -> Iterator[NDArray[np.int64]]:
    for first in range(0, len(numbers), _AT_ONCE):
        block = numbers[first : first + _AT_ONCE]
        yield np.arange(block.start, block.stop, block.step, dtype=np.int64)


class Hand(NamedTuple):
    """What one of several players gets when `total` cards are dealt `run` at a time.

    What is too few for a whole round is dealt singly, so hands differ by one card at most.
    """

    total: int
    run: int
    player: int
    players: int

    @property
    def size(self) -> int:
        return len(range(self.player, self.total, self.players))

    def cards(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """The cards at these places in the hand."""
        rounds, inside = np.divmod(places, self.run)
        in_runs = (rounds * self.players + self.player) * self.run + inside
        is_in_run = rounds < self.total // (self.run * self.players)
        return np.where(is_in_run, in_runs, places * self.players + self.player)


def padded_length(length: int, world_size: int, tail: Tail) -> int:
    if tail == "exact":
        return length
    return length + (-length % world_size if tail == "pad" else -(length % world_size))


def count_steps(size: int, global_size: int, ranks: Ranks, tail: Tail) -> int:
    steps, left = divmod(size, global_size)
    return steps + {"pad": left > 0, "drop": False, "exact": left > ranks.rank}[tail]


def even_batches(
    order: Order, position: int, global_size: int, ranks: Ranks, tail: Tail
) -> Iterator[IndexBatch]:
    """This rank's batches from `position` to the end of the epoch."""
    indices = order.at(range(position, order.size + ranks.world_size)) if order.size else iter(())
    steps = count_steps(order.size - position, global_size, ranks, tail)
    for step in range(steps):
        start = position + step * global_size
        length = min(global_size, order.size - start)
        if tail == "pad":
            length = min(global_size, padded_length(length, ranks.world_size, tail))
        whole = [next(indices) for _ in range(length)]
        yield _part_of(whole, start, order.size if step == steps - 1 else start + length, ranks)


class GivenOrder:
    """An epoch of global batches that the user's own function made."""

    def __init__(self, batches: Iterable[Iterable[int]], dataset_size: int) -> None:
        self._batches = [np.fromiter(map(operator.index, batch), np.int64) for batch in batches]
        digest = hashlib.sha256()
        for number, batch in enumerate(self._batches):
            if not len(batch) or batch.min() < 0 or batch.max() >= dataset_size:
                raise ConfigError(
                    f"batch {number} from batch_order must hold one or more indices from 0 to "
                    f"{dataset_size - 1}, not {batch.tolist()[:20]}"
                )
            digest.update(batch.astype("<i8").tobytes() + b"\xff" * 8)
        self.digest = digest.hexdigest()[:16]
        self.size = sum(map(len, self._batches))

    def batches(self, position: int, ranks: Ranks, tail: Tail) -> list[IndexBatch]:
        parts, start = [], 0
        for batch in self._batches:
            if start >= position:
                whole = np.resize(batch, padded_length(len(batch), ranks.world_size, tail))
                parts.append(_part_of(whole.tolist(), start, start + len(batch), ranks))
            start += len(batch)
        parts = [part for part in parts if part.indices]
        return [*parts[:-1], *(last._replace(next_position=self.size) for last in parts[-1:])]


def _part_of(whole: list[int], start: int, next_position: int, ranks: Ranks) -> IndexBatch:
    share, extra = divmod(len(whole), ranks.world_size)
    first = ranks.rank * share + min(ranks.rank, extra)
    stop = first + share + (ranks.rank < extra)
    return IndexBatch(range(start + first, start + stop), whole[first:stop], next_position)
