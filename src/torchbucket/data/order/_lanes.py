"""The window shuffle, for data in chunks.

The strands (row groups, compressed files, stretches of lines) are permuted and handed out to lanes.
A lane goes through its strands one after another, and shuffles the rows of each window. Steps take
turns among groups of lanes, and a global batch has an equal run of samples from each lane of its
group. With 2 groups of 2 lanes and batches of 4, the positions come from these lanes:

    step 0: A A C C     step 1: B B D D     step 2: A A C C

Ranks divide a batch and workers divide the steps. So with 2 ranks of 2 workers, each worker reads
one lane, and no chunk is fetched twice. The order itself knows nothing of ranks or workers.

Each lane must give an exact number of samples. One that has too many gives away the start of its
last strand, which is cheap to reach even in a compressed file, and one that has too few ends with
such starts. A last, short batch is made of them too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchbucket._util.seeds import derive
from torchbucket.data.order._permutation import ROUNDS, permute, permute_each
from torchbucket.data.order._plans import IndexBatch, Plan
from torchbucket.data.order._windows import Rows, Windows

_GROUPS = {1: 1, 2: 1, 4: 2, 8: 2, 16: 2, 32: 2, 64: 4}  # by the number of lanes; beyond these, 8
_MOST_GROUPS = 8
_NAME = re.compile(r"shuffled in (\d+) groups of (\d+) lanes for batches of (\d+) ")


class Shape(NamedTuple):
    groups: int
    width: int  # the lanes in a group
    batch_size: int

    @classmethod
    def choose(cls, lanes: int, batch_size: int, width: int | None) -> Shape:
        groups = _GROUPS.get(lanes, _MOST_GROUPS)
        width = min(width or lanes // groups, batch_size)
        more = min(_MOST_GROUPS, 1 << max(1, lanes // width).bit_length() - 1)
        return cls(max(groups, more) if width == batch_size else groups, width, batch_size)

    @classmethod
    def named(cls, name: object) -> Shape | None:
        match = _NAME.match(str(name))
        return cls(*map(int, match.groups())) if match else None


class _Parts(NamedTuple):
    """Ranges of samples, end to end: first what the lanes keep, and then what they give away."""

    ends: Rows
    shifts: Rows  # from a place among these to the sample
    kept: Rows  # for each lane, as are the next two
    kept_from: Rows
    given_from: Rows


class WindowShuffle(Plan):
    reads_windows = keeps_windows_apart = True

    def __init__(
        self, windows: Windows, shape: Shape, seed: int, epoch: int, *, block_size: int = 1
    ) -> None:
        super().__init__(int(windows.ends[-1]), seed, epoch, block_size=block_size)
        self._windows, self.shape = windows, shape
        self._whole = self.size - self.size % shape.batch_size
        self.round_size = shape.groups * shape.batch_size
        self._slot_starts = -(-np.arange(shape.width + 1) * shape.batch_size // shape.width)
        # Neighbouring lanes share strands. With the bits of a group's number reversed, they mostly
        # belong to the same one of 2 or 4 workers.
        bits = shape.groups.bit_length() - 1
        self._turned = np.array([int(f"{n:0{bits}b}"[::-1], 2) for n in range(shape.groups)])

    @cached_property
    def name(self) -> str:
        (groups, width, size), digest = self.shape, self._windows.digest()
        return f"shuffled in {groups} groups of {width} lanes for batches of {size} of {digest}"

    def indices(self, positions: Rows) -> Rows:
        parts, windows = self._parts, self._windows
        lanes, done = self._lanes_at(positions)
        beyond = done - parts.kept[lanes]
        places = np.where(
            beyond < 0, parts.kept_from[lanes] + done, parts.given_from[lanes] + beyond
        )
        samples = places + parts.shifts[parts.ends.searchsorted(places, "right")]
        numbers = windows.ends.searchsorted(samples, "right")
        starts = np.where(numbers, windows.ends[numbers - 1], 0)
        sizes, seed = windows.ends[numbers] - starts, derive(self.seed, self.epoch, ROUNDS)
        samples = starts + permute_each(samples - starts, sizes, numbers, seed)
        return samples if windows.members is None else windows.members[samples]

    def deal(self, batches: Iterable[IndexBatch], workers: int) -> Iterator[IndexBatch | None]:
        """Groups that do not divide evenly are each shared by some of the workers."""
        (groups, _, size), turn = self.shape, 0
        even = groups - groups % workers
        for batch in batches:
            rounds, group = divmod(batch.positions[0] // size, groups)
            own = [group % workers] if group < even else range(group - even, workers, groups - even)
            while self.keeps_windows_apart and turn % workers != own[rounds % len(own)]:
                turn += 1
                yield None
            turn += 1
            yield batch

    def _lanes_at(self, positions: Rows) -> tuple[Rows, Rows]:
        """Each position's lane, and how many samples that has given. Lane 0 is the short batch."""
        groups, width, size = self.shape
        steps, slots = np.divmod(positions, size)
        rounds, group = np.divmod(steps, groups)
        columns = slots * width // size
        first, stop = self._slot_starts[columns], self._slot_starts[columns + 1]
        lanes = 1 + columns * groups + self._turned[group]
        done = rounds * (stop - first) + slots - first
        if (is_last := positions >= self._whole).any():
            lanes[is_last] = 0
            done[is_last] = permute(slots[is_last], self.size - self._whole, self.seed, self.epoch)
        return lanes, done

    @cached_property
    def _parts(self) -> _Parts:
        (groups, _, size), windows = self.shape, self._windows
        steps = (self._whole // size - self._turned + groups - 1) // groups
        quotas = np.append(self.size - self._whole, np.outer(np.diff(self._slot_starts), steps))

        firsts = np.append(0, windows.ends[:-1])[windows.are_first]
        order = permute(np.arange(len(firsts)), len(firsts), self.seed, self.epoch)
        firsts, sizes = firsts[order], np.diff(firsts, append=self.size)[order]
        firsts, sizes = firsts[sizes > 0], sizes[sizes > 0]
        # Laid end to end, a strand goes to the lane that has its middle.
        before = np.cumsum(sizes) - sizes
        owners = np.cumsum(quotas).searchsorted(before + sizes // 2, "right")
        before -= before[owners.searchsorted(owners)]
        keeps = np.clip(quotas[owners] - before, 0, sizes)

        kept = np.zeros_like(quotas)
        np.add.at(kept, owners, keeps)
        lacking = quotas - kept
        lengths = np.append(keeps, sizes - keeps)
        ends, starts = np.cumsum(lengths), np.append(firsts + sizes - keeps, firsts)
        given_from = kept.sum() + np.cumsum(lacking) - lacking
        return _Parts(ends, starts - (ends - lengths), kept, np.cumsum(kept) - kept, given_from)
