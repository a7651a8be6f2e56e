"""Request signatures, as pure functions: bce-auth-v1, AWS Signature Version 4 and Azure's.

Each takes headers with lower-case names, and returns a function that gives `Authorization` from the
method, the escaped path, the query and the lines of further headers.

The GETs of one second have the same headers, so all that depends on those is worked out once.
"""

from __future__ import annotations

import base64
import hmac
import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from urllib.parse import parse_qsl, quote

Signer = Callable[..., str]

# In place of an access key's id, these say that the secret is a token of that kind.
BEARER, SAS = "Bearer", "SAS"
_AZURE_SIGNED = (
    "content-encoding", "content-language", "content-length", "content-md5", "content-type", "date",
    "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range",
)  # fmt: skip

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
    keyed = hmac.new(key.encode(), digestmod="sha256")
    head = f"{prefix}/{';'.join(sorted(headers))}/"

    def sign(method: str, path: str, query: str, more: Sequence[str] = ()) -> str:
        query = query and "&".join(sorted(query.split("&")))
        mac = keyed.copy()
        mac.update(f"{method}\n{path}\n{query}\n{lines}".encode())
        return head + mac.hexdigest()

    return sign


def v4_signer(
    headers: Mapping[str, str], key_id: str, secret: str, region: str, service: str = "s3"
) -> Signer:
    stamp, names = headers["x-amz-date"], ";".join(sorted(headers))
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in sorted(headers))
    tail = f"{lines}\n{names}\n{headers['x-amz-content-sha256']}"
    scope = f"{stamp[:8]}/{region}/{service}/aws4_request"
    key = f"AWS4{secret}".encode()
    for step in scope.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    keyed = hmac.new(key, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode(), "sha256")
    head = f"AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={names}, Signature="

    def sign(method: str, path: str, query: str, more: Sequence[str] = ()) -> str:
        mac = keyed.copy()
        mac.update(sha256(f"{method}\n{path}\n{query}\n{tail}".encode()).hexdigest().encode())
        return head + mac.hexdigest()

    return sign


def azure_signer(headers: Mapping[str, str], account: str, key: bytes) -> Signer:
    # Azure sorts without hyphens, and puts an underscore before digits.
    own = sorted(headers, key=lambda name: name.replace("-", "").replace("_", "!"))
    lines = "".join(f"{n}:{headers[n].strip()}\n" for n in own if n.startswith("x-ms-"))
    keyed, usual = hmac.new(key, digestmod="sha256"), {n: headers.get(n, "") for n in _AZURE_SIGNED}

    def sign(method: str, path: str, query: str, more: Sequence[str] = ()) -> str:
        values = usual.copy()
        for name, _, value in (line.partition(": ") for line in more):
            if name.lower() in values:
                values[name.lower()] = value
        if query:
            path += "".join(f"\n{n}:{v}" for n, v in parse_qsl(query, keep_blank_values=True))
        mac = keyed.copy()
        mac.update("\n".join([method, *values.values(), f"{lines}/{account}{path}"]).encode())
        return f"SharedKey {account}:{base64.b64encode(mac.digest()).decode()}"

    return sign


def _escape(text: str) -> str:
    return quote(text, safe="")
