"""The messages between operations and the transport.

An operation is a generator that does no network I/O itself. It yields

- a `Route`, and is resumed when a connection on that route is free;
- then a `Request`, signed only now so that the signature is fresh, and is sent the `Response`;
- a `Pause`, and is resumed when that has passed;
- or `Together`, and is resumed when those operations have ended.

So retries, ranges and parts read as plain loops, while one thread runs hundreds of them.
"""

from __future__ import annotations

import enum
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torchbucket.storage.http._outage import Outage

T = TypeVar("T")
Bytes = bytes | memoryview


@dataclass(slots=True)
class Gathered:
    """A body that lies in several places, with its checksum."""

    views: list[memoryview]
    size: int
    crc32: int

    def __len__(self) -> int:
        return self.size


Body = Bytes | Gathered


def views_of(body: Body) -> list[memoryview]:
    return body.views if isinstance(body, Gathered) else [memoryview(body)]


@dataclass(frozen=True)
class Route:
    """The settings that requests must share in order to share connections."""

    origin: str
    ca_file: str | None  # None: do not verify
    proxy: str = field(repr=False)
    max_requests: int
    stall_timeout_s: float
    duplicate_slow_requests: bool

    def __hash__(self) -> int:
        return hash(self.origin)


@dataclass(slots=True)  # built faster than a named tuple
class Request:
    method: str
    url: str
    headers: list[str]
    body: Body | None
    max_bytes: int  # a longer reply is broken off
    into: memoryview | None  # where the body goes, if not into new bytes
    is_slow: bool  # the store works for long before it answers
    outage: Outage  # is told if the route falls silent


class Pause(NamedTuple):
    duration_s: float
    throttled: bool


class Together(NamedTuple):
    """Operations to run side by side. They must raise nothing; see `run_together`."""

    operations: list[Op[None]]


class Failure(enum.Enum):
    UNREACHABLE = enum.auto()  # no connection came about
    UNTRUSTED = enum.auto()  # the certificate did not verify
    BROKEN = enum.auto()  # reset, cut or stalled
    TOO_LONG = enum.auto()  # more than `max_bytes`


class Response:
    """Whatever arrived, which after a failure may be a status and part of a body, or nothing."""

    __slots__ = ("_head", "_lower_head", "body", "failure", "reason", "status")

    def __init__(
        self, status: int, head: bytes, body: Bytes, failure: Failure | None, reason: str
    ) -> None:
        self.status, self.body, self.failure, self.reason = status, body, failure, reason
        self._head, self._lower_head = head, head.lower()

    def header(self, name: str) -> str:
        """A header's value by its lower-case name, or "". Only those asked for are parsed."""
        at = self._lower_head.rfind(f"\n{name}:".encode())
        if at < 0:
            return ""
        return (
            self._head[at + len(name) + 2 : self._head.find(b"\n", at + 1)]
            .strip()
            .decode("latin-1")
        )

    def headers(self) -> dict[str, str]:
        """All of them, by lower-case name."""
        pairs = (line.partition(":") for line in self._head.decode("latin-1").split("\n"))
        return {name.lower(): value.strip() for name, colon, value in pairs if colon}

    def is_transformed(self) -> bool:
        """Whether the body may not be the stored bytes: R2 and GCS say so when they unpack."""
        head = self._lower_head
        return (
            b"\netag: w/" in head or b"\nx-goog-stored-content-encoding: gzip" in head
        ) and b"\ncontent-encoding:" not in head

    def time(self, name: str) -> float:
        """A header's date in seconds since 1970, or 0."""
        from email.utils import mktime_tz, parsedate_tz  # slow to import

        try:
            return mktime_tz(date) if (date := parsedate_tz(self.header(name))) else 0.0
        except (ValueError, TypeError, OverflowError):
            return 0.0


Op = Generator[Route | Request | Pause | Together, Any, T]


def run_together(operations: Iterable[Op[None]], most: int) -> Op[None]:
    """Run `most` operations at a time. After an error no more are begun, and it is raised."""
    waiting, errors = iter(operations), list[Exception]()

    def take_turns() -> Op[None]:
        try:
            while not errors and (operation := next(waiting, None)):
                yield from operation
        except Exception as error:
            errors.append(error)

    yield Together([take_turns() for _ in range(most)])
    if errors:
        raise errors[0]
