"""Request signatures, as pure functions: bce-auth-v1 and AWS Signature Version 4.

Both take a path that is already escaped and headers with lower-case names, sign all of those
headers, and return the value of `Authorization`. They run once for every sample.
"""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote

_needs_no_escape = re.compile(r"[A-Za-z0-9._~/-]*").fullmatch


def escape_path(path: str) -> str:
    return path if _needs_no_escape(path) else quote(path)


def encode_query(query: Mapping[str, str]) -> str:
    """The query in SigV4's canonical form, which is also how we send it."""
    return "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))


def sign_bos(
    method: str,
    path: str,
    query: str,
    headers: Mapping[str, str],
    key_id: str,
    secret: str,
    lifetime_s: int = 1800,
) -> str:
    prefix = f"bce-auth-v1/{key_id}/{headers['x-bce-date']}/{lifetime_s}"
    lines = sorted(filter(None, map(_bos_line, headers.items())))
    if query:
        query = "&".join(sorted(query.split("&")))
    mac = _bos_mac(secret, prefix).copy()
    mac.update("\n".join([method, path, query, *lines]).encode())
    return f"{prefix}/{';'.join(sorted(headers))}/{mac.hexdigest()}"


def sign_v4(
    method: str,
    path: str,
    query: str,
    headers: Mapping[str, str],
    key_id: str,
    secret: str,
    region: str,
) -> str:
    stamp = headers["x-amz-date"]
    lines, names = _v4_headers(tuple(headers.items()))
    canonical = f"{method}\n{path}\n{query}\n{lines}\n{names}\n{headers['x-amz-content-sha256']}"
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    mac = _v4_mac(secret, scope).copy()
    mac.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
    return (
        f"AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={names}, "
        f"Signature={mac.hexdigest()}"
    )


@lru_cache(64)
def _bos_line(header: tuple[str, str]) -> str:
    name, value = header[0], header[1].strip()
    return f"{quote(name, safe='')}:{quote(value, safe='')}" if value else ""


@lru_cache(16)
def _bos_mac(secret: str, prefix: str) -> hmac.HMAC:
    key = hmac.digest(secret.encode(), prefix.encode(), "sha256").hex()
    return hmac.new(key.encode(), digestmod="sha256")


@lru_cache(16)
def _v4_headers(headers: tuple[tuple[str, str], ...]) -> tuple[str, str]:
    ordered = sorted(headers)
    lines = "".join(f"{name}:{' '.join(value.split())}\n" for name, value in ordered)
    return lines, ";".join(name for name, _ in ordered)


@lru_cache(16)
def _v4_mac(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for step in scope.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
