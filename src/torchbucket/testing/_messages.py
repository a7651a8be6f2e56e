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
    """One request as the server saw it. `Server.take_log` returns these.

    Attributes:
        operation: What was asked for, named as for `Fault.operation`, or "unknown".
        key: The object's key, or "" if the request is for a bucket, as a listing is.
        status: The HTTP status of the reply.
        query: The parameters in the request's query, decoded.
        headers: The request's headers, by their names in lower case.
        concurrent: How many requests were being served when this one arrived, itself included.
        sent: The size of the reply's body in bytes, before any fault cuts it. For "head" it is the
            size that a "get" would have had.
        fault: The kind of the fault that hit it, or None.
    """

    operation: str
    key: str
    status: int
    query: dict[str, str]
    headers: dict[str, str]
    concurrent: int
    sent: int
    fault: str | None
