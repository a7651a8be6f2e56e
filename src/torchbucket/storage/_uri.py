"""Locations: URIs with one of the providers' schemes, and plain paths."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from torchbucket._errors import ConfigError
from torchbucket.storage._providers import PROVIDERS, bucket_schemes
from torchbucket.storage._queries import remember_query

Uri = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_LOST_SLASH = re.compile(r"(\w+):[/\\]")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_HOST = re.compile(r"([0-9a-f]{16}@)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+])(:\d{1,5})?")
_REPOSITORY = re.compile(
    r"(?:models/|(datasets/|spaces/)|(?!(?:models|datasets|spaces)/))([\w.-]+/[\w.-]+)"
    r"(@(?:refs/convert/[\w-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.ASCII | re.DOTALL,
)


class Location(NamedTuple):
    """For local files the scheme is "file", there is no bucket, and the key is an absolute path."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return self.key if self.scheme == "file" else f"{self.scheme}://{self.bucket}/{self.key}"


def parse_uri(uri: Uri) -> Location:
    """Split a URI. A bucket's key is taken as it stands: `%`, `?` and `#` mean nothing special."""
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"expected a URI or a path, not {uri!r}")
    match = _SCHEME.match(text.lstrip())
    if not match:
        if (lost := _LOST_SLASH.match(text)) and lost[1].lower() in PROVIDERS.keys() - {"file"}:
            raise ConfigError(f"{text!r} needs '//' after the scheme; pathlib drops one, use a str")
        return _local(text)
    scheme, rest = match[1].lower(), text.lstrip()[match.end() :]
    bucket, _, key = rest.partition("/")
    if scheme == "file":
        if bucket not in ("", "localhost"):
            raise ConfigError(f"{text!r} names a host; a local file is file:///absolute/path")
        return _local(unquote(f"/{key}"))
    # The rest stays out of these messages: it may hold a password or a signature.
    if scheme in ("http", "https"):
        bucket, key = _on_the_web(scheme, rest)
    elif scheme == "hf":
        bucket, key = _on_the_hub(rest)
    elif scheme not in PROVIDERS:
        _require_fsspec(scheme, bucket)
    elif "@" in bucket or ":" in bucket:
        raise ConfigError(f"write {scheme}://BUCKET/KEY; keys and endpoints go in a StoreConfig")
    elif not _BUCKET.fullmatch(bucket):
        raise ConfigError(f"{bucket!r} is not a bucket name; write {scheme}://BUCKET/KEY")
    if not key.isascii() and any("\ud800" <= character <= "\udfff" for character in key):
        raise ConfigError(f"the key {key!r} is not valid Unicode")
    return Location(scheme, bucket, key)


def is_in_bucket(value: object) -> bool:
    """Whether it is a URI with one of the stores' schemes, and not a local path."""
    match = isinstance(value, str) and _SCHEME.match(value)
    return bool(match and match[1].lower() in bucket_schemes())


def bare_scheme(uri: str) -> str:
    """The scheme of a URI that has nothing after it, such as "s3://"; else "".

    For file:// and fsspec's schemes it is "" too, since that is their top folder.
    """
    match = _SCHEME.fullmatch(uri.strip())
    return match[1].lower() if match and match[1].lower() in PROVIDERS.keys() - {"file"} else ""


def as_folder(key: str) -> str:
    """The prefix of everything inside `key`, so that `flowers` never matches `flowers_old/`."""
    return key if not key or key.endswith("/") else f"{key}/"


def _on_the_web(scheme: str, rest: str) -> tuple[str, str]:
    address, _, query = rest.strip().partition("#")[0].partition("?")
    host, _, path = address.partition("/")
    if not _HOST.fullmatch(host):
        raise ConfigError(f"write {scheme}://HOST/PATH, with no user or password")
    return remember_query(scheme, host.lower(), path, query) if query else host.lower(), path


def _on_the_hub(rest: str) -> tuple[str, str]:
    """The repository with its revision takes the place of a bucket."""
    if not (match := _REPOSITORY.fullmatch(rest)) or {".", ".."} & {*match[2].split("/")}:
        raise ConfigError(
            "write hf://datasets/OWNER/NAME[@REVISION]/PATH, or hf://OWNER/NAME/PATH for a model"
        )
    return "".join(filter(None, match.groups()[:3])), match[4] or ""


def _require_fsspec(scheme: str, host: str) -> None:
    known: list[str] = []
    with contextlib.suppress(ImportError):
        import fsspec

        known = [*fsspec.available_protocols(), *fsspec.registry]
    if scheme not in known:
        own = ", ".join(f"{each}://" for each in PROVIDERS if each != "file")
        raise ConfigError(f"{scheme}:// is not known; use {own}, a scheme of fsspec's or a path")
    if ":" in host.rpartition("@")[0]:
        raise ConfigError(
            f"a password in a URI would show in logs; set FSSPEC_{scheme.upper()}_PASSWORD instead"
        )


def _local(path: str) -> Location:
    absolute = os.path.abspath(os.path.expanduser(path))
    return Location("file", "", as_folder(absolute) if path.endswith("/") else absolute)
