"""Which task and which batch each step of a run gets."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchbucket._errors import ConfigError, require_at_least
from torchbucket._util.collectives import RankGroup
from torchbucket.data import Cursor, with_length
from torchbucket.train._task import SPLITS, Task
from torchbucket.train._task_schedule import TaskSchedule
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.feeding._feeds import Reading

_TOKENS_A_WAYPOINT, _FEWEST_STEPS_A_WAYPOINT = 1 << 23, 16


def with_lengths(task: Task, *, is_in_steps: bool, max_bad_samples: int) -> Task:
    """Packs and unindexed files are gone through first, unless they are trained on by steps."""
    found = {
        split: with_length(
            getattr(task, split),
            is_exact=not (is_in_steps and split == "train" and not task.block_size),
            max_bad_samples=max_bad_samples,
        )
        for split in SPLITS
    }
    changed = {split: data for split, data in found.items() if data is not getattr(task, split)}
    return dataclasses.replace(task, **changed) if changed else task


class Feeding:
    """
    Attributes:
        skips: For each range of steps whose data is passed over, its first and its last.
        waypoint_steps: How often to note the feeds' places, so that any step's data is soon found.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        reading: Reading,
        *,
        seed: int,
        tau: float,
        skip_steps: Iterable[Sequence[int]],
    ) -> None:
        self.tasks, self.skips = tasks, _ranges(skip_steps)
        self.feeds = {task.name: reading.for_task(task, seed) for task in tasks}
        self.lengths = [feed.length for feed in self.feeds.values()]
        self._schedule = TaskSchedule(self.lengths, tau, seed)
        self._skipped_at = -1
        tokens = [
            max(1, f.tokens_a_sample) * reading.batch_size
            for f in self.feeds.values()
            if f.has_lanes
        ]
        self.waypoint_steps = (
            max(_FEWEST_STEPS_A_WAYPOINT, min(_TOKENS_A_WAYPOINT // max(tokens), 1024))
            if tokens
            else math.inf
        )

    def at(self, done: int) -> tuple[Task, Feed]:
        """For the step after `done` steps. The feed is still to be advanced."""
        if done + 1 in self.skips and done != self._skipped_at:
            for step in range(done, self.skips[done + 1]):
                self.feeds[self._task_at(step).name].pass_over()
            self._skipped_at = done  # a step that fails may be tried again
        return (task := self._task_at(done)), self.feeds[task.name]

    def skips_within(self, done: int) -> list[list[int]]:
        """Those that the first `done` steps have been through."""
        return [[first, last] for first, last in self.skips.items() if first <= done]

    def places(self) -> dict[str, Any]:
        """One rank can ask for these by itself."""
        return {
            "feeds": {name: tuple(feed.cursor[:2]) for name, feed in self.feeds.items()},
            "orders": {name: feed.order() for name, feed in self.feeds.items()},
        }

    def bad_samples(self, ranks: RankGroup) -> dict[str, list[int]]:
        """Of each rank. Every rank must call this."""
        counts = ranks.each(lambda: {name: f.cursor.bad_samples for name, f in self.feeds.items()})
        return {name: [count[name] for count in counts] for name in self.feeds}

    def place(
        self, saved: Mapping[str, Any], ranks: RankGroup, changed: Iterable[str] = ()
    ) -> None:
        """With another number of ranks, each gets an even share of the bad samples so far."""
        self._skipped_at = -1
        for name, feed in self.feeds.items():
            counts = saved.get("bad_samples", {}).get(name, ())
            share = len(range(ranks.rank, sum(counts), ranks.size))
            own = counts[ranks.rank] if len(counts) == ranks.size else share
            epoch, position = saved["feeds"].get(name, (0, 0))
            # A state without orders is from when all shuffles were full.
            order = saved["orders"].get(name) if "orders" in saved else "shuffled"
            order = order if isinstance(order, dict) else {"order": order}
            is_other = {"seed", f"tasks.{name}.train", f"tasks.{name}.tokenizer"} & set(changed)
            if name not in saved["feeds"] or (is_other and feed.starts_over(name)):
                feed.place(Cursor())
            else:
                feed.follow(order, cursor := Cursor(epoch, position, own))
                feed.place(cursor)

    def _task_at(self, done: int) -> Task:
        return self.tasks[self._schedule.task_at(done)]


def _ranges(skip_steps: Iterable[Sequence[int]]) -> dict[int, int]:
    ranges: dict[int, int] = {}
    for pair in skip_steps:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] in ranges:
            raise ConfigError(
                f"skip_steps must be pairs of a first and a last step, such as [[120, 150]], each "
                f"with another first; not {pair!r}"
            )
        require_at_least(1, **{"the first of skip_steps": pair[0]})
        require_at_least(pair[0], **{"the last of skip_steps": pair[1]})
        ranges[int(pair[0])] = int(pair[1])
    return dict(sorted(ranges.items()))
