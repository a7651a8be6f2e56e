"""Requests and replies as the parts of the server hand them to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

Chunk = bytes | memoryview


@dataclass(slots=True)
class Request:
    method: str
    path: str  # percent-decoded
    query: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: Chunk
    target: str  # the path and query as they came
    bucket: str = ""
    key: str = ""


@dataclass(slots=True)
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: Sequence[Chunk] = ()


class Refusal(Exception):
    """An error reply, before a dialect gives it a form."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str = "",
        headers: dict[str, str] | None = None,
        details: dict[str, str] | None = None,
    ) -> None:
        self.status, self.code, self.message = status, code, message or code
        self.headers, self.details = headers or {}, details or {}


@dataclass(frozen=True)
class LoggedRequest:
    """One request as the server saw it."""

    operation: str
    key: str
    status: int
    query: dict[str, str]
    headers: dict[str, str]
    concurrent: int  # requests being served when it arrived, itself included
    sent: int  # the bytes in the body of its reply
