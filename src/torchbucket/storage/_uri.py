"""Locations: URIs with one of the providers' schemes, and plain paths."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from torchbucket._errors import ConfigError
from torchbucket.storage._providers import PROVIDERS, bucket_schemes

Uri = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_LOST_SLASH = re.compile(r"(\w+):[/\\]")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")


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
        if (lost := _LOST_SLASH.match(text)) and lost[1].lower() in bucket_schemes():
            raise ConfigError(f"{text!r} needs '//' after the scheme; pathlib drops one, use a str")
        return _local(text)
    scheme, rest = match[1].lower(), text.lstrip()[match.end() :]
    bucket, _, key = rest.partition("/")
    if scheme == "file":
        if bucket not in ("", "localhost"):
            raise ConfigError(f"{text!r} names a host; a local file is file:///absolute/path")
        return _local(unquote(f"/{key}"))
    # The rest stays out of these messages: it may hold a password or a signature.
    if scheme not in PROVIDERS:
        known = ", ".join(f"{each}://" for each in bucket_schemes())
        raise ConfigError(
            f"{scheme}:// is not supported; use {known} or a path. Other stores, "
            "such as OSS and COS, are s3:// with their endpoint"
        )
    if "@" in bucket or ":" in bucket:
        raise ConfigError(f"write {scheme}://BUCKET/KEY; keys and endpoints go in a StoreConfig")
    if not _BUCKET.fullmatch(bucket):
        raise ConfigError(f"{bucket!r} is not a bucket name; write {scheme}://BUCKET/KEY")
    if not key.isascii() and any("\ud800" <= character <= "\udfff" for character in key):
        raise ConfigError(f"the key {key!r} is not valid Unicode")
    return Location(scheme, bucket, key)


def is_in_bucket(value: object) -> bool:
    """Whether it is a URI with one of the stores' schemes, and not a local path."""
    match = isinstance(value, str) and _SCHEME.match(value)
    return bool(match and match[1].lower() in bucket_schemes())


def as_folder(key: str) -> str:
    """The prefix of everything inside `key`, so that `flowers` never matches `flowers_old/`."""
    return key if not key or key.endswith("/") else f"{key}/"


def _local(path: str) -> Location:
    absolute = os.path.abspath(os.path.expanduser(path))
    return Location("file", "", as_folder(absolute) if path.endswith("/") else absolute)
