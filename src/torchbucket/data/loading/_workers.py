"""The life of a loader's worker processes."""

from __future__ import annotations

import gc
import multiprocessing
import os
import threading
import weakref
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import get_worker_info

from torchbucket._util.preemption import workers_shielded

_settled_in: set[int] = set()


def settle_worker() -> None:
    """In a worker, the first time: prepare it for a long life, and for its parent's death."""
    if get_worker_info() and os.getpid() not in _settled_in:
        _settled_in.add(os.getpid())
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
