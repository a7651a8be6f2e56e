"""What this machine has sent of an output folder, and what follows from that. No I/O."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from zlib_ng import zlib_ng

from torchbucket.job._writing import is_checkpoint
from torchbucket.storage import ObjectInfo

_NUMBER = re.compile(r"(?<![a-z])[0-9a-f]{8,}(?![a-z])|\d+(?:\.\d+)?(?:e-?\d+)?")
_NUMBERED_FOLDER = re.compile(r"(ckpt|checkpoint)[^/\d]*\d[^/]*/", re.IGNORECASE)  # text files too


@dataclass
class Ledger:
    """The versions of an output folder's files that are sent, or are in doubt.

    Attributes:
        copies: By name, oldest first: the local version that was sent or fetched, its size, and
            for a log its checksum.
        torn: By name, a version that may be half written.
        unconfirmed: The same, but it counts as whole if the job succeeds.
        left_alone: By name, a local version that an earlier job sent. Its copy may be newer.
        earlier: The names of those copies that an earlier job made.
    """

    copies: dict[str, tuple[str, int, int | None]] = field(default_factory=dict)
    torn: dict[str, str] = field(default_factory=dict)
    unconfirmed: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    earlier: dict[str, None] = field(default_factory=dict)
    uploads: int = 0

    def record(self, name: str, version: str, size: int, log: bytes | None) -> None:
        self.copies.pop(name, None)
        self.torn.pop(name, None)
        self.unconfirmed.pop(name, None)
        self.earlier.pop(name, None)
        self.copies[name] = version, size, None if log is None else zlib_ng.crc32(log)

    def has(self, name: str, info: ObjectInfo) -> bool:
        version = self.copies[name][0] if name in self.copies else self.left_alone.get(name)
        return version == info.etag

    def size_of(self, name: str) -> int:
        return self.copies[name][1] if name in self.copies else 0

    def is_extended_by(self, name: str, log: bytes) -> bool:
        _, size, checksum = self.copies.get(name, ("", 0, 0))
        return len(log) >= size and zlib_ng.crc32(log[:size]) == checksum

    def rotated_out(self, present: Collection[str], waiting: Collection[str]) -> list[str]:
        """Checkpoints that are gone, where this job later sent one that differs only in numbers."""
        if any(is_checkpoint(name) and _series(name) != name for name in waiting):
            return []  # a checkpoint of several files may be only partly there
        continued, gone = set(), []
        for name in reversed(self.copies):
            if not (is_checkpoint(name) or _NUMBERED_FOLDER.search(name)):
                continue
            if name in present and name not in self.earlier:
                continued.add(_series(name))
            elif name not in present and _series(name) in continued:
                gone.append(name)
        return gone


def _series(name: str) -> str:
    return _NUMBER.sub("/", name)
