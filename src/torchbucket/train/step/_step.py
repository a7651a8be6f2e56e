"""One step of training.

However a batch is divided over pieces and ranks, the gradient is that of the whole batch's loss:
the sum of the pieces' sums over the sum of their counts.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbucket._errors import ConfigError
from torchbucket._util.preemption import Preemption
from torchbucket.train._task import Task
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.step._averaging import Averager
from torchbucket.train.step._batches import Batch, Piece
from torchbucket.train.step._oom_retry import Passes, sum_and_count
from torchbucket.train.step._optimization import Optimization


class Outcome(NamedTuple):
    loss: Tensor | float  # left on an accelerator where possible, so that nothing waits for it
    samples: int
    waited_s: float
    should_stop: bool


class Stepper:
    def __init__(
        self, passes: Passes, optimization: Optimization, preemption: Preemption, batch_size: int
    ) -> None:
        self._passes, self._replica = passes, passes.replica
        self._optimization, self._preemption = optimization, preemption
        self._batch_size = batch_size

    def step(self, task: Task, feed: Feed, seed: int, progress: float) -> Outcome:
        """`progress`, from 0 to 1, is the weight of the labels against a teacher."""
        waited_s, is_whole, averager = 0.0, False, self._replica.averager

        def take() -> Batch:
            nonlocal waited_s
            started_at = time.perf_counter()
            batch = feed.take()
            waited_s = time.perf_counter() - started_at
            return batch

        def work(batch: Batch) -> list[Any]:
            nonlocal is_whole
            pieces = batch.pieces
            while True:
                is_whole = len(pieces) == 1 and self._replica.ranks.size == 1
                self._replica.seed_step(seed)
                if averager:
                    averager.begin(task.name)
                self._optimization.optimizer.zero_grad(set_to_none=True)
                try:
                    total, count = self._accumulate(task, pieces, progress, is_whole)
                except Exception as error:
                    largest = max((piece.size for piece in pieces), default=1)
                    smaller_pieces = self._passes.divide(error, batch, largest, 0)
                else:
                    samples = sum(piece.size for piece in pieces)
                    return [total, count, samples, waited_s, self._preemption.is_requested]
                pieces = smaller_pieces()

        if averager:
            total, count, samples, waited_s, stops = self._averaged(averager, feed, take, work)
        else:
            total, count, samples, waited_s, stops = self._passes.on_all_ranks(feed, take, work, 5)
        world_size, factor, loss = self._replica.ranks.size, 1.0, total
        if not is_whole:
            count = float(count) or 1.0
            factor, loss = self._batch_size * world_size / count, total / count
        self._optimization.step(factor, loss)
        should_stop = stops > 0 if world_size > 1 else self._preemption.is_requested
        return Outcome(loss, int(samples), waited_s / world_size, should_stop)

    def _averaged(
        self,
        averager: Averager,
        feed: Feed,
        take: Callable[[], Batch],
        work: Callable[[Batch], list[Any]],
    ) -> Sequence[Any]:
        """The buckets go out before the ranks meet, even from a rank that has failed."""

        def take_or_flush() -> Batch:
            try:
                return take()
            except Exception:
                if not self._replica.is_lockstep:  # there the ranks meet before any sends
                    averager.flush()
                raise

        def work_and_flush(batch: Batch) -> list[Any]:
            try:
                numbers = work(batch)
            finally:
                report = averager.flush()
            return numbers + report

        sums = self._passes.on_all_ranks(
            feed, take_or_flush, work_and_flush, 5 + averager.report_length
        )
        averager.finish(sums[5:])
        self._replica.share_buffers()
        return sums[:5]

    def _accumulate(
        self, task: Task, pieces: list[Piece], progress: float, is_whole: bool
    ) -> tuple[Any, Any]:
        """The count is known only at the end, so until then the batch size stands in for it."""
        total = count = 0
        for piece in pieces:
            function = partial(_training_loss, task, progress, piece.size)
            loss = self._replica.call(function, piece.data)
            if is_whole and isinstance(loss, Tensor) and not loss.ndim:
                value, number = loss, 1  # exactly what a plain loop does
            else:
                value, number = sum_and_count(loss, piece.size, task.name)
                if is_whole:
                    value = value / torch.as_tensor(number + (number == 0))
            if not value.requires_grad:
                raise ConfigError(f"the loss of task {task.name!r} depends on no trainable weight")
            scale = task.weight * (1 if is_whole else bool(piece.size) / self._batch_size)
            # In lockstep the model's own collectives would come between the buckets.
            if piece is pieces[-1] and self._replica.averager and not self._replica.is_lockstep:
                self._replica.averager.watch()
            self._optimization.backward(value if scale == 1 else value * scale)
            if is_whole:
                return value.detach(), 1
            if piece.size:
                total, count = total + value.detach(), count + number  # type: ignore[assignment]
        return total, count


def _training_loss(task: Task, progress: float, size: int, model: Any, batch: Any) -> Any:
    if task.distill is None:
        return task.loss(model, batch)
    soft, hard = task.distill(model, task.teacher, batch)
    (soft, soft_count), (hard, count) = (sum_and_count(v, size, task.name) for v in (soft, hard))
    soft = soft * count / (soft_count + (soft_count == 0))
    return (1 - progress) * soft + progress * hard, count


def freeze_teacher(task: Task, student: torch.nn.Module, device: torch.device) -> None:
    if task.teacher is not None:
        if not set(map(id, task.teacher.parameters())).isdisjoint(map(id, student.parameters())):
            raise ConfigError(f"the teacher of task {task.name!r} shares weights with the model")
        task.teacher.to(device).eval().requires_grad_(False)
