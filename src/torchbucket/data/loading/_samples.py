"""Reading batches of samples: ahead of time, seeded by position, and bad ones replaced."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import TensorDataset, get_worker_info

from torchbucket._counters import local as counts
from torchbucket._errors import ConfigError, Error
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import derive, generators_restored, seed_generators, were_drawn_from
from torchbucket.data.loading._bad_samples import BAD_SAMPLE, noted, sample_failure
from torchbucket.data.loading._read_ahead import (
    Announced,
    ReadAhead,
    by_leaf,
    offers,
    samples_ahead,
)
from torchbucket.data.loading._workers import settle_worker
from torchbucket.data.order._plans import IndexBatch, InOrder

Reasons = dict[int, str]  # why samples were replaced, by their place in the batch

_SAMPLE, _COLLATE, _REPLACEMENT, _WATCH = range(4)
_MOST_REPLACEMENTS = 32  # in a row, for one sample


class SampleReader:
    """One process's reading of one pass over a dataset. With `seed=None` nothing is seeded.

    Seeding costs more than many a sample. So if none in the first batch draws a random number,
    later batches go without, and are only checked at their end. One that has drawn after all is
    read again, seeded like all that follow. The samples are the same either way.
    """

    def __init__(
        self, dataset: Any, seed: int | None, epoch: int, *, replace_bad: bool, restore: bool = True
    ) -> None:
        self._dataset, self._replace_bad = dataset, replace_bad
        self._seed = None if seed is None else derive(seed, epoch)
        # A worker's generators are nobody else's, and saving them is slow.
        self._restore = restore and seed is not None and get_worker_info() is None
        self._draws: bool | None = replace_bad or seed is None or None  # None: not known yet
        self._read_ahead = ReadAhead()
        self._announced: dict[int, Announced] = {}
        settle_worker()

    def announce(self, batch: IndexBatch) -> None:
        if batch.next_position not in self._announced:
            announced = self._read_ahead.announce(self._dataset, batch.indices)
            self._announced[batch.next_position] = announced

    def read(self, batch: IndexBatch, collate: Callable[[list[Any]], Any]) -> tuple[Any, Reasons]:
        """Return the collated batch, and what was wrong with each sample that was replaced."""
        self.announce(batch)
        bad: Reasons = {}
        with (
            generators_restored() if self._restore else contextlib.nullcontext(),
            self._announced.pop(batch.next_position) as resolved,
        ):
            samples = self._read_natively(batch, resolved)
            places = [place for place in range(len(resolved)) if place not in samples]
            if self._draws is False:
                samples |= self._read_unseeded(resolved, places)
            else:
                for place in places:
                    position = batch.positions[place]
                    samples[place] = self._read_one(*resolved[place], position, bad, place)
                    self._draws = self._draws or were_drawn_from(self._seed_at(position, _SAMPLE))
            if len(samples) == len(resolved):
                self._seed_for(batch.positions[0], _COLLATE)
                return collate([samples[place] for place in range(len(resolved))]), bad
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

    def _read_unseeded(self, resolved: list[tuple[Any, int]], places: list[int]) -> dict[int, Any]:
        """Returns nothing if any sample drew a random number."""
        if type(self._dataset) in (list, TensorDataset):  # these cannot
            return {place: read_sample(*resolved[place]) for place in places}
        seed_generators(watch := self._seed_at(0, _WATCH))
        try:
            samples = {place: read_sample(*resolved[place]) for place in places}
        except BAD_SAMPLE:
            if not were_drawn_from(watch):
                raise
        else:
            if not were_drawn_from(watch):
                return samples
        self._draws = True
        return {}

    def _read_natively(self, batch: IndexBatch, resolved: list[tuple[Any, int]]) -> dict[int, Any]:
        """Use the `__getitems__` of leaves that have no other way to read many samples fast."""
        samples: dict[int, Any] = {}
        for leaf, places in by_leaf(resolved):
            if offers(leaf, "__getitems__") and not offers(leaf, "prefetch"):
                self._seed_for(batch.positions[places[0]], _SAMPLE)
                try:
                    found = leaf.__getitems__([resolved[place][1] for place in places])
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
            leaf, index = self._dataset, choice % len(self._dataset)


def read_in_order(dataset: Any, batches: Iterable[IndexBatch] | None = None) -> Iterator[Any]:
    """A map-style dataset's `__iter__`, with reading ahead."""
    if batches is None:
        batches = InOrder(len(dataset)).batches(16, Ranks(0, 1), "exact")
    reader = SampleReader(dataset, None, 0, replace_bad=False)
    for samples, _ in reader.read_all(batches, samples_ahead(0)):
        yield from samples


def read_sample(leaf: Any, index: int) -> Any:
    noted.failure = None
    try:
        return leaf[index]
    except Exception as error:
        raise sample_failure(error, f"sample {index} of {type(leaf).__name__}", noted.failure)  # noqa: B904
