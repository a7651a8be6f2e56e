"""Lanes: how positions are laid out so that each chunk of data has one reader.

Steps take turns among groups of lanes, and a global batch has an equal run of samples from each
lane of its group. With 2 groups of 2 lanes and batches of 4, the positions come from these lanes:

    step 0: A A C C     step 1: B B D D     step 2: A A C C

Ranks divide a batch and workers divide the steps. So with 2 ranks of 2 workers, each worker reads
one lane. The layout itself knows nothing of ranks or workers.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from torchbucket.data.order._plans import IndexBatch, Plan
from torchbucket.data.order._windows import Rows, power_of_two

_GROUPS = {1: 1, 2: 1, 4: 2, 8: 2, 16: 2, 32: 2, 64: 4}  # by the number of lanes; beyond these, 8
_MOST_GROUPS = 8
_NAME = re.compile(r"in (\d+) groups of (\d+) lanes for batches of (\d+)")


class Shape(NamedTuple):
    groups: int
    width: int  # the lanes in a group
    batch_size: int

    @classmethod
    def choose(cls, lanes: int, batch_size: int, width: int | None, groups: int = 0) -> Shape:
        groups = groups or _GROUPS.get(lanes, _MOST_GROUPS)
        width = min(width or lanes // groups, batch_size)
        more = min(_MOST_GROUPS, power_of_two(lanes // width))
        return cls(max(groups, more) if width == batch_size else groups, width, batch_size)

    @classmethod
    def named(cls, name: object) -> Shape | None:
        match = _NAME.search(str(name))
        return cls(*map(int, match.groups())) if match else None

    def __str__(self) -> str:
        return f"in {self.groups} groups of {self.width} lanes for batches of {self.batch_size}"

    @property
    def lanes(self) -> int:
        return self.groups * self.width

    @property
    def round_size(self) -> int:
        """Within so many positions, each lane has its turn."""
        return self.groups * self.batch_size

    @property
    def run_starts(self) -> Rows:
        """Where each lane's run begins in a batch, and where the last ends."""
        return -(-np.arange(self.width + 1) * self.batch_size // self.width)

    @property
    def group_order(self) -> Rows:
        """Neighbouring lanes share chunks, and in this order mostly share one of 2 or 4 workers."""
        return bits_reversed(self.groups)

    def lanes_at(self, positions: Rows) -> tuple[Rows, Rows]:
        """Each position's lane, and how many samples that has given before."""
        steps, slots = np.divmod(positions, self.batch_size)
        rounds, group = np.divmod(steps, self.groups)
        columns, starts = slots * self.width // self.batch_size, self.run_starts
        first, stop = starts[columns], starts[columns + 1]
        return columns * self.groups + self.group_order[group], rounds * (
            stop - first
        ) + slots - first

    def given(self, position: int) -> Rows:
        """How many samples each lane has given before that position."""
        rounds, inside = divmod(position, self.round_size)
        starts, runs = self.run_starts[:-1, None], np.diff(self.run_starts)[:, None]
        begun = np.clip(inside - self.group_order * self.batch_size - starts, 0, runs)
        return np.asarray(rounds * runs + begun).ravel()


class LanePlan(Plan):
    """`start` is where the epoch begins in the layout."""

    reads_windows = keeps_windows_apart = True
    start = 0

    def __init__(self, size: int, shape: Shape, seed: int, epoch: int, block_size: int = 1) -> None:
        super().__init__(size, seed, epoch, block_size=block_size)
        self.shape, self.round_size = shape, shape.round_size

    def in_turns(self, batches: Iterable[IndexBatch], workers: int) -> Iterator[IndexBatch | None]:
        (groups, _, size), turn = self.shape, 0
        for batch in batches:
            rounds, group = divmod((self.start + batch.positions[0]) // size, groups)
            own = self.workers_of(group, workers)
            while self.keeps_windows_apart and turn % workers != own[rounds % len(own)]:
                turn += 1
                yield None
            turn += 1
            yield batch

    def workers_of(self, group: int, workers: int) -> range:
        """Groups that do not divide evenly are each shared by some of the workers."""
        even = self.shape.groups - self.shape.groups % workers
        if group < even:
            return range(group % workers, workers, workers)
        return range(group - even, workers, self.shape.groups - even)


@functools.cache
def bits_reversed(count: int) -> Rows:
    """The numbers below a power of two, each with its bits reversed: 0, 2, 1, 3."""
    return np.array([int(f"{n:0{count.bit_length() - 1}b}"[::-1], 2) for n in range(count)])
