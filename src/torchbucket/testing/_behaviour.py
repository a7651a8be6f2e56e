"""What the server can be told to do: its network profile, vendor quirks and faults."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Operation = Literal[
    "get", "head", "put", "copy", "rename", "delete", "delete_many", "list", "head_bucket",
    "create_upload", "put_part", "copy_part", "complete_upload", "abort_upload", "list_uploads",
    "create_session", "list_buckets",
]  # fmt: skip

# `Fault` says what each does.
FaultKind = Literal[
    "throttle", "error", "error_in_200", "refuse", "redirect", "reset", "lost_reply", "cut",
    "stall", "late", "corrupt", "ignore_range", "stuck_cursor",
]  # fmt: skip

# `Server.configure` says what each does.
Quirk = Literal[
    "v1_listing_only", "v2_without_token", "encoded_marker_sticks", "virtual_host_only", "md5_only",
    "ignore_range_past_end", "ignore_if_match", "upper_case_etag", "equal_parts", "no_batch_delete",
    "no_part_copy", "lists_from_start", "lists_by_folders", "buckets_by_marker", "padded_replies",
    "bare_503", "empty_quiet_delete", "encoded_token", "unlisted_etags", "no_etags", "unpacks_gzip",
    "packs_replies",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """The server's standing settings. See `Server.configure`."""

    latency_s: float = 0.0
    bytes_per_s: float | None = None
    max_concurrent: int | None = None
    idle_timeout_s: float | None = None
    clock_offset_s: float = 0.0
    page_size: int = 1000
    region: str | None = None
    public: bool = False
    quirks: Collection[Quirk] = ()
    log: bool = True

    def __post_init__(self) -> None:
        for quirk in self.quirks:
            _require_one_of("quirk", quirk, Quirk)


@dataclass(frozen=True)
class Fault:
    """Something that goes wrong with some of a server's requests. Pass it to `Server.inject`.

    `kind` and `operation` may be given by position, and the others only by keyword.

    | Kind | Effect |
    |---|---|
    | "throttle" | The reply is 503 SlowDown, or 429 from BOS. |
    | "error" | The reply is 500 InternalError. |
    | "error_in_200" | The reply is an error document with the status 200. |
    | "refuse" | The reply is an error with `status` and `code`. |
    | "redirect" | The reply is a redirect to `location`, with `status`. |
    | "reset" | The connection is reset before the request takes effect. |
    | "lost_reply" | The request takes effect, and then the connection is reset. |
    | "cut" | The connection closes after half of the reply's body. |
    | "stall" | Nothing more is sent after half of the reply's body. |
    | "late" | The reply comes `delay_s` later. |
    | "corrupt" | One byte of the request's body is changed. |
    | "ignore_range" | The reply is the whole object, whatever range was asked for. |
    | "stuck_cursor" | A listing starts from the beginning, whatever page was asked for. |

    Attributes:
        kind: What goes wrong, as in the table.
        operation: The requests that it applies to: "get", "head", "put", "copy", "rename",
            "delete", "delete_many", "list", "head_bucket", "list_buckets", "create_upload",
            "put_part", "copy_part", "complete_upload", "abort_upload", "list_uploads" or
            "create_session". None means all.
        key: It applies only to requests whose object's key contains this text.
        after: How many of the matching requests pass unharmed first.
        times: The most requests that it hits. None means no limit.
        probability: The chance, from 0 to 1, that it hits each later matching request.
        delay_s: For "late", the delay in seconds.
        seed: The seed of the random numbers for `probability`.
        status: The HTTP status for "refuse" or "redirect". None means 403 or 307.
        code: For "refuse", the error's code, such as "AccessDenied". With "" the reply has no body.
        location: For "redirect", the address. If it has no path, the request's path and query are
            added.

    Raises:
        ValueError: The kind or the operation is unknown.
    """

    kind: FaultKind
    operation: Operation | None = None
    _: KW_ONLY
    key: str = ""
    after: int = 0
    times: int | None = 1
    probability: float = 1.0
    delay_s: float = 1.0
    seed: int = 0
    status: int | None = None
    code: str = ""
    location: str = ""

    def __post_init__(self) -> None:
        _require_one_of("fault", self.kind, FaultKind)
        if self.operation is not None:
            _require_one_of("operation", self.operation, Operation)


class ArmedFault:
    """A fault with its count of the requests that it has seen and hit."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self._seen = self._hits = 0
        self._random = random.Random(fault.seed)

    def hits(self, operation: str, key: str) -> bool:
        fault = self.fault
        if fault.operation not in (None, operation) or fault.key not in key:
            return False
        self._seen += 1
        if self._seen <= fault.after or self._hits == fault.times:
            return False
        if self._random.random() >= fault.probability:
            return False
        self._hits += 1
        return True


def _require_one_of(what: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"unknown {what} {value!r}; choose from {', '.join(get_args(choices))}")
