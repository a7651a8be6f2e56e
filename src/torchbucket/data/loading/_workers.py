"""The life of a loader's worker processes."""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import threading
import weakref
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from torchbucket._util.preemption import workers_shielded

_CGROUP = Path("/sys/fs/cgroup")
# A quota and its period, in versions 2 and 1 of cgroups.
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]

_prepared_in: set[int] = set()


def usable_cores() -> int:
    """A container sees all of its host's cores, but may have a quota of only a few."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def prepare_worker() -> None:
    """In a worker, the first time: prepare it for a long life, and for its parent's death."""
    if get_worker_info() and os.getpid() not in _prepared_in:
        _prepared_in.add(os.getpid())
        gc.freeze()  # or the collector would visit, and so copy, the parent's pages
        threading.Thread(target=_end_with_parent, name="torchbucket-orphan", daemon=True).start()


def start_workers(loader: Any) -> Any:
    """A DataLoader's iterator, whose workers outlive a signal to the job, but not its exit."""
    with workers_shielded():
        results = iter(loader)
    # multiprocessing would send them SIGTERM at exit, and then wait for ever. The priority puts
    # this before it closes the queues (at 10), through which the workers are told to stop.
    Finalize(results, lambda held: stop_workers(held()), (weakref.ref(results),), exitpriority=20)
    return results


def stop_workers(results: object) -> None:
    # Left to the garbage collector, as after an exception, each worker takes 5 s to be stopped.
    if stop := getattr(results, "_shutdown_workers", None):
        stop()
    for worker in getattr(results, "_workers", ()):
        worker.kill()  # one that was busy, and ignores SIGTERM, would hold up our exit


def _end_with_parent() -> None:
    """torch's workers notice a killed parent, but then wait for ever to hand it their batches."""
    if parent := multiprocessing.parent_process():
        launcher = os.getppid()  # the parent's other children can keep it looking alive
        while parent.is_alive() and os.getppid() == launcher:
            parent.join(2)
        os._exit(1)
