"""Marks: the places at which lanes can be opened, without reading them from their start.

A mark is a fact about the data, and only a short cut. The position alone says which samples come
next, so an old or a missing mark costs time and changes nothing else.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

_GENERATIONS = 4  # frameworks save a position that lies a batch or two behind the loader


class Mark(NamedTuple):
    """`place` is plain data, with which `lane` goes on after its first `done` samples."""

    lane: int
    done: int
    place: Any


class Marks:
    """The marks that one process knows.

    Attributes:
        ends: How many samples each lane has, once they have been counted.
    """

    def __init__(self, marks: Iterable[Any] = (), ends: list[int] | None = None) -> None:
        self.ends = ends
        self._given = [Mark(*mark) for mark in marks]
        self._recent: dict[int, deque[Mark]] = {}

    def note(self, slot: int, mark: Mark) -> None:
        """`slot` is the place in a round that the mark comes from."""
        self._recent.setdefault(slot, deque(maxlen=_GENERATIONS)).append(mark)

    def add(self, marks: Iterable[Any]) -> None:
        self._given += [Mark(*mark) for mark in marks]

    def recent(self) -> list[Mark]:
        return [mark for marks in self._recent.values() for mark in marks]

    def all(self) -> list[Mark]:
        return [*self._given, *self.recent()]

    def nearest(self, wanted: Iterable[tuple[int, int]], more: Iterable[Any] = ()) -> list[Mark]:
        """For each lane and sample, the last mark that is not beyond it."""
        by_lane = defaultdict(list)
        for mark in (*self.all(), *(Mark(*mark) for mark in more)):
            by_lane[mark.lane].append(mark)
        found = {}
        for lane, done in wanted:
            if usable := [mark for mark in by_lane[lane] if mark.done <= done]:
                best = max(usable, key=lambda mark: mark.done)
                found[best[:2]] = best
        return [found[key] for key in sorted(found)]
