"""Request signatures, as pure functions: bce-auth-v1 and AWS Signature Version 4.

Both take headers with lower-case names and return a function from (method, escaped path, query)
to the value of `Authorization`. Thousands of GETs a second share their headers, and so the work.
"""

from __future__ import annotations

import hmac
import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from urllib.parse import quote

Signer = Callable[[str, str, str], str]

_needs_no_escape = re.compile(r"[A-Za-z0-9._~/-]*").fullmatch


def escape_path(path: str) -> str:
    return path if _needs_no_escape(path) else quote(path)


def encode_query(query: Mapping[str, str]) -> str:
    """The query in SigV4's canonical form, which is also how we send it."""
    return "&".join(f"{name}={_escape(value)}" for name, value in sorted(query.items()))


def bos_signer(
    headers: Mapping[str, str], key_id: str, secret: str, lifetime_s: int = 1800
) -> Signer:
    prefix = f"bce-auth-v1/{key_id}/{headers['x-bce-date']}/{lifetime_s}"
    values = {name: value.strip() for name, value in headers.items() if value.strip()}
    lines = "\n".join(sorted(f"{_escape(name)}:{_escape(value)}" for name, value in values.items()))
    key = hmac.digest(secret.encode(), prefix.encode(), "sha256").hex()
    keyed, head = (
        hmac.new(key.encode(), digestmod="sha256"),
        f"{prefix}/{';'.join(sorted(headers))}/",
    )

    def sign(method: str, path: str, query: str) -> str:
        query = query and "&".join(sorted(query.split("&")))
        mac = keyed.copy()
        mac.update(f"{method}\n{path}\n{query}\n{lines}".encode())
        return head + mac.hexdigest()

    return sign


def v4_signer(headers: Mapping[str, str], key_id: str, secret: str, region: str) -> Signer:
    stamp, names = headers["x-amz-date"], ";".join(sorted(headers))
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in sorted(headers))
    tail = f"{lines}\n{names}\n{headers['x-amz-content-sha256']}"
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    key = f"AWS4{secret}".encode()
    for step in scope.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    keyed = hmac.new(key, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode(), "sha256")
    head = f"AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={names}, Signature="

    def sign(method: str, path: str, query: str) -> str:
        mac = keyed.copy()
        mac.update(sha256(f"{method}\n{path}\n{query}\n{tail}".encode()).hexdigest().encode())
        return head + mac.hexdigest()

    return sign


def _escape(text: str) -> str:
    return quote(text, safe="")
