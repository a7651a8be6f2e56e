"""Which task each step trains."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from torchbucket._util.seeds import derive

_STREAM = 0x7A5C  # keeps these draws apart from others made from the same seed and step


class TaskSchedule:
    """Draws tasks in proportion to `length ** tau`, as a function of (seed, step)."""

    def __init__(self, lengths: Sequence[int], tau: float, seed: int) -> None:
        self._ends = list(accumulate((length / max(lengths)) ** tau for length in lengths))
        self._seed = seed

    def task_at(self, step: int) -> int:
        uniform = (derive(self._seed, _STREAM, step) >> 11) / (1 << 53)
        return bisect_right(self._ends, uniform * self._ends[-1], hi=len(self._ends) - 1)
