"""Runs operations over one libcurl multi handle, in the thread that waits for them.

Invariants:

- Nothing moves unless a caller drives `step`. The transport's clock stands still in between, so
  a long pause is never taken for a stall.
- Only `step` touches libcurl or resumes an operation. Submitting and cancelling append to queues,
  which makes them safe from any thread, a signal handler or a finaliser.
- A transport whose state is in doubt (after a fork, or Ctrl-C inside `step`) is not repaired. It
  is marked dead, and whoever waits for one of its tasks starts that again on a new one.
"""

from __future__ import annotations

import errno
import heapq
import itertools
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import pycurl

from torchbucket._counters import local as counts
from torchbucket._errors import StoreError
from torchbucket.storage.http._handle import Handle
from torchbucket.storage.http._messages import (
    Failure,
    Op,
    Pause,
    Request,
    Response,
    Route,
    Together,
)
from torchbucket.storage.http._pacing import Duplicates, Window, connections_allowed

_LONGEST_TICK_S = 0.1
_CHECK_EVERY_S = 0.01
_SLOW_REQUEST_FACTOR = 10
_MOST_COPIES = 4
_SOCKETS_PER_STEP = 32
_POLL_FOR = {
    pycurl.POLL_NONE: 0,
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}


class RunningOp:
    """An operation on its way through a transport."""

    __slots__ = ("branches", "done", "error", "handles", "op", "pool", "value")
    pool: _Pool

    def __init__(self, op: Op[Any]) -> None:
        self.op = op
        self.done = False
        self.value: Any = None
        self.error: Exception | None = None
        self.handles: list[Handle] = []  # more than one once it is duplicated
        self.branches: Sequence[RunningOp] = ()  # while it waits for `Together`


class _Pool:
    """The connections of one route, and the tasks that wait for them."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.waiting: deque[RunningOp] = deque()
        # Those without a body, and those with: libcurl keeps an upload's buffer with its handle,
        # so in one list each handle would in time come to hold one.
        self.idle: tuple[list[Handle], list[Handle]] = [], []
        self.in_flight = 0
        self.heard_at = 0.0  # when a byte last moved
        self.window = Window(route.max_requests)
        self.duplicates = Duplicates()


class Transport:
    def __init__(self) -> None:
        self.is_dead = False
        self.driver: int | None = None
        self.stepped_at = time.monotonic()
        self._clock = self._checked_at = 0.0
        self._lock = threading.Lock()
        self._submitted: deque[RunningOp] = deque()
        self._cancelled: deque[RunningOp] = deque()
        self._pools: dict[Route, _Pool] = {}
        self._active: dict[pycurl.Curl, tuple[Handle, RunningOp]] = {}
        self._paused: list[tuple[float, int, RunningOp]] = []
        self._sequence = itertools.count()
        self._has_results = False
        self._ready: list[tuple[int, int]] = []
        # poll(), unlike select(), sees descriptors above 1023, and has none of its own to inherit.
        self._poller = select.poll()
        try:
            self._multi = pycurl.CurlMulti()
        except pycurl.error as error:
            raise StoreError(errno.EMFILE, "Too many open files; raise `ulimit -n`") from error
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, _socket_watcher(self._poller))
        self._fit_descriptors()

    def submit(self, task: RunningOp) -> None:
        self._submitted.append(task)

    def cancel(self, task: RunningOp) -> None:
        """Drop a task. From the next step on, nothing is written to its buffer."""
        self._cancelled.append(task)

    def step(self, timeout_s: float) -> None:
        """Move everything along, waiting up to `timeout_s` for the network if nothing ended."""
        if self._lock.locked():
            time.sleep(min(timeout_s, 0.002))  # the thread that drives moves our tasks too
            return
        # Only `with` is safe: Ctrl-C just after an acquire() would leave the lock held for ever.
        with self._lock:
            try:
                self.driver = threading.get_ident()
                if not self.is_dead:
                    self._step(timeout_s)
            except BaseException as error:
                self.is_dead = True
                self._multi.close()
                if isinstance(error, SystemError) and error.__cause__:
                    raise error.__cause__ from None  # Ctrl-C in a callback, wrapped by pycurl
                raise
            finally:
                self.driver = None

    def _step(self, timeout_s: float) -> None:
        self._has_results = False
        self._tick()
        while self._cancelled:
            self._drop(self._cancelled.popleft())
        while self._submitted:
            self._resume(self._submitted.popleft(), None)
        while self._paused and self._paused[0][0] <= self.stepped_at:
            self._resume(heapq.heappop(self._paused)[2], None, is_retry=True)
        self._launch()

        if not self._ready:
            self._ready = self._poller.poll(1000 * self._poll_timeout_s(timeout_s))
        # A few at a time, so that the caller gets bodies while they are in the processor's cache.
        for descriptor, _ in self._ready[:_SOCKETS_PER_STEP]:
            self._multi.socket_action(descriptor, 0)
        del self._ready[:_SOCKETS_PER_STEP]
        self._tick()
        self._collect()
        if not self._ready and self._clock - self._checked_at >= _CHECK_EVERY_S:
            self._check_slow_requests()
        self._launch()  # so that requests travel while the caller works on what has arrived

    def _poll_timeout_s(self, timeout_s: float) -> float:
        if self._has_results:
            return 0.0
        if self._paused:
            timeout_s = max(0.0, min(timeout_s, self._paused[0][0] - self.stepped_at))
        curl_timeout_ms = self._multi.timeout()
        return timeout_s if curl_timeout_ms < 0 else min(timeout_s, curl_timeout_ms / 1000)

    def _tick(self) -> None:
        now = time.monotonic()
        self._clock += min(now - self.stepped_at, _LONGEST_TICK_S)
        self.stepped_at = now

    def _resume(self, task: RunningOp, reply: Response | None, *, is_retry: bool = False) -> None:
        if task.done:
            return
        try:
            yielded = task.op.send(reply)
        except StopIteration as stop:
            task.value = stop.value
            task.done = self._has_results = True
            return
        except Exception as error:
            task.error = error
            task.done = self._has_results = True
            return
        if type(yielded) is Request:
            self._send(task, yielded)
        elif type(yielded) is Route:
            pool = self._pools.get(yielded) or self._pools.setdefault(yielded, _Pool(yielded))
            task.pool = pool
            if is_retry or reply:
                pool.waiting.appendleft(task)  # it is older than all that wait
            else:
                pool.waiting.append(task)
        elif type(yielded) is Pause:
            if yielded.throttled:
                task.pool.window.narrow()
            due = time.monotonic() + yielded.duration_s
            heapq.heappush(self._paused, (due, next(self._sequence), task))
        elif type(yielded) is Together:
            task.branches = [RunningOp(self._branch(task, op)) for op in yielded.operations]
            self._submitted.extend(task.branches or [task])

    def _branch(self, parent: RunningOp, op: Op[None]) -> Op[None]:
        yield from op
        if sum(not branch.done for branch in parent.branches) == 1:  # all but this one
            parent.branches = ()
            self._submitted.append(parent)

    def _launch(self) -> None:
        for pool in list(self._pools.values()):
            waiting, room = pool.waiting, int(pool.window.size)
            while waiting and pool.in_flight < room and len(self._active) < self._most_connections:
                self._resume(waiting.popleft(), None)
        if self._multi.timeout() == 0:
            self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
            self._collect()

    def _send(self, task: RunningOp, request: Request) -> None:
        pool = task.pool
        idle = pool.idle[request.body is not None]
        handle = idle.pop() if idle else Handle(pool.route)
        handle.begin(request, self._clock)
        task.handles.append(handle)
        pool.in_flight += 1
        self._active[handle.curl] = handle, task
        self._multi.add_handle(handle.curl)

    def _collect(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for curl in succeeded:
            self._finish(curl, 0, "")
        for curl, code, reason in failed:
            self._finish(curl, code, reason)

    def _finish(self, curl: pycurl.Curl, error_code: int, reason: str) -> None:
        if curl not in self._active:
            return  # its duplicate won in this same round
        handle, task = self._active[curl]
        pool, can_duplicate = task.pool, _can_duplicate(handle.request)
        self._retire(handle, task)
        response = handle.finish(error_code, reason)
        self._has_results = True
        if response.failure is Failure.UNREACHABLE:
            self._fit_descriptors()  # running out of them looks like this
        if task.handles and (error_code or response.status >= 429):
            return  # its duplicate may yet succeed
        self._abort(task)
        if not error_code:
            pool.heard_at = self._clock
            pool.window.widen()
            if can_duplicate:
                pool.duplicates.record(self._clock - handle.started_at)
        self._resume(task, response)

    def _check_slow_requests(self) -> None:
        """Break off requests that have stalled, and duplicate those that are merely slow."""
        now = self._checked_at = self._clock
        if (
            len(self._active) + _SOCKETS_PER_STEP >= self._most_connections
            and now > self._fitted_at + 1
        ):
            self._fit_descriptors()  # a shortage may have passed
        for handle, task in list(self._active.values()):
            if handle.curl not in self._active:
                continue
            if handle.has_progressed():
                handle.quiet_since = task.pool.heard_at = now
                continue
            quiet_s, pool, request = now - handle.quiet_since, task.pool, handle.request
            limit_s = pool.route.stall_timeout_s * (_SLOW_REQUEST_FACTOR if request.is_slow else 1)
            if min(quiet_s, now - pool.heard_at) > request.outage.silence_s and not request.is_slow:
                request.outage.record_silence(quiet_s)
            if quiet_s > limit_s:
                if request.body:
                    pool.window.halve(pool.in_flight)  # too many parts may be sharing a slow link
                code = pycurl.E_RECV_ERROR if handle.has_connected() else pycurl.E_COULDNT_CONNECT
                self._finish(handle.curl, code, f"no answer for {limit_s:g} s (stall_timeout_s)")
            elif (
                quiet_s > pool.duplicates.delay_s
                and pool.route.duplicate_slow_requests
                and _can_duplicate(request)
                and handle is task.handles[-1]
                and len(task.handles) < _MOST_COPIES
                and len(self._active) < self._most_connections
                and pool.duplicates.spend()
            ):
                counts.duplicate_requests += 1
                self._send(task, request)

    def _retire(self, handle: Handle, task: RunningOp) -> None:
        self._multi.remove_handle(handle.curl)
        del self._active[handle.curl]
        task.handles.remove(handle)
        task.pool.in_flight -= 1
        task.pool.idle[handle.request.body is not None].append(handle)

    def _abort(self, task: RunningOp) -> None:
        while task.handles:
            handle = task.handles[0]
            self._retire(handle, task)
            handle.clear()

    def _drop(self, task: RunningOp) -> None:
        self._abort(task)
        task.done = True
        for branch in task.branches:
            self._drop(branch)
        task.op.close()

    def _fit_descriptors(self) -> None:
        self._fitted_at = self._clock
        self._most_connections = connections_allowed(len(self._active))
        self._multi.setopt(pycurl.M_MAXCONNECTS, self._most_connections)


def _can_duplicate(request: Request) -> bool:
    # Two copies must not write to one buffer, and a listing is slow for reasons of its own.
    return request.method == "GET" and request.into is None and "?" not in request.url


def _socket_watcher(poller: select.poll) -> Callable[[int, int, Any, Any], None]:
    # A closure, not a method: the multi handle must not keep its transport alive.
    def watch(what: int, descriptor: int, multi: Any, data: Any) -> None:
        poller.register(descriptor, _POLL_FOR.get(what, 0))
        if what == pycurl.POLL_REMOVE:
            poller.unregister(descriptor)

    return watch
