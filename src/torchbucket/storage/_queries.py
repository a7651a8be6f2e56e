"""The queries of web addresses, which may hold secrets, and so are kept apart from them.

A location never has its query. So no message, log, manifest or fingerprint has one, and a file
stays the same file when it is signed again. Requests look it up here.

- A signature is kept under its file, or under the start that a folder's or pattern's files share.
- Any other part of a query may say which file is meant. So its digest goes before the host, as in
  `https://1f0c...@host/`.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import re

_SIGNATURE = re.compile(r"(?i)sig|authorization|(x-\w+-|q-)?signature")
_ABOUT_SIGNATURE = re.compile(
    r"(?i)(x-(amz|goog|oss|bce|cos|obs|xet)|q)-(?!process).*|response-.*|x-id"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|dd|es|ig|k(oid|tid|t|e|s|v)|[au]{2}oid|cid)|rsc[cdelt]"  # Azure's
    r"|authorization|signature|expires|policy|key-pair-id|security-token|\w*access(key)?id"
)


def remember_query(scheme: str, host: str, path: str, query: str) -> str:
    """Keep an address's query, and return what stands for its host in the location."""
    pairs = [(pair.partition("=")[0], pair) for pair in query.split("&")]
    rest = [pair for name, pair in pairs if not _ABOUT_SIGNATURE.fullmatch(name)]
    # A signature comes with its terms, or as in BOS holds them. A lone one may be a file's id.
    has_terms = len(pairs) - len(rest) > 1 or query.startswith("authorization=")
    if not (has_terms and any(_SIGNATURE.fullmatch(name) for name, _ in pairs)):
        rest, path = [query], ""
    if rest:
        host = f"{hashlib.sha256('&'.join(rest).encode()).hexdigest()[:16]}@{host}"
    table, (start, brace, _) = known_queries(), path.partition("{")
    name = f"{scheme}://{host}/{start}"
    if brace or name.endswith("/"):
        for older in [each for each in table if each.startswith(name)] if path or not rest else ():
            del table[older]
        name += "{"
    table[name] = query
    return host


def query_of(scheme: str, host: str, path: str) -> str:
    table, place = known_queries(), f"{scheme}://{host}/"
    names = (path, *(path[:end] + "{" for end in range(len(path), -1, -1))) if table else ()
    return next((table[place + name] for name in names if place + name in table), "")


def known_queries() -> dict[str, str]:
    """multiprocessing hands this to every process that it starts, and to nothing else."""
    settings: dict[str, dict[str, str]] = vars(multiprocessing.current_process())["_config"]
    return settings.setdefault("torchbucket queries", {})
