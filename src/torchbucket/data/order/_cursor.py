"""`Cursor`: how far a reader has come. The loader, the stream and the Executor all keep one."""

from __future__ import annotations

from typing import NamedTuple


class Cursor(NamedTuple):
    """How far a reader has come.

    Attributes:
        position: How much of the epoch is consumed. A loader counts samples over all ranks, and a
            stream those of one worker. For a user's own loader, the Executor counts batches.
        bad_samples: How many this reader has replaced in the epoch, up to `position`.
    """

    epoch: int = 0
    position: int = 0
    bad_samples: int = 0

    def moved_to(self, position: int, bad_samples: int | None = None) -> Cursor:
        return Cursor(
            self.epoch, position, self.bad_samples if bad_samples is None else bad_samples
        )

    def next_epoch(self) -> Cursor:
        return Cursor(self.epoch + 1)

    def within(self, size: int) -> Cursor:
        """The end of an epoch of `size` positions becomes the start of the next."""
        return self if self.position < size else self.next_epoch()
