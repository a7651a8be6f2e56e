"""What is in a cache file. The keys are described in docs/formats.md.

A record is stored under a digest of what the sample is, so it can never be served for another.
A view is one dataset's list of records; it exists so that a cache can be opened without a source.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import lmdb

from torchbucket._errors import DataError
from torchbucket.data.cache._environment import Environment, open_environment
from torchbucket.data.cache._records import decode, is_intact

VERSION = 1
RECORD, LINK, FILE_DIGEST, VIEW, COUNT, ORIGINS = b"r", b"l", b"f", b"v", b"n", b"o"
SHORTCUT = b"s"
SOURCE_STATE, WITHOUT_SOURCE = b"#state", b"#without-source"
_VERSION_KEY = b"#version"
MISSING: Any = object()


@dataclass
class View:
    id: str
    name: str
    length: int
    fingerprint: str
    classes: list[str] | None
    used_at: float = 0.0

    def link(self, index: int) -> bytes:
        return LINK + bytes.fromhex(self.id) + index.to_bytes(8, "big")


class Database:
    """One cache file. It opens at first use in each process, and pickles as its path."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._environment: Environment | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path,)

    @property
    def environment(self) -> Environment | None:
        if self._environment is None or self._environment.is_closed:
            self._environment = open_environment(self.path)
            version = self._environment and self.get(_VERSION_KEY)
            if version and version != str(VERSION).encode():
                self._environment = None
                raise DataError(
                    f"{self.path} is a cache of version {version!r}; upgrade torchbucket"
                )
        return self._environment

    @property
    def is_writable(self) -> bool:
        return self.environment is not None and self.environment.is_locked

    def get(self, key: bytes) -> bytes | None:
        if (environment := self.environment) is None:
            return None
        with environment.lmdb.begin() as transaction:
            return transaction.get(key)

    def has(self, keys: list[bytes]) -> list[bool]:
        if (environment := self.environment) is None:
            return [False] * len(keys)
        with environment.lmdb.begin(buffers=True) as transaction:
            return list(map(transaction.cursor().set_key, keys))  # touches no page of the value

    def read(self, key: bytes, *, is_link: bool = False) -> Any:
        """The sample under `key`, or under the key that it links to. A damaged one is MISSING."""
        if (environment := self.environment) is None:
            return MISSING
        with environment.lmdb.begin(buffers=True) as transaction:
            if is_link and not (key := bytes(transaction.get(key) or b"")):
                return MISSING
            record = transaction.get(key)
            if record is not None and not environment.is_locked:
                # Without the lock, another user's job could be reusing these pages.
                record = memoryview(bytes(record))
            return decode(record) if record is not None and is_intact(key, record) else MISSING

    def write(self, entries: Mapping[bytes, bytes | bytearray], limit: int | None = None) -> bool:
        """Store all entries, or none and return False if the file would grow beyond `limit`."""
        environment = self.environment
        assert environment
        with environment.writing() as transaction:
            growth = sum(len(key) + len(value) for key, value in entries.items())
            if limit is not None and environment.size() + growth > limit:
                return False
            transaction.put(_VERSION_KEY, str(VERSION).encode(), overwrite=False)
            for key, value in entries.items():
                if key.startswith(LINK) and transaction.get(key) is None:
                    _add_to_count(transaction, key, 1)
                # Another worker may have stored the same record since we looked.
                old = transaction.get(key) if key.startswith(RECORD) else None
                if old is None or not is_intact(key, memoryview(old)):
                    transaction.put(key, value)
        return True

    def register(self, view: View, origins: list[str]) -> None:
        view.used_at, name = time.time(), bytes.fromhex(view.id)
        notes = {VIEW + name: asdict(view), ORIGINS + name: origins}
        self.write({key: json.dumps(note).encode() for key, note in notes.items()})

    def views(self) -> list[View]:
        return [View(**json.loads(bytes(value))) for _, value in self._entries(VIEW)]

    def count(self, view: View) -> int:
        return int(self.get(COUNT + bytes.fromhex(view.id)) or 0)

    def drop_damaged(self) -> tuple[int, int]:
        """Remove the records that fail their checksums. Returns the counts of all and of those."""
        checks = ((key, is_intact(key, record)) for key, record in self._entries(RECORD))
        total, damaged = 0, set()
        for key, is_sound in checks:
            total += 1
            if not is_sound:
                damaged.add(key)
        if damaged and self.is_writable and self.environment:
            links = [key for key, target in self._entries(LINK) if bytes(target) in damaged]
            with self.environment.writing() as transaction:
                for key in [*damaged, *links]:
                    if transaction.delete(key) and key.startswith(LINK):
                        _add_to_count(transaction, key, -1)
        return total, len(damaged)

    def _entries(self, kind: bytes) -> Iterator[tuple[bytes, memoryview]]:
        if (environment := self.environment) is None:
            return
        with environment.lmdb.begin(buffers=True) as transaction:
            cursor = transaction.cursor()
            found = cursor.set_range(kind)
            while found and (key := bytes(cursor.key())).startswith(kind):
                yield key, cursor.value()
                found = cursor.next()


def _add_to_count(transaction: lmdb.Transaction, link: bytes, change: int) -> None:
    key = COUNT + link[1:-8]
    transaction.put(key, str(int(transaction.get(key) or 0) + change).encode())
