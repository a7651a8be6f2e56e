"""One process's reading of lanes: any of their samples, from the nearest place that it knows."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchbucket.data.lanes._lane import Lane, Notes, Opening, Sample, Shared
from torchbucket.data.lanes._sources import open_lane
from torchbucket.data.loading._samples import SampleReader
from torchbucket.data.order._marks import Mark, Marks
from torchbucket.data.order._plans import IndexBatch
from torchbucket.data.order._through_lanes import LANE_BITS, Settings
from torchbucket.storage import settle

_AT_ONCE = 64  # when passing over samples
BATCHES_AHEAD = 6  # for each worker, since a batch that opens a window takes much longer
_RUNS_KEPT = 2 * BATCHES_AHEAD  # those batches are read again once the lanes are counted
_KEPT_BYTES, _PORTABLE_BYTES = 128 << 20, 32 << 20
_MARKS_OF_A_COUNT = 8


class Run(NamedTuple):
    """Neighbours in a lane, which begin at `at` in their batch."""

    at: int
    lane: int
    start: int
    stop: int


def runs_in(indices: Sequence[int]) -> Iterator[Run]:
    starts = [at for at, index in enumerate(indices) if not at or index != indices[at - 1] + 1]
    for at, after in zip(starts, [*starts[1:], len(indices)], strict=False):
        lane, start = divmod(indices[at], 1 << LANE_BITS)
        yield Run(at, lane, start, start + after - at)


class _Kept(NamedTuple):
    start: int
    samples: Sequence[Sample]
    mark: Mark  # not beyond them


@dataclass(eq=False)
class _Open:
    number: int
    done: int
    lane: Lane

    def mark(self) -> Mark:
        return Mark(self.number, self.done, self.lane.place())

    def take(self, count: int) -> Sequence[Sample]:
        self.done += len(samples := self.lane.take(count))
        return samples


class Lanes:
    """Lanes that end keep their latest samples, which are wanted again after they are counted."""

    def __init__(self, dataset: Any, settings: Settings, marks: Marks, replace_bad: bool) -> None:
        self._dataset, self._settings, self.marks = dataset, settings, marks
        self._shared = Shared(replace_bad)
        self._open: dict[int, list[_Open]] = defaultdict(list)
        self._kept: dict[int, deque[_Kept]] = defaultdict(deque)
        self._room, self.keeps_samples = _KEPT_BYTES, not settings.is_endless

    def prepare(self, runs: Iterable[Run]) -> None:
        """Open those that are new, so that they wait for their first bytes together."""
        new = [
            (run.lane, run.start)
            for run in runs
            if not (self._open[run.lane] or self._kept[run.lane])
        ]
        marks = self.marks.nearest(new) if new else []
        for lane, start in new:
            usable = [mark for mark in marks if mark.lane == lane and mark.done <= start]
            self._open_at(usable[-1] if usable else Mark(lane, 0, None))

    def read(self, run: Run) -> tuple[list[Sample], Mark]:
        """Fewer samples if the lane ends, and a mark that is not beyond them."""
        samples: list[Sample] = []
        for first, kept, mark in self._kept[run.lane]:
            if first <= (start := run.start + len(samples)) < first + len(kept):
                samples += kept[start - first : run.stop - first]
                if run.start + len(samples) == run.stop:
                    return samples, mark
        own = self._reach(run.lane, start := run.start + len(samples))
        if own.done == start:
            before, more = own.mark(), own.take(run.stop - start)
            settle()  # nothing else may wait for the network until the next window
            samples += more
            if self.keeps_samples:
                (recent := self._kept[run.lane]).append(_Kept(start, more, before))
                if len(recent) > _RUNS_KEPT:
                    recent.popleft()
        return samples, own.mark()

    def count(self, lane: int) -> tuple[int, list[Mark]]:
        """Its length, and a few marks from the rest of it."""
        own, marks, self.keeps_samples = self._nearest(lane, 1 << LANE_BITS), [], False
        while True:
            marks.append(mark := own.mark())
            if not (samples := own.take(_AT_ONCE)):
                return own.done, marks[:: -(-len(marks) // _MARKS_OF_A_COUNT)]
            self._room -= sum(sample.held_bytes for sample in samples)
            if self._room > 0 and samples[0].held_bytes:
                self._kept[lane].append(_Kept(mark.done, samples, mark))

    def tail(self, lane: int, end: int, sharers: int) -> list[Any]:
        """A counted lane's last samples, for a worker that would otherwise read up to them."""
        # A bad sample's replacement would not come along.
        found, room = list[Any](), 0 if self._shared.replace_bad else _PORTABLE_BYTES // sharers
        for start, kept, _ in reversed(self._kept[lane]):
            if start + len(kept) != end - len(found):
                break
            for sample in reversed(kept):
                if (room := room - sample.held_bytes) < 0 or not (record := sample.portable()):
                    return found[::-1]
                found.append(record)
        return found[::-1]

    def add_tail(self, lane: int, start: int, tail: list[Any]) -> None:
        (mark,) = self.marks.nearest([(lane, start)]) or [Mark(lane, 0, None)]
        self._kept[lane].append(_Kept(start, list(map(self._dataset._from_portable, tail)), mark))
        kept = sorted(self._kept[lane], key=lambda each: each.start)
        self._kept[lane] = deque(kept)

    def close(self) -> None:
        self._kept.clear()
        while self._open:
            for own in self._open.popitem()[1]:
                own.lane.close()
        self._shared.closing.close()

    def _open_at(self, mark: Mark) -> _Open:
        opening = Opening(self._settings, mark.lane, self._shared)
        own = _Open(mark.lane, mark.done, open_lane(self._dataset, opening, mark.place))
        self._open[mark.lane].append(own)
        return own

    def _nearest(self, lane: int, done: int) -> _Open:
        usable = [own for own in self._open[lane] if own.done <= done]
        own = max(usable, key=lambda own: own.done, default=None)
        if own is None or own.done < done:
            (mark,) = self.marks.nearest([(lane, done)]) or [Mark(lane, 0, None)]
            if own is None or mark.done > own.done:
                return self._open_at(mark)
        return own

    def _reach(self, lane: int, done: int) -> _Open:
        own = self._nearest(lane, done)
        while own.done < done and own.take(min(_AT_ONCE, done - own.done)):
            pass
        return own


class _BatchSamples:
    """A batch's samples as a dataset, so that they are seeded and replaced as any others are."""

    samples: Sequence[Sample] = ()

    def __getitem__(self, index: int) -> Any:
        return self.samples[index].make()

    def _read_batch(self, indices: Sequence[int]) -> list[Any]:
        return [sample.make() for sample in self.samples]

    def _replacement(self, index: int, choice: int) -> tuple[Any, int]:
        other = _BatchSamples()
        other.samples = [self.samples[index].other()]
        return other, 0


class SampleMaker:
    """Makes and collates samples, each seeded by its position."""

    def __init__(self, seed: int, epoch: int, options: dict[str, bool]) -> None:
        self._batch = _BatchSamples()
        self._reader = SampleReader(self._batch, seed, epoch, (False, False), **options)

    def make(
        self, samples: Sequence[Sample], positions: Sequence[int], collate: Callable[..., Any]
    ) -> tuple[Any, list[Notes | None]]:
        """Also returns the notes of each."""
        self._batch.samples = samples
        collated, bad = self._reader.read(IndexBatch(positions, [*range(len(samples))], 0), collate)
        self._batch.samples, notes = (), [sample.notes for sample in samples]
        for at, reason in bad.items():
            notes[at] = Notes(bad=[reason])
        return collated, notes
