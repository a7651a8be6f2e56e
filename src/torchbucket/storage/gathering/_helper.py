"""A process that sums and sends parts from shared memory, so that they need none of our GIL.

It only ever sends parts. Its parent makes the upload and completes it, so a helper that outlives
its parent for a moment changes nothing. It has a session of its own, which signals to the job's
group do not reach. If it dies, or cannot be started, the parent does the work.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from torchbucket._counters import Counters
from torchbucket._counters import local as counts
from torchbucket._util.shared_memory import SharedMemory
from torchbucket.storage._config import Credentials
from torchbucket.storage._providers import class_of
from torchbucket.storage._store import Store, Upload
from torchbucket.storage.backends._local import LocalStore
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.storage.gathering._pieces import Piece, PlannedPart, plan_parts
from torchbucket.storage.gathering._sending import Sent, send_parts

_HEARTBEAT_S, _LONGEST_SILENCE_S = 0.5, 120
# Without `site`, and never through the user's script, so that nothing else is run or imported.
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from torchbucket.storage.gathering._helper import serve; serve()"
)


class Helper:
    """One call at a time. `memory` may grow between calls."""

    def __init__(self, memory: SharedMemory) -> None:
        self.memory, self._pipe = memory, None
        with contextlib.suppress(OSError, RuntimeError):
            ours, theirs = Pipe()
            root = __file__.removesuffix(os.path.join(*__name__.split(".")) + ".py")
            descriptors = theirs.fileno(), memory.descriptor
            arguments = [*map(str, descriptors), root, *map(str, sys.path)]
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-S", "-c", _START, *arguments],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._pipe, self._stop = ours, weakref.finalize(self, _end, self._process, os.getpid())

    @property
    def is_alive(self) -> bool:
        return self._pipe is not None and self._process.poll() is None

    def plan(self, pieces: Sequence[Piece], part_size: int) -> list[PlannedPart]:
        portable = list(map(_portable, pieces))
        return self._call(None, _plan, portable, part_size)  # type: ignore[no-any-return]

    def send(
        self, store: Store, upload: Upload, parts: Sequence[PlannedPart], *, if_same: bool = False
    ) -> list[Sent]:
        """With `if_same`, only those whose bytes are the same here as where they were planned."""
        return self._call(store, _send, upload, parts, if_same)  # type: ignore[no-any-return]

    def _call(self, store: Store | None, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._pipe and isinstance(store, LocalStore | RemoteStore | None):
            try:
                failure, result = self._ask(self._pipe, store, function, arguments)
            except (EOFError, ConnectionError, TimeoutError):
                self._pipe = None
                self._stop()
            else:
                if failure:
                    raise failure
                return result
        return function(self.memory.view, store, *arguments)

    def _ask(self, pipe: Connection, store: Store | None, *call: Any) -> tuple[Any, Any]:
        pipe.send((len(self.memory.view), _described(store), dict(os.environ), *call))
        while True:
            if not pipe.poll(_LONGEST_SILENCE_S):
                raise TimeoutError
            kind, *content = pipe.recv()
            if kind == "keys":
                pipe.send(_outcome(_keys_of, store, *content))
            elif kind == "done":
                for name, count in dataclasses.asdict(content[0]).items():
                    setattr(counts, name, getattr(counts, name) + count)
                return content[1]  # type: ignore[no-any-return]


def _portable(piece: Piece) -> Piece:
    data = piece.data() if callable(piece.data) else piece.data
    return piece._replace(data=data if isinstance(data, range) else bytes(data))


def _plan(memory: memoryview, _: None, pieces: list[Piece], part_size: int) -> list[PlannedPart]:
    return list(plan_parts(pieces, part_size, memory))


def _send(
    memory: memoryview, store: Store, upload: Upload, parts: list[PlannedPart], if_same: bool
) -> list[Sent]:
    chosen = (part for part in parts if not if_same or part.is_in(memory))
    return send_parts(store, upload, chosen, memory)


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        process.wait()


def _described(store: Store | None) -> Any:
    """With what it has learnt, and without its keys, which a function of the user's may give."""
    if not isinstance(store, RemoteStore):
        return store and LocalStore(
            store.scheme, store.bucket, dataclasses.replace(store.config, credentials=None)
        )
    names = "endpoint", "route", "clock_offset_s", "has_succeeded"
    learnt = {name: getattr(store.client, name) for name in names}
    return store.scheme, store.bucket, dataclasses.replace(store.config, credentials=None), learnt


def _keys_of(store: RemoteStore, is_first: bool) -> Credentials:
    keys: Any = store.client.keys
    if not is_first:  # they are about to expire, or were rejected
        keys.replace(keys.current(), is_stale=True)
    return keys.current()  # type: ignore[no-any-return]


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Exception | None, Any]:
    try:
        return None, function(*arguments)
    except Exception as error:
        return error, None


def serve() -> None:
    """The main loop of the helper process."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler may signal all of a job
        signal.signal(number, signal.SIG_IGN)
    pipe, descriptor, parent = Connection(int(sys.argv[1])), int(sys.argv[2]), os.getppid()
    sending, is_busy, memory = threading.Lock(), threading.Event(), memoryview(b"")

    def tell(*message: Any) -> None:
        with sending:
            pipe.send(message)

    def watch() -> None:
        """The pipe does not show the parent's death, since its forked workers hold it too."""
        with contextlib.suppress(OSError):
            while os.getppid() == parent:
                time.sleep(_HEARTBEAT_S)
                if is_busy.is_set():
                    tell("alive")
        os._exit(0)

    def store_for(described: Any) -> Any:
        if not isinstance(described, tuple):
            return described
        (scheme, bucket, config, learnt), asked = described, list[None]()

        def keys() -> Any:
            tell("keys", not asked)
            asked.append(None)
            failure, found = pipe.recv()
            if failure:
                raise failure
            return found

        own = config if config.anonymous else dataclasses.replace(config, credentials=keys)
        store = class_of(scheme, "store")(scheme, bucket, own)
        vars(store.client).update(learnt)
        return store

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            size, described, environment, function, arguments = pipe.recv()
            is_busy.set()
            os.environ.clear()
            os.environ.update(environment)
            if size != len(memory):
                memory = SharedMemory(os.dup(descriptor), writable=False).view
            before: Counters = dataclasses.replace(counts)
            failure, store = _outcome(store_for, described)
            outcome = (failure, None) if failure else _outcome(function, memory, store, *arguments)
            is_busy.clear()
            tell("done", counts - before, outcome)
