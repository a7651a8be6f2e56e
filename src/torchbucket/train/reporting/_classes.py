"""A classifier's scores. All follow from counts, so they are the same on any number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchbucket._errors import ConfigError
from torchbucket.train._task import Task
from torchbucket.train.reporting._metrics import Counts

MOST_CLASSES_IN_DETAIL = 1000

Confusion = dict[str, Any]  # "classes", and "counts" with a row for each true class


def class_metrics(classes: Sequence[str], *, multi_label: bool = False) -> dict[str, Counts]:
    """A classifier's usual scores, as the `metrics` of a `Task`.

    They are "accuracy", "macro_f1" and "top5". Up to 1,000 classes, there are also scores such as
    "precision/daisy" and "recall/daisy", and the confusion matrix. The task's `metric_inputs` must
    give the logits and the labels.

    Args:
        classes: Their names, in label order.
        multi_label: A sample's labels are a 0 or 1 for each class, and a logit above 0 predicts
            that class. "accuracy" then needs all of them right, "micro_f1" takes the place of
            "top5", and there is no confusion matrix.

    Returns:
        The metrics by name. They equal scikit-learn's, and a class that no sample has gets no
            recall.
    """
    names = list(map(str, classes))
    counted = partial(_ByClass, len(names), multi_label)
    metrics: dict[str, Counts] = {
        "accuracy": _Right(1, multi_label),
        "macro_f1": counted(_macro_f1),
    }
    metrics |= {"micro_f1": counted(_micro_f1)} if multi_label else {"top5": _Right(5, False)}
    if len(names) <= MOST_CLASSES_IN_DETAIL:
        metrics["precision"] = counted(partial(_of_each, names, 1))
        metrics["recall"] = counted(partial(_of_each, names, 2))
        metrics |= {} if multi_label else {"confusion": _Confusion(names)}
    return metrics


def confusions_of(tasks: Iterable[Task]) -> dict[str, Confusion]:
    """By task, as they stand after scoring."""
    return {
        task.name: {"classes": metric.names, "counts": metric.counts.tolist()}
        for task in tasks
        for metric in task.metrics.values()
        if isinstance(metric, _Confusion)
    }


class _Right(Counts):
    """The share of samples whose label is among the `top` likeliest."""

    def __init__(self, top: int, multi_label: bool) -> None:
        super().__init__(2)
        self._top, self._multi_label = top, multi_label

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if self._multi_label:
            is_right = ((logits > 0) == labels.bool()).all(1)
        else:  # of equal logits the first wins, as with `argmax`
            top = min(self._top, logits.shape[1])
            best = logits.argmax(1, keepdim=True) if top == 1 else logits.topk(top).indices
            is_right = (best == labels[:, None]).any(1)
        self.counts[0] += is_right.sum()
        self.counts[1] += len(labels)

    def compute(self) -> float:
        right, total = self.counts.tolist()
        return float(right / (total or 1))


class _ByClass(Counts):
    """For each class: how many samples were rightly given it, were given it, and have it."""

    def __init__(self, size: int, multi_label: bool, finish: Callable[[Tensor], Any]) -> None:
        super().__init__(3, size)
        self._multi_label, self._finish = multi_label, finish

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if logits.shape[1:] != self.counts.shape[1:]:
            found, size = tuple(logits.shape), self.counts.shape[1]
            raise ConfigError(f"{size} classes need {size} logits a sample, not the shape {found}")
        if self._multi_label:
            given, true = logits > 0, labels.bool()
            self.counts += torch.stack([given & true, given, true]).sum(1)
            return
        given, ones = logits.argmax(1), torch.ones_like(labels, dtype=torch.int64)
        self.counts[0].index_add_(0, given, (given == labels).long())
        self.counts[1].index_add_(0, given, ones)
        self.counts[2].index_add_(0, labels.long(), ones)

    def compute(self) -> Any:
        return self._finish(self.counts.cpu().double())


class _Confusion(Counts):
    def __init__(self, names: list[str]) -> None:
        super().__init__(len(names), len(names))
        self.names = names

    def update(self, logits: Tensor, labels: Tensor) -> None:
        cells = labels.long() * len(self.names) + logits.argmax(1)
        self.counts.view(-1).index_add_(0, cells, torch.ones_like(cells))

    def compute(self) -> dict[str, float]:
        """No single numbers, which would fill the logs."""
        return {}


def _macro_f1(counts: Tensor) -> float:
    """Over the classes that a sample has or was given."""
    right, given, true = counts[:, counts.sum(0) > 0]
    return float((2 * right / (given + true)).mean().nan_to_num())


def _micro_f1(counts: Tensor) -> float:
    return _macro_f1(counts.sum(1, keepdim=True))


def _of_each(names: Sequence[str], row: int, counts: Tensor) -> dict[str, float]:
    """A class that no sample has gets no recall, and a precision only if it was predicted."""
    shares, is_known = counts[0] / counts[row].clamp(min=1), (counts[row] + counts[2]) > 0
    triples = zip(names, shares.tolist(), is_known.tolist(), strict=True)
    return {name: share for name, share, is_shown in triples if is_shown}
