"""Ranks that do their parts of some work and share one outcome."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchbucket._errors import Error

T = TypeVar("T")

_INTERFACE = "GLOO_SOCKET_IFNAME"
_SHORTEST_TIMEOUT = timedelta(minutes=30)  # gloo's own; ranks wait this long for one's upload

_with_own_groups: weakref.WeakSet[RankGroup] = weakref.WeakSet()
os.register_at_fork(after_in_child=_with_own_groups.clear)


class RankGroup:
    """All ranks, on a CPU group of their own, so that its collectives mix with no others.

    Every rank must make each call. If the work fails on any rank, all raise, so none is left
    waiting. With `alone`, or without torch.distributed, it is this process alone. With `group`, it
    is those ranks.
    """

    def __init__(self, *, alone: bool = False, group: dist.ProcessGroup | None = None) -> None:
        self.group: Any = group
        if group is None and not alone and dist.is_available() and dist.is_initialized():
            with connecting_ranks():
                self.group = dist.new_group(backend="gloo", timeout=_timeout())
            _with_own_groups.add(self)
        self.rank = 0 if self.group is None else dist.get_rank(self.group)
        self.size = 1 if self.group is None else dist.get_world_size(self.group)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank and return all results."""
        if self.group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            return self._share(None, error)
        return self._share(result, None)

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and return its result everywhere."""
        results: list[Any] = self.each(lambda: None if self.rank else work())
        return results[0]  # type: ignore[no-any-return]

    def add_up(self, work: Callable[[], Sequence[Any]], length: int) -> Sequence[Any]:
        """Sum the `length` numbers that `work` returns on each rank, in one small collective."""
        if self.group is None:
            return work()
        failure = None
        try:
            numbers = [*map(float, work()), 0.0]
        except Exception as error:
            numbers, failure = [0.0] * length + [1.0], error
        dist.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64), group=self.group)
        *numbers, failures = sums.tolist()
        return self._share(None, failure) if failures else numbers

    def _share(self, result: Any, failure: Exception | None) -> list[Any]:
        told: Error | None = None
        if isinstance(failure, Error):
            told = type(failure)(f"rank {self.rank}: {failure}")
        elif failure is not None:
            told = Error(f"rank {self.rank}: {failure!r}")
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (result, told), self.group)
        # The first rank's error decides on every rank, so that all react to it alike.
        for rank, (_, error_there) in enumerate(outcomes):
            if error_there:
                raise failure if failure is not None and rank == self.rank else error_there
        return [result for result, _ in outcomes]


@contextlib.contextmanager
def connecting_ranks() -> Iterator[None]:
    """Use this around the code that makes a gloo group.

    gloo listens on the address of the host's name, which on some clusters is the loopback. Where
    the accelerators' own library has been told an interface, gloo is given the same.
    """
    borrowed = None if _INTERFACE in os.environ else _accelerators_interface()
    if borrowed:
        os.environ[_INTERFACE] = borrowed
    try:
        yield
    except RuntimeError as error:
        raise Error(
            f"the ranks cannot connect over gloo ({error}). If all are running, set {_INTERFACE} "
            "on every machine to the network interface that reaches the others, such as eth0"
        ) from error
    finally:
        if borrowed:
            del os.environ[_INTERFACE]


def _accelerators_interface() -> str | None:
    """Only a whole name counts; these settings may also hold prefixes and exclusions."""
    for setting in ("NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"):
        name = os.environ.get(setting, "").removeprefix("=").partition(",")[0]
        if name and name in (present for _, present in socket.if_nameindex()):
            return name
    return None


def _timeout() -> timedelta:
    """A new group does not inherit what `init_process_group` was given, so it is looked up."""
    world: Any = dist.group.WORLD
    timeouts = [_SHORTEST_TIMEOUT]
    for device in getattr(world, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend tells
            timeouts.append(world._get_backend(device).options._timeout)
    return max(timeouts)


@atexit.register
def _end_groups() -> None:
    """gloo's threads free tensors late, and abort the process if Python is shutting down by then.

    They end only with the last reference to their group.
    """
    for ranks in list(_with_own_groups):
        with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # destroyed already
            dist.destroy_process_group(ranks.group)
        del ranks.group
