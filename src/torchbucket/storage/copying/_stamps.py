"""Whether a destination already has a file's content. When in doubt, it has not.

No clocks are compared. Every copy carries a stamp of the version that it was made from: in a
bucket as metadata, and in a local file as the nanoseconds of its time, which any edit changes.
"""

from __future__ import annotations

import hashlib
import os
import re

from torchbucket._errors import AccessError, NotFoundError
from torchbucket.storage._store import ObjectInfo, Store, content_tag
from torchbucket.storage.http._messages import Op, Pause

CLOCK_TICK_S = 0.02  # a file that changes twice within this may keep its time
_SECOND = 10**9
_MD5 = re.compile(r"[0-9a-fA-F]{32}")
_PIECE = 8 << 20


def stamp_of(store: Store, info: ObjectInfo) -> int:
    version = f"{content_tag(info.etag).lower()} {info.size}"
    if store.is_local:  # unlike the time of modification, no tool can put these back
        status = os.stat(info.key)
        version += f" {status.st_ctime_ns} {status.st_ino}"
    return int.from_bytes(hashlib.blake2b(version.encode(), digest_size=8).digest(), "big")


def stamped_time_ns(stamp: int, modified_s: float) -> int:
    return int(modified_s) * _SECOND + stamp % _SECOND


def origin_text(stamp: int, modified_s: float) -> str:
    return f"{stamp:016x}-{max(0, int(modified_s))}"


def original_time_s(origin: str) -> int | None:
    seconds = origin.partition("-")[2]
    return int(seconds) if seconds.isdecimal() and len(seconds) < 12 else None


def has_plain_etag(info: ObjectInfo) -> bool:
    return bool(_MD5.fullmatch(info.etag))


def is_same(source: Store, info: ObjectInfo, target: Store, found: ObjectInfo) -> Op[bool]:
    """Either may be a copy of the other. The cheapest proofs come first."""
    if info.size != found.size or not info.size:
        return info.size == found.size
    sides = [(target, found, source, info), (source, info, target, found)]
    for store, own, other_store, other in sides:
        nanoseconds = os.stat(own.key).st_mtime_ns % _SECOND if store.is_local else None
        if nanoseconds == stamp_of(other_store, other) % _SECOND:
            return True
    for store, own, other_store, other in sides:
        if not store.is_local and has_plain_etag(own):
            # An ETag need not be an MD5, so only a match proves anything.
            content = (yield from _md5(other_store, other)) if other_store.is_local else other.etag
            if content.lower() == own.etag.lower():
                return True
    for store, own, other_store, other in sides:
        if not store.is_local:
            try:
                details = yield from store.inspect(own.key)
            except (AccessError, NotFoundError):
                continue
            if details.origin.startswith(f"{stamp_of(other_store, other):016x}-"):
                return True
    return False


def _md5(store: Store, info: ObjectInfo) -> Op[str]:
    digest = hashlib.md5(usedforsecurity=False)
    for start in range(0, info.size, _PIECE):
        if start:
            yield Pause(0.001, False)  # so that other transfers keep moving
        digest.update((yield from store.read(info, start, min(info.size, start + _PIECE))))
    return digest.hexdigest()
