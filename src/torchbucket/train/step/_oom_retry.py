"""Running the model on a batch, in smaller pieces if memory runs out.

The ranks meet once for each batch, after their own work. There they add up their results, and
learn of a failure or a request to stop on any of them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbucket._errors import ConfigError, Error
from torchbucket._util.preemption import Preempted
from torchbucket._util.progress import Progress, say
from torchbucket._util.seeds import derive, generators_restored
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.step._batches import Batch, Piece
from torchbucket.train.step._devices import is_out_of_memory
from torchbucket.train.step._parallel import Replica, abandon_ranks


class Passes:
    """`retries` counts the times that a batch had to be divided, on all ranks."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.retries = 0
        self._own_retries = 0

    def on_all_ranks(
        self,
        feed: Feed,
        take: Callable[[], Batch],
        work: Callable[[Batch], Sequence[Any]],
        length: int,
    ) -> Sequence[Any]:
        """Do `work` on each rank's batch, and add up the `length` numbers that it returns."""
        ranks, self._own_retries = self.replica.ranks, 0
        if self.replica.is_lockstep:
            # A rank that fails in `work` cannot tell the others, who wait inside the model's own
            # collectives. It raises, and they fail when it has gone.
            taken: list[Batch] = []
            counts = ranks.each(lambda: taken.append(take()) or len(taken[0].pieces))  # type: ignore[func-returns-value]
            lacking = max(counts) - counts[ranks.rank]
            fillers = [feed.filler._replace(size=0) for _ in range(lacking)]
            try:
                numbers = work(taken[0]._replace(pieces=taken[0].pieces + fillers))
            except BaseException:
                abandon_ranks()
                raise
            return ranks.add_up(lambda: numbers, length)
        *numbers, retries = ranks.add_up(lambda: [*work(take()), self._own_retries], length + 1)
        self.retries += int(retries)
        return numbers

    def divide(self, error: Exception, batch: Batch, size: int, start: int) -> Callable[[], Any]:
        """After `error` in a piece of `size`: raise, or return how to get smaller pieces.

        Call that outside the `except` block, whose traceback holds on to the failed pass's memory.
        """
        if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
            raise Error(
                f"BatchNorm cannot train on one sample ({error}). Set drop_last, and sizes of "
                "batches that leave every rank two or more at once"
            ) from error
        if not is_out_of_memory(error):
            raise error
        if self.replica.is_lockstep:
            raise Error(
                "out of memory, and under FSDP2 or SyncBatchNorm a rank cannot try again alone. "
                f"Set micro_batch_size below {size or 2}; the run can resume with it ({error})"
            ) from error
        if size == 1:
            raise Error(
                f"out of memory: one sample does not fit on the device ({error})"
            ) from error
        if not self.retries and not self._own_retries:
            say(f"Out of memory with {size} samples at once; a lower micro_batch_size avoids this")
        self._own_retries += 1

        def smaller_pieces() -> list[Piece]:
            self.replica.device.free_memory()
            return batch.cut(math.ceil(size / 2), start)

        return smaller_pieces

    def infer(self, batch: Batch, function: Callable[[Any, Any], Any]) -> Iterator[tuple[Any, int]]:
        """Yield `function(model, piece)` and the piece's size, for every sample once."""
        pieces, done = batch.pieces[::-1], 0
        while pieces:
            piece = pieces.pop()
            try:
                result = self.replica.call(function, piece.data)
            except Exception as error:
                smaller_pieces = self.divide(error, batch, piece.size, done)
            else:
                done += piece.size
                if piece.size:
                    yield result, piece.size
                continue
            pieces = smaller_pieces()[::-1]

    def over_split(
        self,
        feed: Feed,
        title: str,
        work: Callable[[Batch], None],
        should_stop: Callable[[], bool] = bool,
    ) -> Generator[None, None, None]:
        """Go through the rest of a split, in evaluation mode. Yields after each batch."""

        def work_and_look(batch: Batch) -> list[bool]:
            self.replica.device.seed(derive(feed.cursor.position))
            work(batch)
            return [should_stop()]

        with (
            self._evaluating(),
            contextlib.closing(feed),
            Progress(title, total=feed.length, done=feed.done) as bar,
        ):
            while not feed.cursor.epoch:
                if self.on_all_ranks(feed, feed.take, work_and_look, 1)[0]:
                    raise Preempted
                feed.advance()
                bar.advance()
                yield

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = self.replica.in_evaluation_mode()
        self.replica.share_buffers()
        self.replica.model.eval()
        try:
            with torch.no_grad(), generators_restored():
                yield
        finally:
            self.replica.set_modes(modes)
            self.replica.reshard()


def sum_and_count(loss: Any, size: int, task: str) -> tuple[Tensor, Any]:
    """A mean counts as many times as it has samples."""
    is_pair = isinstance(loss, tuple | list) and len(loss) == 2
    value = loss[0] if is_pair else loss
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(
            f"the loss of task {task!r} must be a tensor of one number, or (sum, count); "
            f"got {found}"
        )
    value = value.reshape(())
    value = value if value.dtype == torch.float64 else value.float()
    return (value, loss[1]) if is_pair else (value * size, size)
