"""`run.json`: what a run was started with, and whether it still runs. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchbucket import storage
from torchbucket._errors import DataError, Error, NotFoundError, StoreError
from torchbucket.storage import StoreConfig
from torchbucket.train._changes import plain_setting

NAME = "run.json"
_FORMAT, _VERSION = "torchbucket.status", 1
_LARGEST = 16 << 20
_EVERY_S = 60.0
_MISSED_BEATS = 5
_MOST_JOBS = 1000


@contextlib.contextmanager
def telling_status(
    output: str,
    facts: Callable[[], Mapping[str, Any]],
    require_owner: Callable[[], None],
    config: StoreConfig | None,
) -> Iterator[None]:
    """Say every minute that the run is alive, and at the end how it has ended.

    What `facts` gives as "job" is added to the list of the run's jobs.
    """
    store, key = storage.connect(output + NAME, config)
    process, has_ended = {"machine": _machine(), "pid": os.getpid()}, threading.Event()

    def write(state: str) -> None:
        head = {"format": _FORMAT, "version": _VERSION, "state": state, "at_s": time.time()}
        own = dict(facts())
        own["jobs"] = [*earlier[-_MOST_JOBS:], own.pop("job")]
        text = json.dumps({**head, **process, **own}, indent=1, default=plain_setting)
        require_owner()
        storage.run(store.put, key, text.encode() + b"\n")

    def beat() -> None:
        while not has_ended.wait(_EVERY_S):
            with contextlib.suppress(Error):  # training meets the same fault, and tells of it
                write("running")

    try:
        earlier = (_document(output, config) or {}).get("jobs", [])
    except _ForeignError:  # another program's file, which is not ours to replace
        yield
        return
    write("running")
    (thread := threading.Thread(target=beat, name="status", daemon=True)).start()
    try:
        yield
    except BaseException as error:
        has_ended.set()
        is_store_away = isinstance(error, StoreError) and not isinstance(error, NotFoundError)
        if not is_store_away:
            thread.join()
            with contextlib.suppress(Error):
                write("failed" if isinstance(error, Exception) else "stopped")
        raise
    has_ended.set()
    thread.join()
    write("finished")


def read_status(output: str, config: StoreConfig | None) -> dict[str, Any] | None:
    """A run that says it is running, and shows no sign of it, has the state "killed"."""
    try:
        document = _document(output, config)
    except _ForeignError:
        return None
    if document and document["state"] == "running" and not _is_alive(document):
        document["state"] = "killed"
    return document


def settings_in(status: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its config, or else of its Executor, under dotted names such as "optimizer.lr"."""
    notes = status["notes"]
    return dict(_dotted(notes.get("config") or status["settings"] | notes))


def _dotted(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{above}{name}.")
        else:
            yield above + name, value


class _ForeignError(Exception):
    pass


def _document(output: str, config: StoreConfig | None) -> dict[str, Any] | None:
    store, key = storage.connect(output + NAME, config)
    try:
        document = json.loads(storage.run(store.get, key, _LARGEST)[1] or b"")
        if document["format"] != _FORMAT:
            raise _ForeignError
    except NotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _ForeignError from None
    if document["version"] > _VERSION:
        raise DataError(f"{output}{NAME} has version {document['version']}; upgrade torchbucket")
    return document  # type: ignore[no-any-return]


def _is_alive(document: Mapping[str, Any]) -> bool:
    if document["machine"] == _machine():
        try:
            os.kill(document["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return bool(time.time() - document["at_s"] < _MISSED_BEATS * _EVERY_S)


def _machine() -> str:
    """Containers may share a host name and not their process ids."""
    space = "/proc/self/ns/pid"
    return socket.gethostname() + (f" {os.stat(space).st_ino}" if os.path.exists(space) else "")
