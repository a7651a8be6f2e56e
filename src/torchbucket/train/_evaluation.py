"""Scores for a whole split. Every sample counts once, on any number of ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbucket.train._task import Task
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.reporting._metrics import compute
from torchbucket.train.step._batches import Batch
from torchbucket.train.step._oom_retry import Passes, sum_and_count


def score(
    passes: Passes, task: Task, feed: Feed, should_stop: Callable[[], bool] = bool
) -> dict[str, float]:
    """The task's loss and metrics, under names such as "pos/loss"."""
    total: Any = 0.0
    count: Any = 0.0

    def measure(model: Any, batch: Any) -> tuple[Any, Any]:
        inputs = task.metric_inputs(model, batch) if task.metrics and task.metric_inputs else ()
        return task.loss(model, batch), inputs

    def work(batch: Batch) -> None:
        nonlocal total, count
        for (loss, inputs), size in passes.infer(batch, measure):
            value, number = sum_and_count(loss, size, task.name)
            total, count = total + float(value), count + float(number)
            for metric in task.metrics.values():
                metric.update(*(_widened(value) for value in inputs))

    for metric in task.metrics.values():
        metric.to(passes.replica.device.place).reset()
    for _ in passes.over_split(feed, f"Scoring {task.name}", work, should_stop):
        pass
    total, count = passes.replica.ranks.add_up(lambda: [total, count], 2)
    scores = {f"{task.name}/loss": total / (count or 1)}
    for name, metric in task.metrics.items():
        scores |= compute(f"{task.name}/{name}", metric, passes.replica.ranks)
    return scores


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value
