"""Keeping a run's validation data apart from all that it has trained on, as its data changes."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import count_of, say
from torchbucket.data import parts_in, redraw_by_position, was_redrawn
from torchbucket.storage import StoreConfig
from torchbucket.train._task import SPLITS, Task, is_loader
from torchbucket.train.feeding._feeds import identify
from torchbucket.train.feeding._sample_record import Entry, SampleRecord, Samples


class RunSplits:
    """Compares the tasks' data with the output's record. Only `follow_run` is for every rank."""

    def __init__(
        self, tasks: Sequence[Task], output: str, config: StoreConfig | None, trust: bool
    ) -> None:
        self._tasks, self._output, self._config, self._trust = tasks, output, config, trust

    @cached_property
    def record(self) -> SampleRecord:
        return SampleRecord.read(self._output, self._config, self._trust)

    def forget(self) -> None:
        """Read the record again at its next use, since another job may have added to it."""
        self.__dict__.pop("record", None)

    def follow_run(self) -> None:
        """If the run was started with a split by position, give the tasks' parts that split."""
        for dataset in self._datasets():
            if parts_in(dataset) and self.record.by_position:
                redraw_by_position(dataset)

    def require_apart(self, tasks: Sequence[Task]) -> None:
        """Refuse validation samples that are in `train` now, or that the run has trained on.

        Raises:
            ConfigError: `valid` overlaps `train`.
            DataError: It overlaps the run's earlier training data, or that cannot be known.
        """
        for task in tasks:
            if task.valid is None or self._is_recorded(task):
                continue
            train, valid = Samples.of_both(task.train, task.valid)
            if valid.may_share(train) and (found := _among(valid, train.digests(), train.roots)):
                raise ConfigError(
                    f"tasks.{task.name}.valid overlaps its training data in {found}, so its scores "
                    "would be too good. Split the data, or leave valid out and score the split "
                    '"train"'
                )
            names = {other.name for other in self._tasks} - {task.name}  # it may be renamed
            for entry in self.record.entries:
                if entry.split == "train" and entry.task not in names:
                    self._require_untrained(task, train, valid, entry)

    def check_for_scoring(self, tasks: Sequence[Task]) -> None:
        """`require_apart`, and say where the data is not that of the run's own scores."""
        self.forget()
        self.require_apart(tasks)
        for name in {task.name for task in tasks}.intersection(self.rescored_tasks()):
            change = self.change_in(f"tasks.{name}.valid")
            say(f"The validation data of {name} has changed since training ({change})")

    def change_in(self, name: str) -> str:
        """How "tasks.pos.train" differs from what the run last used: "2 added, 0 removed"."""
        task_name, _, split = name.removeprefix("tasks.").rpartition(".")
        task = next(task for task in self._tasks if task.name == task_name)
        entries, data = self.record.of(task.name, split), getattr(task, split)
        if not entries or entries[-1].fingerprint == _fingerprint(data):
            return "since this checkpoint"
        samples = Samples.of_both(task.train, task.valid)[split == "valid"]
        _, _, fingerprint, roots, digests = entries[-1]
        if digests is None or not len(digests):
            if " of " in fingerprint:  # all that is known of the data, as in "list of 80"
                return f"it was {fingerprint}, and is {identify(data)}"
            return "which of its samples differ is not on record"
        found = samples.found_in(digests, roots, samples.roots)
        added = int((~found).sum())
        removed = max(0, len(digests) - len(samples.digests()) + added)
        if added or removed:
            return f"{added:,} added, {removed:,} removed"
        return "the same samples by name, but with other sizes, labels or order"

    def valid_fingerprints(self) -> dict[str, str]:
        return {
            task.name: _fingerprint(task.valid) for task in self._tasks if task.valid is not None
        }

    def rescored_tasks(self) -> list[str]:
        """Those whose validation data is not what the checkpoints' scores are from."""
        then = self.record.scored_on
        return [
            name for name, now in self.valid_fingerprints().items() if then.get(name, now) != now
        ]

    def write(self, scored_on: dict[str, str]) -> None:
        """Add today's data to the record."""
        record, before = self.record, (list(map(id, self.record.entries)), self.record.scored_on)
        for task in self._tasks:
            both = Samples.of_both(task.train, task.valid)
            for split, samples in zip(("train", "valid"), both, strict=True):
                if (data := getattr(task, split)) is None:
                    continue
                key, last = (task.name, split, _fingerprint(data)), record.of(task.name, split)[-1:]
                if not last or last[0][:3] != key or last[0].digests is None:
                    # Old validation data binds nothing, and old training data does for good.
                    stale = key[:2] if split == "valid" else key
                    record.entries = [e for e in record.entries if e[: len(stale)] != stale]
                    record.entries.append(Entry(*key, samples.roots, samples.digests()))
        record.scored_on = scored_on
        record.by_position = any(map(was_redrawn, self._datasets()))
        if record.seed is not None or before != (list(map(id, record.entries)), scored_on):
            record.write(self._output, self._config)
            record.seed = None

    def _datasets(self) -> list[Any]:
        found = [getattr(task, split) for task in self._tasks for split in SPLITS]
        return [data.dataset if is_loader(data) else data for data in found if data is not None]

    def _is_recorded(self, task: Task) -> bool:
        """Then it was checked when it was recorded. Data without names never is."""
        lasts = [(self.record.of(task.name, s)[-1:], getattr(task, s)) for s in ("train", "valid")]
        return all(
            last and last[0].fingerprint == _fingerprint(data) and _has_names(last[0])
            for last, data in lasts
        )

    def _require_untrained(self, task: Task, train: Samples, valid: Samples, entry: Entry) -> None:
        if entry.digests is not None:
            if found := _among(valid, entry.digests, entry.roots, train.roots):
                raise DataError(
                    f"tasks.{task.name}.valid has {found} that the run in {self._output} has "
                    "trained on. Split the data as that run did, or choose another output"
                )
        elif valid.may_share(train) and entry.fingerprint != identify(task.train):
            known = [each.fingerprint for each in self.record.of(task.name, "valid")]
            if identify(task.valid) not in known:
                raise DataError(
                    f"the data of tasks.{task.name} is not what the run in {self._output} split, "
                    "and that run has no record of its samples, so some that it trained on may be "
                    "in valid. Put the data back and train once, which makes the record; or give "
                    "separate validation data"
                )


def _fingerprint(data: Any) -> str:
    """A checkpoint's, which leaves out a sampler's choice of indices, and then that choice."""
    indices = getattr(getattr(data, "sampler", None), "indices", None) if is_loader(data) else None
    if indices is None:
        return identify(data)
    return f"{zlib.crc32(np.asarray(indices, '<i8').tobytes()):08x} {identify(data)}"


def _has_names(entry: Entry) -> bool:
    return entry.digests is not None and len(entry.digests) > 0


def _among(samples: Samples, digests: np.ndarray, *root_lists: Sequence[str]) -> str:
    """For a message: how many of the samples are in `digests`, and one of them; or nothing."""
    found = samples.found_in(digests, *root_lists)
    if not found.any():
        return ""
    name = next(name for name, is_found in zip(samples.names(), found, strict=True) if is_found)
    example = f"number {name.partition('/')[2]}" if name.startswith("#") else name[:200]
    return f"{count_of(int(found.sum()), 'sample')} (such as {example})"
