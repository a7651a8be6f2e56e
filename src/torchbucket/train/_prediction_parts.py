"""The results that a `predict` has so far, kept beside its output until that is whole.

A part's name has a digest of the model and the inputs, so no other job's results are ever used.
The format is in docs/formats.md.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torchbucket import storage
from torchbucket._errors import AccessError
from torchbucket._util.progress import say
from torchbucket.storage import Future, ObjectInfo, StoreConfig, Uri

_VERSION = 1
_EVERY_S = 10.0
_NAME = re.compile(r"([0-9a-f]{32})-(\d{12})\.json")


class PredictionParts:
    """`identity` gives plain values that differ whenever the results could."""

    def __init__(
        self, output: Uri, config: StoreConfig | None, identity: Callable[[], Any]
    ) -> None:
        self._store, key = storage.connect(output, config)
        folder, slash, name = key.rpartition("/")
        self._prefix, self._identity = f"{folder}{slash}.{name}.parts/", identity
        self._keys: list[str] = []
        self._rows: list[Any] = []
        self._done, self._due_s = 0, time.monotonic() + _EVERY_S
        self._is_permitted = self._store.can_list

    def replay(self, take: Callable[[list[Any]], None]) -> int:
        """Hand over the results of the first so many inputs, and return that number."""
        infos: list[ObjectInfo] = []
        with self._if_permitted():
            pages = self._store.scan(self._prefix) if self._is_permitted else ()
            infos = [i for page in pages for i in page if _NAME.fullmatch(i.key, len(self._prefix))]
        self._keys, by_key = [info.key for info in infos], {info.key: info for info in infos}
        while by_key and (info := by_key.pop(self._next_key(), None)):
            try:
                rows = json.loads(storage.run(self._store.read, info, 0, info.size))
            except ValueError:  # damaged, so these are predicted again
                break
            take(rows)
            self._done += len(rows)
        if self._done:
            say(f"Going on after the {self._done:,} results in {self._store.uri(self._prefix)}")
        return self._done

    def add(self, rows: list[Any]) -> None:
        if not self._is_permitted:
            return
        self._rows += rows
        if time.monotonic() >= self._due_s:
            with self._if_permitted():
                storage.run(
                    self._store.put, key := self._next_key(), json.dumps(self._rows).encode()
                )
                self._keys.append(key)
            self._done, self._rows = self._done + len(self._rows), []
            self._due_s = time.monotonic() + _EVERY_S

    def remove(self) -> None:
        with self._if_permitted():
            list(storage.run_all(Future(self._store.delete, key) for key in set(self._keys)))
            if self._keys and self._store.is_local:
                storage.run(self._store.delete, self._prefix)

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(ascii((_VERSION, self._identity())).encode()).hexdigest()[:32]

    def _next_key(self) -> str:
        return f"{self._prefix}{self._digest}-{self._done:012}.json"

    @contextlib.contextmanager
    def _if_permitted(self) -> Any:
        """Keys that may write only the output must still predict."""
        try:
            yield
        except AccessError:
            self._is_permitted = False
