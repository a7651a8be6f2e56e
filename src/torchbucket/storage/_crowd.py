"""Running many plans at once, within the budget.

A plan is a generator that yields a list of steps, and is sent their results once all have ended.
If one fails, the rest of its list is dropped, and the error is raised inside the plan.
Writing to disk takes as long as downloading, so a step can leave that to a second thread.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

from torchbucket.storage._budget import Share
from torchbucket.storage._http import Op
from torchbucket.storage._jobs import Job, settle

T = TypeVar("T")


class Step(NamedTuple):
    operation: Callable[[], Op[Any]]
    size: int = 0  # of the memory that it holds


class Aside(NamedTuple):
    """Returned by a step's operation: blocking work that ends the step, and gives its result."""

    work: Callable[[], Any]


Plan = Generator[list[Step], list[Any], T]


class _Running:
    __slots__ = ("error", "left", "plan", "results")

    def __init__(self, plan: Plan[None]) -> None:
        self.plan, self.left = plan, 0
        self.results: list[Any] = []
        self.error: Exception | None = None


def run_plans(
    plans: Iterable[Plan[None]], *, most: int, budget: int
) -> Generator[None, None, None]:
    """Yields now and then. The next plan begins only when no step of an earlier one is waiting."""
    crowd, plans = _Crowd(most, budget), iter(plans)
    try:
        while True:
            while crowd.start_waiting_steps() and (plan := next(plans, None)):
                crowd.begin(plan)
            if not crowd.advance():
                return
            yield
    finally:
        crowd.close()


class _Crowd:
    def __init__(self, most: int, budget: int) -> None:
        self._most, self._budget, self._share = most, budget, Share()
        self._running: set[_Running] = set()
        self._waiting: deque[tuple[_Running, int, Step]] = deque()
        self._jobs: dict[tuple[_Running, int], Job[None]] = {}
        self._ended: deque[tuple[_Running, int, int]] = deque()
        self._aside: queue.SimpleQueue[tuple[_Running, int, int, Aside] | None] = (
            queue.SimpleQueue()
        )
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def begin(self, plan: Plan[None]) -> None:
        self._running.add(running := _Running(plan))
        self._resume(running, None)

    def start_waiting_steps(self) -> bool:
        """Tell whether there is room for more."""
        while self._waiting and len(self._jobs) < self._most:
            running, number, step = self._waiting[0]
            if running.error:
                self._waiting.popleft()
                self._count_down(running)
                continue
            if not self._share.admits(step.size, self._budget):
                break
            self._waiting.popleft()
            self._share.add(step.size)
            self._jobs[running, number] = Job(self._work, running, number, step).start()
        return not self._waiting and len(self._jobs) < self._most

    def advance(self) -> bool:
        """Tell whether anything was under way."""
        if not self._jobs:
            return False
        next(iter(self._jobs.values())).advance(0.0 if self._ended else 0.002)
        while self._ended:
            running, number, size = self._ended.popleft()
            del self._jobs[running, number]
            self._share.add(-size)
            self._count_down(running)
        return True

    def close(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        # Nothing may write to a file that its plan has closed.
        if self._jobs:
            settle()
        self._is_closed = True
        if self._thread:
            self._aside.put(None)
            self._thread.join()
        self._share.add(-self._share.held)
        for running in list(self._running):
            running.plan.close()

    def _work(self, running: _Running, number: int, step: Step) -> Op[None]:
        try:
            result = yield from step.operation()
            if isinstance(result, Aside):
                if self._has_thread():
                    self._aside.put((running, number, step.size, result))
                    return
                result = result.work()
            running.results[number] = result
        except Exception as error:
            running.error = running.error or error
        self._ended.append((running, number, step.size))

    def _has_thread(self) -> bool:
        if self._thread is None:
            thread = threading.Thread(target=self._work_aside, name="torchbucket-disk", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the interpreter is exiting
                return False
            self._thread = thread
        return True

    def _work_aside(self) -> None:
        while (entry := self._aside.get()) and not self._is_closed:
            running, number, size, aside = entry
            try:
                running.results[number] = aside.work()
            except Exception as error:
                running.error = running.error or error
            self._ended.append((running, number, size))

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
        entries = [(running, number, step) for number, step in enumerate(steps)]
        # What finishes a file must not queue behind the parts of another.
        is_last_touch = len(steps) == 1 and not steps[0].size
        (self._waiting.extendleft if is_last_touch else self._waiting.extend)(entries)
