"""The process's one budget for bytes that are read ahead or wait to be uploaded."""

from __future__ import annotations

import os
from collections import deque
from typing import Any

from torchbucket.storage.http._futures import Future

_held: dict[int, int] = {}
os.register_at_fork(after_in_child=_held.clear)


class Share:
    """One consumer's part of the budget: up to half of what the others leave.

    So the total stays within the budget, and a consumer that has gone idle with a full share (the
    training loader, during validation) cannot starve the next. Each may always hold one thing.
    """

    def __init__(self) -> None:
        self.held = 0

    def room(self, budget: int) -> int:
        others = sum(_held.values()) - _held.get(id(self), 0)
        return (budget - others) // 2 - self.held

    def admits(self, size: int, budget: int) -> bool:
        return not self.held or size <= self.room(budget)

    def add(self, size: int) -> None:
        _held[id(self)] = self.held = self.held + size

    def __del__(self, held: dict[int, int] = _held) -> None:
        held.pop(id(self), None)


class PrefetchWindow:
    """Jobs that one consumer will want, started in order as its share of the budget allows."""

    def __init__(self) -> None:
        self._share = Share()
        self._queued: deque[tuple[Future[Any], int, int]] = deque()
        self._sizes: dict[Future[Any], int | None] = {}  # None: not started

    def add(self, future: Future[Any], size: int, budget: int) -> None:
        if not self._queued and self._share.admits(size, budget):
            self._start(future, size)
        else:
            self._sizes[future] = None
            self._queued.append((future, size, budget))

    def remove(self, future: Future[Any]) -> None:
        """Forget a future, whether it was used or not, and start those that now fit."""
        future.cancel()
        self._share.add(-(self._sizes.pop(future, None) or 0))
        while self._queued:
            future, size, budget = self._queued[0]
            if future in self._sizes:
                if not self._share.admits(size, budget):
                    break
                self._start(future, size)
            self._queued.popleft()

    def clear(self) -> None:
        self._queued.clear()
        for future in list(self._sizes):
            self.remove(future)

    def _start(self, future: Future[Any], size: int) -> None:
        self._sizes[future] = size
        self._share.add(size)
        if not future.is_done:
            future.start()
