"""A dry run: read every sample of every split, and tell what is there."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchbucket._util.progress import Progress
from torchbucket.checkpoint import Snapshots
from torchbucket.data import BAD_SAMPLE, has_lanes, prefetch, read_sample, readable, resolve
from torchbucket.train._evaluation import score
from torchbucket.train._task import Task, is_loader
from torchbucket.train.feeding._feeds import Reading
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import Optimization
from torchbucket.train.step._parallel import Replica
from torchbucket.train.step._step import Stepper

_MOST_NAMED = 20  # bad samples, and labels
_MOST_ENDLESS_STEPS = 100


@dataclass
class SplitReport:
    """One entry of `CheckReport.splits`."""

    samples: int = 0
    bad: int = 0
    problems: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


@dataclass
class CheckReport:
    """What `Executor.check` found. It prints as text.

    Attributes:
        splits: What each split holds, under names such as "train/pos". An entry has the counts
            `samples` and `bad`, the first 20 errors as `problems`, and `labels`, which counts the
            samples of each class.
        losses: By task, the loss of the step that was tried.
    """

    splits: dict[str, SplitReport] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)

    @property
    def is_clean(self) -> bool:
        """Whether every sample could be read."""
        return not any(split.bad for split in self.splits.values())

    def __str__(self) -> str:
        lines = []
        for name, split in self.splits.items():
            lines.append(f"{name}: {split.samples:,} samples, {split.bad:,} bad")
            if counts := [f"{label} {count:,}" for label, count in split.labels.items()]:
                more = f" and {len(counts) - _MOST_NAMED:,} more" * (len(counts) > _MOST_NAMED)
                lines.append(f"  labels: {', '.join(counts[:_MOST_NAMED])}{more}")
            lines += [f"  bad: {problem}" for problem in split.problems]
        lines += [
            f"{name}: one step ran, with loss {loss:.4f}" for name, loss in self.losses.items()
        ]
        return "\n".join(lines)


def read_split(task: Task, split: str, reading: Reading) -> SplitReport:
    """Of a user's own loader, only the samples are counted. Of endless data, the first are read."""
    data, name, ranks = getattr(task, split), f"{split}/{task.name}", reading.ranks
    if has_lanes(data):
        return _read_start(data, name, reading)
    own, counts, data = SplitReport(), Counter[int](), readable(data)
    probed = data if is_loader(data) else _Probe(data, len(task.classes or ()))
    feed = replace(reading, micro_batch_size=None, card=None).feed(probed, list, name)

    def read() -> tuple[SplitReport, Counter[int]]:
        with contextlib.closing(feed), Progress(f"Reading {name}", total=feed.length) as bar:
            for _ in range(feed.length):
                for piece in feed.take().pieces:
                    own.samples += piece.size
                    for labels, problem in () if is_loader(data) else piece.data:
                        counts.update(labels)
                        own.bad += bool(problem)
                        own.problems += [problem] * (bool(problem) and own.bad <= _MOST_NAMED)
                feed.advance()
                bar.advance()
        return own, counts

    reports, counters = zip(*ranks.each(read), strict=True)
    total = sum(counters, Counter[int]())
    return SplitReport(
        sum(report.samples for report in reports),
        sum(report.bad for report in reports),
        [problem for report in reports for problem in report.problems][:_MOST_NAMED],
        {label: total[n] for n, label in enumerate(task.classes or ())} if total else {},
    )


def _read_start(data: Any, name: str, reading: Reading) -> SplitReport:
    feed = replace(reading, shuffle=True, max_bad_samples=1 << 30).feed(data, list, name)

    def read() -> tuple[int, list[str]]:
        with contextlib.closing(feed), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            samples = 0
            for _ in range(min(feed.length, _MOST_ENDLESS_STEPS)):
                samples += sum(piece.size for piece in feed.take().pieces)
                feed.advance()
        texts = (str(each.message).partition("replaced a bad sample: ") for each in caught)
        return samples, [reason for *_, reason in texts if reason]

    counts, reasons = zip(*reading.ranks.each(read), strict=True)
    problems = [problem for own in reasons for problem in own]
    return SplitReport(sum(counts), len(problems), problems[:_MOST_NAMED])


def try_one_step(task: Task, reading: Reading, passes: Passes, stepper: Stepper) -> float:
    """Take a step on the first batch, and score that batch. Returns the step's loss."""
    passes.replica.model.train()
    passes.replica.watch_gradients()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "replaced a bad sample")  # the report names them
        with contextlib.closing(reading.for_task(task, 0)) as feed:
            loss = float(stepper.step(task, feed, 0, 0.5).loss)
        feed.length = 1
        warnings.simplefilter("ignore")  # a metric may grumble at so few samples
        score(passes, task, feed)
    return loss


@contextlib.contextmanager
def restoring_weights(replica: Replica, optimization: Optimization) -> Iterator[None]:
    """Leave the weights and the optimizer as they were found."""
    weights, (moments, rest) = Snapshots(may_share=False).take(
        (replica.model.state_dict(), optimization.state_dicts())
    )
    try:
        yield
    finally:
        optimization.optimizer.zero_grad(set_to_none=True)
        replica.load_weights(weights)
        optimization.load(moments, rest, 0, [])


class _Probe:
    """A dataset of (labels, what is wrong) for each sample of another."""

    def __init__(self, dataset: Any, classes: int) -> None:
        self._dataset, self._classes = dataset, classes

    def __len__(self) -> int:
        return len(self._dataset)

    def prefetch(self, indices: Iterable[int]) -> None:
        prefetch(self._dataset, indices)

    def __getitem__(self, index: int) -> tuple[list[int], str]:
        try:
            labels = _labels_of(read_sample(*resolve(self._dataset, index)), self._classes)
        except BAD_SAMPLE as error:
            return [], str(error)
        if max(labels, default=0) >= self._classes > 0:
            return [], f"sample {index} has the label {max(labels)}, of {self._classes} classes"
        return labels, ""


def _labels_of(sample: Any, classes: int) -> list[int]:
    """The whole numbers in a sample's last field, or in its field "label" or "labels"."""
    if isinstance(sample, Mapping):
        value = sample.get("label", sample.get("labels"))
    else:
        value = sample[-1] if isinstance(sample, list | tuple) and len(sample) > 1 else None
    if not classes or getattr(value, "ndim", 0) > 1:
        return []
    value = value.tolist() if hasattr(value, "tolist") else value
    return [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]
