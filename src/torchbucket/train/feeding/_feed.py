"""A split as an endless series of batches, with a position that can be saved.

A feed moves on only at `advance`, so a step that failed gets the same batch again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._util.progress import say
from torchbucket.data import (
    Cursor,
    Loader,
    Origin,
    follow_order,
    has_lanes,
    is_mixture,
    order_of,
    origins_at,
    tokens_a_sample,
)
from torchbucket.train.step._batches import Batch, Piece


class Feed(ABC):
    """`length` is the number of batches in an epoch, and the same on every rank."""

    _loader: Any

    def __init__(self, lengths: list[int], stride: int) -> None:
        self.lengths, self.length = lengths, max(lengths)
        self.cursor = Cursor()
        self._stride = stride
        self._batches: Iterator[Any] | None = None

    def take(self) -> Batch:
        if self._batches is None:
            self._batches = self._start()
        return self._next(self._batches)

    def advance(self) -> None:
        self.cursor = self.cursor.moved_to(self.cursor.position + self._stride)
        if self.cursor.position >= self._end_of(self.cursor.epoch):
            self._finish()
            self.cursor, self._batches = self.cursor.next_epoch(), None

    def pass_over(self) -> None:
        """Move on without reading."""
        if self._batches is not None:
            self.close()
        end = self._end_of(self.cursor.epoch)
        self.cursor = self.cursor.moved_to(self.cursor.position + self._stride).within(end)

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def done(self) -> int:
        """How many batches of the epoch under way are done."""
        return self.cursor.position // self._stride

    @property
    def has_lanes(self) -> bool:
        return has_lanes(self._loader.dataset)

    @cached_property
    def tokens_a_sample(self) -> int:
        return tokens_a_sample(self._loader.dataset)

    def order(self) -> dict[str, Any]:
        is_ours = isinstance(self._loader, Loader)
        return order_of(self._loader, self._in_samples(self.cursor)) if is_ours else {}

    def follow(self, order: Mapping[str, Any], cursor: Cursor) -> None:
        """A change of a mixture's weights has been allowed by then."""
        if isinstance(self._loader, Loader):
            follow_order(self._loader, order, self._in_samples(cursor), True)

    def starts_over(self, task: str) -> bool:
        """After a change of its data, in which a place in a mixture or in lanes means nothing."""
        if is_lost := self.has_lanes or is_mixture(self._loader.dataset):
            say(f"The data of {task} has changed, so it is read from its start")
        return is_lost

    def origins(self) -> list[list[Origin]]:
        """Those of this rank's next batch."""
        if not isinstance(self._loader, Loader):
            raise ConfigError("only a dataset or a tb.Loader can tell which samples a step has")
        return origins_at(self._loader, self._in_samples(self.cursor))

    def _in_samples(self, cursor: Cursor) -> Cursor:
        return cursor

    def place(self, cursor: Cursor) -> None:
        self.close()
        self.cursor = cursor.within(self._end_of(cursor.epoch))

    def _end_of(self, epoch: int) -> int:
        """The position at which that epoch has no batch left."""
        return self.length

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. The position stays."""

    @property
    @abstractmethod
    def filler(self) -> Piece:
        """Any small piece, for a rank that has too few to join all of FSDP's passes."""

    @abstractmethod
    def _start(self) -> Iterator[Any]: ...

    @abstractmethod
    def _next(self, batches: Iterator[Any]) -> Batch: ...

    def _finish(self) -> None:
        """Let the loader see its own end, and tidy up."""
        next(self._batches or iter(()), None)
