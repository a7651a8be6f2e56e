"""The lane of a mixture, which draws on the same lane of each source."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbucket._util.seeds import derive
from torchbucket.data.lanes._lane import Lane, Opening, Origin, Sample
from torchbucket.data.lanes._sources import open_lane
from torchbucket.data.order._shares import Shares

_AHEAD = 256  # sources that are worked out at once


def with_source(sample: Any, name: str) -> Any:
    if isinstance(sample, dict):
        return sample | {"source": name}
    return (*sample, name) if isinstance(sample, tuple) else (sample, name)


class _OfSource(Sample):
    """A sample with the name of its source, which `adds_source` puts into its value."""

    __slots__ = ("_adds_source", "_name", "_sample", "notes")

    def __init__(self, sample: Sample, name: str, adds_source: bool) -> None:
        self._sample, self._name, self._adds_source, self.notes = (
            sample,
            name,
            adds_source,
            sample.notes,
        )

    def make(self) -> Any:
        value = self._sample.make()
        return with_source(value, self._name) if self._adds_source else value

    def origins(self) -> list[Origin]:
        return [origin._replace(source=self._name) for origin in self._sample.origins()]

    def other(self) -> Sample:
        return _OfSource(self._sample.other(), self._name, self._adds_source)


class MixedLane:
    """Its place is how many samples it has given, and then the place in each source.

    Attributes:
        at: The sample of the outer lane for which it is being read, if there is one. That decides
            which weights hold.
    """

    def __init__(self, mixture: Any, opening: Opening, place: list[Any] | None) -> None:
        self._names, self._adds_source = list(mixture.datasets), mixture.with_source
        self._datasets, self._opening = list(mixture.datasets.values()), opening
        self._done, *self._places = place or [0, *[None] * len(self._names)]
        settings, lane = opening.settings, opening.number
        self._changes = [
            (int(settings.shape.given(start)[lane]), weights) for start, weights in settings.changes
        ]
        self.at: int | None = None
        self._known: tuple[int, int, list[int]] = -1, 0, []  # a change, a start, and the sources
        self._lanes: dict[int, Lane] = {}
        for source in dict.fromkeys(self._sources(1)):
            self._lane(source)

    def take(self, count: int) -> list[Sample]:
        sources: list[int] = []
        while (lacking := count - len(sources)) > 0:
            sources += (more := self._sources(lacking))
            self._done += len(more)
        lanes = {source: (self._lane(source), n) for source, n in Counter(sources).items()}
        taken = {source: iter(lane.take(n)) for source, (lane, n) in lanes.items()}
        return [_OfSource(next(taken[n]), self._names[n], self._adds_source) for n in sources]

    def place(self) -> list[Any]:
        places = enumerate(self._places)
        return [self._done, *(self._lanes[n].place() if n in self._lanes else p for n, p in places)]

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()

    def _lane(self, source: int) -> Lane:
        if source not in self._lanes:
            settings, name = self._opening.settings, self._names[source].encode(errors="replace")
            own = settings._replace(seed=derive(settings.seed, zlib.crc32(name)))
            opening = self._opening._replace(settings=own)
            self._lanes[source] = open_lane(self._datasets[source], opening, self._places[source])
        return self._lanes[source]

    def _sources(self, most: int) -> Sequence[int]:
        """Those of the next samples, as far as one set of weights holds."""
        now, done = self._done if self.at is None else self.at, self._done
        change = sum(start <= now for start, _ in self._changes) - 1
        if self.at is None and change + 1 < len(self._changes):
            most = min(most, self._changes[change + 1][0] - done)
        known, start, sources = self._known
        if known != change or not start <= done < start + len(sources):
            shares = Shares(self._changes[change][1], self._opening.number)
            start, sources = done, shares.at(np.arange(done, done + _AHEAD))[0].tolist()
            self._known = change, start, sources
        return sources[done - start : done - start + most]
