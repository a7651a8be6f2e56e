"""`Lane`: a series of samples that is read in order, and can be opened again at any `place`.

What a lane gives follows from its `Settings` and its number alone.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from torchbucket._counters import is_first_notice
from torchbucket._counters import local as counts
from torchbucket.data.order._lanes import Shape
from torchbucket.data.order._through_lanes import Settings
from torchbucket.data.order._windows import power_of_two

T = TypeVar("T")

_PACKING_GROUPS, _PACKING_WIDTH = 4, 8
_TOKENS_A_LANE = 1 << 14  # in a step; about what one accelerator takes


@dataclass
class Notes:
    """What is to be reported once a sample is used.

    Attributes:
        counts: By the names of `Counters`.
        bad: What was wrong with each sample that was replaced or left out for it.
    """

    counts: Counter[str] = field(default_factory=Counter)
    bad: list[str] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable[Notes | None]) -> Notes:
        whole = cls()
        for part in filter(None, parts):
            whole.counts.update(part.counts)
            whole.bad += part.bad
        return whole

    def count(self) -> None:
        """Add them to the process's counters."""
        for name, count in self.counts.items():
            setattr(counts, name, getattr(counts, name) + count)
        if self.counts["cut_examples"] and is_first_notice("cut examples"):
            warnings.warn(
                "an example is longer than a sequence, and its end is cut off. Raise `length`, or "
                "see how many are cut in tb.counters().cut_examples and cut_tokens",
                stacklevel=5,
            )


class Origin(NamedTuple):
    """A document. `name` is its object and its row. Of a packed one, `tokens` are in the sample."""

    source: str
    name: str
    tokens: int = 0
    text: str = ""


class Sample:
    """One that is not made yet, since many are only passed over, and some are made twice."""

    __slots__ = ()
    notes: Notes | None = None
    held_bytes = 0

    def make(self) -> Any:
        raise NotImplementedError

    def origins(self) -> list[Origin]:
        raise NotImplementedError

    def other(self) -> Sample:
        """One to replace it with, if it is bad."""
        return self

    def portable(self) -> Any:
        """Plain data for its dataset's `_from_portable`, if it is slow to reach in its lane."""
        return None


class Lane(Protocol):
    def take(self, count: int) -> Sequence[Sample]:
        """Fewer only at its end."""

    def place(self) -> Any:
        """Small plain data, which is never changed afterwards."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Shared:
    """What the lanes that one reader has open have in common."""

    replace_bad: bool
    closing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _values: dict[object, Any] = field(default_factory=dict)

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = make()
        return self._values[key]  # type: ignore[no-any-return]


class Opening(NamedTuple):
    """`is_for_packing` asks for small windows, since documents are then taken slowly."""

    settings: Settings
    number: int
    shared: Shared
    is_for_packing: bool = False


def staggered(size: int, opening: Opening) -> int:
    """For a lane's first window, so that the lanes do not all need their next at the same step."""
    lanes = opening.settings.shape.lanes
    return max(1, size * (1 + opening.number * 5 % lanes) // lanes)


class Fit(NamedTuple):
    """How many lanes suit a dataset.

    Attributes:
        useful: Beyond these, lanes would be too short.
        most: Beyond these, the same files would be read too often.
        length: The tokens of a sample, if it is packed.
        even: Beyond these, lanes differ much in length. Endless ones then repeat some samples
            before others have come once.
    """

    useful: float
    most: float
    length: int = 0
    even: float = math.inf

    @classmethod
    def of_all(cls, fits: Sequence[Fit]) -> Fit:
        """For endless lanes that draw on all of them."""
        useful, most, lengths, even = zip(*fits, strict=True)
        return cls(max(map(min, useful, even)), min(most), max(lengths))

    def shape(self, batch_size: int, width: int | None) -> Shape:
        lanes = power_of_two(min(self.useful, self.most))
        if not self.length:
            return Shape.choose(lanes, batch_size, width)
        # Readers of one lane would all tokenize it. A larger step is a sign of more ranks.
        wanted = max(_PACKING_WIDTH, power_of_two(batch_size * self.length / _TOKENS_A_LANE))
        groups = min(lanes, _PACKING_GROUPS)
        return Shape(groups, min(width or min(wanted, lanes // groups), batch_size), batch_size)
