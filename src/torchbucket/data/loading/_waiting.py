"""Saying, once, why a loop waits for its batches and what to change.

The store is told from the processor by `store_wait_s`. So every wait for a sample's bytes must go
through `wait_for_store`, or it is taken for decoding.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torchbucket._counters import counters, is_first_notice
from torchbucket._counters import local as counts
from torchbucket._util.progress import format_bytes, say
from torchbucket.data.loading._workers import usable_cores

T = TypeVar("T")

_WATCHED_S, _FEWEST_BATCHES = 30.0, 10
_TOO_MUCH = 0.25  # of the loop's time
_SMALL_REQUEST = 32 << 10


def wait_for_store(wait: Callable[..., T], *arguments: Any) -> T:
    """Call `wait`, and add the time that it takes to `store_wait_s`."""
    started_at = time.perf_counter()
    try:
        return wait(*arguments)
    finally:
        counts.store_wait_s += time.perf_counter() - started_at


class Stretch(NamedTuple):
    """What happened in `total_s` of a loop."""

    total_s: float
    waited_s: float
    starting_s: float  # of that wait, the part for the first batch of each epoch
    store_s: float  # summed over the loop's readers
    requests: int
    bytes_received: int


class WaitWatch:
    """Judges one stretch of a loader's loops after another, until one has waited too much.

    Attributes:
        most_workers: How many workers the data can keep busy.
        is_on: Whether it still has something to say.
    """

    def __init__(self, num_workers: int, *, are_persistent: bool) -> None:
        self._workers, self._are_persistent = num_workers, are_persistent
        self.most_workers, self.is_on = math.inf, True
        self._begin_stretch()

    def add(self, waited_s: float, worked_s: float | None) -> None:
        """Note the wait for a batch, and the work on the one before it if the loop has had one."""
        if not self.is_on:
            return
        self._batches += 1
        if self._batches == 1:  # left out, since a loader's very first is slow only once
            self._before = counters()
            return
        self._total_s += waited_s + (worked_s or 0)
        self._waited_s += waited_s
        if worked_s is None:
            self._starting_s += waited_s
        if self._total_s >= _WATCHED_S and self._batches > _FEWEST_BATCHES:
            self._judge_stretch()
            self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._batches = 0
        self._total_s = self._waited_s = self._starting_s = 0.0

    def _judge_stretch(self) -> None:
        done = counters() - self._before
        times = self._total_s, self._waited_s, self._starting_s, done.store_wait_s
        text = advice(
            Stretch(*times, done.requests, done.bytes_received),
            self._workers,
            _cores_of_rank(),
            most_workers=self.most_workers,
            are_persistent=self._are_persistent,
        )
        self.is_on = not text
        if text and os.environ.get("LOCAL_RANK", "0") == "0" and is_first_notice("waiting"):
            say(text)


def advice(
    stretch: Stretch,
    workers: int,
    cores: int,
    *,
    most_workers: float = math.inf,
    are_persistent: bool = False,
) -> str:
    """Nothing if the loop waits little. `cores` is this rank's share of the machine."""
    total_s, waited_s = stretch.total_s, stretch.waited_s
    if waited_s < _TOO_MUCH * total_s:
        return ""
    told = f"This loop waits for data {waited_s / total_s:.0%} of the time. The limit is"
    if workers and stretch.starting_s > waited_s / 2:
        remedy = "Make" if are_persistent else "Pass persistent_workers=True, or make"
        return f"{told} the start of each epoch. {remedy} the epochs longer"
    # While the loop waits, every worker that has a share of the data is reading.
    reading_s = min(workers, most_workers) * total_s if workers else waited_s
    if stretch.requests and stretch.store_s > reading_s / 2:
        return f"{told} the store, {_about_the_store(stretch)}"
    room = cores if cores == 2 else cores - 1  # one for the loop, unless that is half of them
    enough = 2 * reading_s / max(total_s - waited_s, 1e-6)  # twice what would just keep up
    if (best := math.ceil(min(room, enough, most_workers))) > workers:
        return f"{told} too few workers: with {cores} cores, set num_workers={best}"
    if room > workers:
        return (
            f"{told} decoding or tokenizing, and this data can keep only {best} of the workers "
            "busy. Do less in the transform, index compressed files with manifest=, or tokenize "
            "beforehand"
        )
    return (
        f"{told} decoding, and no core is free for more workers. Cache the decoded samples, use "
        "tb.ImageDecoder for photographs, or do less in the transform"
    )


def _about_the_store(stretch: Stretch) -> str:
    remedy = "Keep the data on this machine with a cache, or use a bucket in its region"
    if stretch.bytes_received < _SMALL_REQUEST * stretch.requests:
        remedy = (
            "The requests are small; raise max_requests in tb.StoreConfig, use a cache, or read "
            "archives with block_size"
        )
    return (
        f"which gives {format_bytes(stretch.bytes_received / stretch.total_s)} in "
        f"{stretch.requests / stretch.total_s:,.0f} requests a second. {remedy}. `torchbucket "
        "doctor` measures what it can give"
    )


def _cores_of_rank() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1))
