"""Reading batches of samples: ahead of time, seeded by position, and bad ones replaced."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import TensorDataset, get_worker_info

from torchbucket._counters import local as counts
from torchbucket._errors import ConfigError, Error, SampleError
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import derive, generators_restored, seed_generators, were_drawn_from
from torchbucket.data._stacks import offers
from torchbucket.data.loading._bad_samples import BAD_SAMPLE, noted, sample_failure
from torchbucket.data.loading._read_ahead import Announced, ReadAhead, samples_ahead
from torchbucket.data.loading._torch_batches import (
    forwards_getitems,
    getitems_hidden,
    read_together,
)
from torchbucket.data.loading._workers import prepare_worker
from torchbucket.data.order._plans import IndexBatch, InOrder, Plan

Reasons = dict[int, str]  # why samples were replaced, by their place in the batch

_SAMPLE, _COLLATE, _REPLACEMENT, _WATCH = range(4)
_SMALL_BATCH, _SMALL_BATCH_BYTES = 16, 2 << 20
_MOST_REPLACEMENTS = 32  # in a row, for one sample


class SampleReader:
    """One process's reading of one pass over a dataset. With `seed=None` nothing is seeded.

    Seeding costs more than many a sample. So if none in the first batch draws a random number,
    later batches go without, and are only checked at their end. One that has drawn after all is
    read again, seeded like all that follow. The samples are the same either way.
    """

    def __init__(
        self,
        dataset: Any,
        seed: int | None,
        epoch: int,
        reading: tuple[bool, bool],
        *,
        replace_bad: bool,
        restore: bool = True,
    ) -> None:
        self._dataset, self._replace_bad = dataset, replace_bad
        self._seed = None if seed is None else derive(seed, epoch)
        # A worker's generators are nobody else's, and saving them is slow.
        self._restore = restore and seed is not None and get_worker_info() is None
        # Whether samples draw random numbers, and so need seeds. None while that is not known.
        self._draws = True if replace_bad else False if seed is None else None
        self._read_ahead = ReadAhead(*reading)
        self._announced: dict[int, Announced] = {}
        self._forwards_getitems = forwards_getitems(dataset)
        prepare_worker()

    def announce(self, batch: IndexBatch) -> None:
        if batch.next_position not in self._announced:
            announced = self._read_ahead.announce(self._dataset, batch.indices)
            self._announced[batch.next_position] = announced

    def forget(self, batch: IndexBatch) -> None:
        if announced := self._announced.pop(batch.next_position, None):
            announced.drop()

    def read(self, batch: IndexBatch, collate: Callable[[list[Any]], Any]) -> tuple[Any, Reasons]:
        """Return the collated batch, and what was wrong with each sample that was replaced."""
        self.announce(batch)
        bad: Reasons = {}
        with (
            generators_restored() if self._restore else contextlib.nullcontext(),
            self._announced.pop(batch.next_position) as announced,
        ):
            leaves, indices = announced.leaves, announced.indices
            samples = self._read_by_batch(announced, batch.positions, have_prefetch=False)
            if self._draws is False:
                found = self._read_unseeded(announced, samples)
            else:
                for place, position in enumerate(batch.positions):
                    if place not in samples:
                        samples[place] = self._read_one(
                            leaves[place], indices[place], position, bad, place
                        )
                        self._draws = self._draws or were_drawn_from(
                            self._seed_at(position, _SAMPLE)
                        )
                found = [samples[place] for place in range(len(leaves))]
            if found is not None:
                self._seed_for(batch.positions[0], _COLLATE)
                return collate(found), bad
        return self.read(batch, collate)

    def read_all(
        self, batches: Iterable[IndexBatch], ahead: int
    ) -> Iterator[tuple[list[Any], Reasons]]:
        """Read batches in turn, with about `ahead` samples announced beyond the current one."""
        waiting: deque[IndexBatch] = deque()
        announced = 0
        with contextlib.closing(self):
            for batch in batches:
                self.announce(batch)
                waiting.append(batch)
                announced += len(batch.indices)
                while announced > ahead and len(waiting) > 1:
                    announced -= len(waiting[0].indices)
                    yield self.read(waiting.popleft(), list)
            for batch in waiting:
                yield self.read(batch, list)

    def close(self) -> None:
        self._announced.clear()
        self._read_ahead.close()

    def _seed_at(self, position: int, stage: int) -> int:
        return derive((self._seed or 0) + stage, position)

    def _seed_for(self, position: int, stage: int) -> None:
        if self._seed is not None:
            seed_generators(self._seed_at(position, stage))

    def _read_unseeded(self, batch: Announced, samples: dict[int, Any]) -> list[Any] | None:
        """Add the rest to `samples`, in order. Returns None if any of them drew a random number."""
        if self._seed is None or type(self._dataset) in (list, TensorDataset):  # these cannot
            return self._read_rest(batch, samples)
        seed_generators(watch := self._seed_at(0, _WATCH))
        try:
            found = self._read_rest(batch, samples)
        except BAD_SAMPLE:
            if not were_drawn_from(watch):
                raise
        else:
            if not were_drawn_from(watch):
                return found
        self._draws = True
        return None

    def _read_rest(self, batch: Announced, samples: dict[int, Any]) -> list[Any]:
        (leaf, _), *others = batch.groups
        if not others and offers(leaf, "_read_batch"):
            noted.failure, handled = None, sys.exc_info()[1]
            try:
                if whole := leaf._read_batch(batch.indices):
                    return whole  # type: ignore[no-any-return]
            except SampleError as error:
                raise sample_failure(error, "", handled, noted.failure)  # noqa: B904
        samples |= self._read_by_batch(batch, None, have_prefetch=True)
        return [
            samples[place] if place in samples else read_sample(leaf, index)
            for place, (leaf, index) in enumerate(zip(batch.leaves, batch.indices, strict=True))
        ]

    def _read_by_batch(
        self, batch: Announced, positions: Sequence[int] | None, *, have_prefetch: bool
    ) -> dict[int, Any]:
        """Use the leaves' own `__getitems__`, and return the samples by their places.

        A leaf without `prefetch` has no other way to be fast, so it is seeded by batch. The others
        are seeded by sample, and are read here only while nothing needs a seed.
        """
        samples: dict[int, Any] = {}
        for leaf, places in batch.groups:
            method = getattr(type(leaf), "__getitems__", None)
            if method not in (None, read_together) and offers(leaf, "prefetch") == have_prefetch:
                if positions:
                    self._seed_for(positions[places[0]], _SAMPLE)
                try:
                    with getitems_hidden(self._forwards_getitems):
                        found = leaf.__getitems__([batch.indices[place] for place in places])
                except Exception as error:
                    if isinstance(error, Error) and not isinstance(error, BAD_SAMPLE):
                        raise
                    continue  # read one by one, the bad sample is found and named
                if isinstance(found, Mapping) or len(found) != len(places):
                    raise ConfigError(
                        f"{type(leaf).__name__}.__getitems__ must return a sample for each index, "
                        "not a ready batch; collate in collate_fn"
                    )
                samples.update(zip(places, found, strict=True))
        return samples

    def _read_one(self, leaf: Any, index: int, position: int, bad: Reasons, place: int) -> Any:
        attempt = 0
        while True:
            self._seed_for(position, _SAMPLE)
            try:
                return read_sample(leaf, index)
            except BAD_SAMPLE as error:
                if not self._replace_bad or attempt == _MOST_REPLACEMENTS:
                    raise
                if not attempt:  # a bad replacement is counted where its own turn comes
                    bad[place] = str(error)
                    counts.replaced_samples += 1
            attempt += 1
            choice = derive((self._seed or 0) + _REPLACEMENT, position, attempt)
            if offers(self._dataset, "_replacement"):
                leaf, index = leaf._replacement(index, choice)
            else:
                leaf, index = self._dataset, choice % len(self._dataset)


def read_in_order(dataset: Any, batches: Iterable[IndexBatch] | None = None) -> Iterator[Any]:
    """A map-style dataset's `__iter__`, with reading ahead."""
    if batches is None:
        batches = InOrder(len(dataset)).batches(16, Ranks(0, 1), "exact")
    reader = SampleReader(dataset, None, 0, InOrder(0).reading, replace_bad=False)
    for samples, _ in reader.read_all(batches, samples_ahead(0)):
        yield from samples


def in_small_batches(
    size_of: Callable[[int], int], plan: Plan, positions: Iterable[NDArray[np.int64]]
) -> Iterator[IndexBatch]:
    """For streaming. A batch's upkeep costs as much as a GET, so small samples share it."""
    most, count = _SMALL_BATCH + -_SMALL_BATCH % plan.block_size, 0
    for some in positions:
        places, indices, first, weight = some.tolist(), plan.at(some), 0, 0
        for stop, index in enumerate(indices, start=1):
            weight += size_of(index)
            if not (count + stop) % most or weight >= _SMALL_BATCH_BYTES or stop == len(indices):
                yield IndexBatch(places[first:stop], indices[first:stop], count + stop)
                first, weight = stop, 0
        count += len(indices)


def read_sample(leaf: Any, index: int) -> Any:
    noted.failure, handled = None, sys.exc_info()[1]
    try:
        return leaf[index]
    except Exception as error:
        name = f"sample {index} of {type(leaf).__name__}"
        raise sample_failure(error, name, handled, noted.failure)  # noqa: B904
