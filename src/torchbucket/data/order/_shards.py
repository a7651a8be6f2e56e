"""Dividing an epoch's positions among ranks and workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tail = Literal["pad", "drop", "exact"]
TAILS = ("pad", "drop", "exact")

_AT_ONCE = 8192  # positions in one array, to spread NumPy's overhead


class Shard(NamedTuple):
    """The positions below `total` that reader `number` of `readers` takes, `run` at a time.

    What is too few for a whole round is given out singly, so shards differ in size by one at most.
    With total=11, run=2 and two readers, reader 0 takes 0, 1, 4, 5, 8, 10 and reader 1 takes
    2, 3, 6, 7, 9.
    """

    total: int
    run: int
    number: int
    readers: int

    @property
    def size(self) -> int:
        return len(range(self.number, self.total, self.readers))

    def positions(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """The positions at these places in the shard."""
        rounds, inside = np.divmod(places, self.run)
        in_runs = (rounds * self.readers + self.number) * self.run + inside
        is_in_run = rounds < self.total // (self.run * self.readers)
        return np.where(is_in_run, in_runs, places * self.readers + self.number)


def turns_taken(
    sizes: Sequence[int], batch_size: int, drop_last: bool, batches: int
) -> tuple[list[int], int, int]:
    """A DataLoader takes a batch from each worker in turn, and passes over those that are done.

    Given the workers' samples, return how many each has given after `batches`, who is next,
    and how many batches there are in all.
    """
    counts = [size // batch_size if drop_last else -(-size // batch_size) for size in sizes]
    rounds = min(*counts, batches // len(sizes))
    given, left, worker = [rounds] * len(sizes), min(batches, sum(counts)) - rounds * len(sizes), 0
    while left:
        if given[worker] < counts[worker]:
            given[worker], left = given[worker] + 1, left - 1
        worker = (worker + 1) % len(sizes)
    return (
        [min(n * batch_size, size) for n, size in zip(given, sizes, strict=True)],
        worker,
        sum(counts),
    )


def padded_length(length: int, world_size: int, tail: Tail) -> int:
    if tail == "exact":
        return length
    return length + (-length % world_size if tail == "pad" else -(length % world_size))


def in_arrays(numbers: range) -> Iterator[NDArray[np.int64]]:
    for first in range(0, len(numbers), _AT_ONCE):
        block = numbers[first : first + _AT_ONCE]
        yield np.arange(block.start, block.stop, block.step, dtype=np.int64)
