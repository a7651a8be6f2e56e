"""Limits on the load on a store: requests in flight, backoff, and duplicate requests."""

from __future__ import annotations

import math
import os
import random
import resource

_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs by worker


class Window:
    """How many requests may be in flight.

    A throttled reply takes one away and eight good ones give one back, so the window settles just
    above what the store admits, and scattered throttling of under a ninth does not shrink it.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.size = float(most)

    def widen(self) -> None:
        if self.size < self._most:
            self.size += 1 / 8

    def narrow(self) -> None:
        self.size = max(1.0, self.size - 1 - 1 / 8)  # the reply itself has widened it

    def halve(self, in_flight: int) -> None:
        self.size = max(1.0, min(self.size, in_flight / 2))


class Duplicates:
    """When to ask again for something that is slow to come, within 3% extra requests."""

    _SHARE = 0.03
    _MOST_SAVED = 50.0
    _SAMPLE = 32

    def __init__(self) -> None:
        self.delay_s = math.inf
        self._credit = 0.0
        self._durations: list[float] = []

    def record(self, duration_s: float) -> None:
        durations = self._durations
        durations.append(duration_s)
        if len(durations) == self._SAMPLE:
            self._credit = min(self._MOST_SAVED, self._credit + self._SHARE * self._SAMPLE)
            measured = max(0.01, 2 * sorted(durations)[self._SAMPLE * 3 // 4])
            known = self.delay_s if self.delay_s < math.inf else measured
            self.delay_s = 0.75 * known + 0.25 * measured
            durations.clear()

    def spend(self) -> bool:
        if self._credit < 1:
            return False
        self._credit -= 1
        return True


def backoff_s(failures: int) -> float:
    """With 16 attempts this outlasts an outage of a minute."""
    return min(15.0, 0.05 * 2.0 ** min(failures - 1, 10)) * _jitter.uniform(0.5, 1.0)


def connections_allowed(in_use: int) -> int:
    """Half of the descriptors that are free or already ours; the program needs some too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return 1 << 16
    try:
        taken = len(os.listdir("/dev/fd"))
    except FileNotFoundError:
        taken = 64
    except OSError:
        taken = limit
    return max(1, (limit - taken + in_use) // 2)
