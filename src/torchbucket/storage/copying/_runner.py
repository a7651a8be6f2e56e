"""Running many plans at once, within the budget.

A plan is a generator that yields a list of steps, and is sent their results once all have ended.
If one fails, the rest of its list is dropped, and the error is raised inside the plan. Writing to
disk and hashing take as long as the network, so a step can leave them to a second thread.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torchbucket.storage._budget import Share
from torchbucket.storage.http._futures import Future, settle
from torchbucket.storage.http._messages import Op

T = TypeVar("T")


class Step(NamedTuple):
    operation: Callable[[], Op[Any]]
    size: int = 0  # of the memory that it holds


class Blocking(NamedTuple):
    """Returned by a step's operation: blocking work, and an operation to go on with its result."""

    work: Callable[[], Any]
    then: Callable[[Any], Op[Any]] | None = None


Plan = Generator[list[Step], list[Any], T]


class _Running:
    __slots__ = ("error", "left", "plan", "results")

    def __init__(self, plan: Plan[None]) -> None:
        self.plan, self.left = plan, 0
        self.results: list[Any] = []
        self.error: Exception | None = None


class _Slot(NamedTuple):
    """A step of a plan."""

    running: _Running
    number: int
    size: int


def run_plans(
    plans: Iterable[Plan[None]], *, most: int, budget: int
) -> Generator[None, None, None]:
    """Yields now and then. The next plan begins only when no step of an earlier one is waiting."""
    runner, plans = _Runner(most, budget), iter(plans)
    try:
        while True:
            while runner.start_waiting_steps() and (plan := next(plans, None)):
                runner.begin(plan)
            if not runner.advance():
                return
            yield
    finally:
        runner.close()


class _Runner:
    def __init__(self, most: int, budget: int) -> None:
        self._most, self._budget, self._share = most, budget, Share()
        self._running: set[_Running] = set()
        self._waiting: deque[tuple[_Slot, Step]] = deque()
        self._futures: dict[_Slot, Future[None]] = {}
        self._returned: deque[tuple[_Slot, Callable[[], Op[Any]] | None]] = deque()
        self._blocking: queue.SimpleQueue[tuple[_Slot, Blocking] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def begin(self, plan: Plan[None]) -> None:
        self._running.add(running := _Running(plan))
        self._resume(running, None)

    def start_waiting_steps(self) -> bool:
        """Tell whether there is room for more."""
        while self._waiting and len(self._futures) < self._most:
            slot, step = self._waiting[0]
            if not (slot.running.error or self._share.admits(slot.size, self._budget)):
                break
            self._waiting.popleft()
            if slot.running.error:
                self._count_down(slot.running)
            else:
                self._share.add(slot.size)
                self._futures[slot] = Future(self._work, slot, step.operation).start()
        return not self._waiting and len(self._futures) < self._most

    def advance(self) -> bool:
        """Tell whether anything was under way."""
        if not self._futures:
            return False
        next(iter(self._futures.values())).advance(0.0 if self._returned else 0.002)
        while self._returned:
            slot, operation = self._returned.popleft()
            if operation:
                self._futures[slot] = Future(self._work, slot, operation).start()
            else:
                del self._futures[slot]
                self._share.add(-slot.size)
                self._count_down(slot.running)
        return True

    def close(self) -> None:
        for future in self._futures.values():
            future.cancel()
        # Nothing may write to a file that its plan has closed.
        if self._futures:
            settle()
        self._is_closed = True
        if self._thread:
            self._blocking.put(None)
            self._thread.join()
        self._share.add(-self._share.held)
        for running in list(self._running):
            running.plan.close()

    def _work(self, slot: _Slot, operation: Callable[[], Op[Any]]) -> Op[None]:
        try:
            result = yield from operation()
        except Exception as error:
            self._end(slot, None, error)
            return
        if not isinstance(result, Blocking):
            self._end(slot, result, None)
        elif self._has_thread():
            self._blocking.put((slot, result))
        else:
            self._run_blocking(slot, result)

    def _run_blocking(self, slot: _Slot, blocking: Blocking) -> None:
        try:
            result = blocking.work()
        except Exception as error:
            self._end(slot, None, error)
            return
        if blocking.then:
            self._returned.append((slot, partial(blocking.then, result)))
        else:
            self._end(slot, result, None)

    def _end(self, slot: _Slot, result: Any, error: Exception | None) -> None:
        slot.running.results[slot.number] = result
        if error and not slot.running.error:
            slot.running.error = error
        self._returned.append((slot, None))

    def _has_thread(self) -> bool:
        def serve() -> None:
            while (entry := self._blocking.get()) and not self._is_closed:
                self._run_blocking(*entry)

        if self._thread is None:
            thread = threading.Thread(target=serve, name="torchbucket-copy", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the interpreter is exiting
                return False
            self._thread = thread
        return True

    def _count_down(self, running: _Running) -> None:
        running.left -= 1
        if not running.left:
            self._resume(running, running.results)

    def _resume(self, running: _Running, results: Any) -> None:
        error, running.error = running.error, None
        try:
            steps = running.plan.throw(error) if error else running.plan.send(results)
        except StopIteration:
            self._running.remove(running)
            return
        running.left, running.results = len(steps), [None] * len(steps)
        entries = [(_Slot(running, number, step.size), step) for number, step in enumerate(steps)]
        # What finishes a file must not queue behind the parts of another.
        is_final_step = len(steps) == 1 and not steps[0].size
        (self._waiting.extendleft if is_final_step else self._waiting.extend)(entries)
