"""What a wire dialect provides: pure functions from calls to requests and from replies to values.

Parsers raise `ValueError`, `KeyError` or `TypeError` for a reply that makes no sense.
"""

from __future__ import annotations

import base64
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchbucket._errors import ConfigError
from torchbucket.storage._config import SENT_AS_HEADERS, Credentials, StoreConfig
from torchbucket.storage._store import Page, Part, Upload
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._signing import Signer
from torchbucket.storage.http._messages import Body, Response, views_of

MARK = "torchbucket-upload"
ORIGIN = "torchbucket-origin"
_ABOUT_CONTENT = (
    "cache-control", "content-disposition", "content-encoding", "content-language", "content-type",
)  # fmt: skip


class Call(NamedTuple):
    """A request before it is addressed and signed. All of `headers` get signed."""

    method: str
    key: str = ""
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: Body | None = None
    is_slow: bool = False


class Refusal(NamedTuple):
    code: str = ""
    message: str = ""
    region: str = ""


class Listed(NamedTuple):
    page: Page
    is_truncated: bool
    token: str = ""  # V2's cursor
    is_v2: bool = False
    marker: str = ""  # where to go on, which only an empty page leaves in doubt


class BucketInfo(NamedTuple):
    name: str
    region: str  # or "", if the store does not say
    created: str  # as the store gave it; see `seconds_of`


class Dialect(ABC):
    prefix: str  # of the vendor's own headers
    signs_region = True
    setting_headers: Mapping[str, str]  # by setting for new objects, its header without `prefix`
    payer_header = ""

    def __init__(self, config: StoreConfig) -> None:
        self.new_object_headers: dict[str, str] = {}
        self.request_headers: dict[str, str] = {}
        for name in SENT_AS_HEADERS:
            if not (value := getattr(config, name)):
                continue
            if name == "requester_pays":
                header, headers = self.payer_header, self.request_headers
            else:
                header, headers = self.setting_headers.get(name, ""), self.new_object_headers
            if not header:
                raise ConfigError(f"the setting {name} does not apply to this kind of store")
            headers[self.prefix + header] = "requester" if value is True else value

    def unaddressable(self, key: str, endpoint: Endpoint) -> str:
        """Why a request for `key` would not reach an object of that name, or ""."""
        return ""

    def metadata(self, mark: str, origin: str, kept: Mapping[str, str]) -> dict[str, str]:
        """The headers that are stored with an object. `kept` is as from `kept_headers`."""
        values = {**kept, f"meta-{MARK}": mark, f"meta-{ORIGIN}": origin}
        return {self.prefix * n.startswith("meta-") + n: v for n, v in values.items() if v}

    def metadata_in(self, response: Response, name: str) -> str:
        """The value of `MARK` or `ORIGIN` in a reply about an object."""
        return self.kept_headers(response.headers()).get(f"meta-{name}", "")

    def kept_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Those of an object's headers that belong to a copy too, without the vendor's prefix."""
        return {
            name.removeprefix(self.prefix): value
            for name, value in headers.items()
            if (name in _ABOUT_CONTENT or name.startswith(f"{self.prefix}meta-"))
            and (name + value).isascii()  # stores do not agree on how to sign any other
            and value != "aws-chunked"  # says how it was uploaded, not what it is
        }

    @abstractmethod
    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        """The headers of a request, and what signs it unless it is anonymous."""

    @abstractmethod
    def refusal(self, body: bytes) -> Refusal | None:
        """The error in a body, if it is an error document."""

    @abstractmethod
    def list_call(
        self, endpoint: Endpoint, prefix: str, delimiter: str, after: str, token: str, limit: int
    ) -> Call: ...

    @abstractmethod
    def parse_listing(self, body: bytes) -> Listed: ...

    def list_buckets_call(self, endpoint: Endpoint, cursor: Mapping[str, str]) -> Call:
        return Call("GET", query=cursor)

    @abstractmethod
    def parse_buckets(self, body: bytes) -> tuple[list[BucketInfo], dict[str, str]]:
        """The buckets, and the cursor: the query for the next ones, which is empty at the end."""


class MultipartDialect(Dialect):
    """Of a store that has S3's uploads in parts, and its batch delete."""

    @abstractmethod
    def crc32_header(self, crc: int) -> dict[str, str]: ...

    @abstractmethod
    def create_call(self, upload: Upload) -> Call: ...

    @abstractmethod
    def complete_call(self, upload: Upload, parts: Sequence[Part]) -> Call: ...

    @abstractmethod
    def parse_field(self, body: bytes, name: str) -> str:
        """A top-level field of a reply, by its S3 name."""

    @abstractmethod
    def list_uploads_call(self, prefix: str, after: Upload | None) -> Call: ...

    @abstractmethod
    def parse_uploads(self, body: bytes) -> tuple[list[Upload], bool]:
        """The uploads, and whether there are more."""

    @abstractmethod
    def delete_call(self, keys: Sequence[str]) -> Call: ...

    @abstractmethod
    def parse_undeleted(self, body: bytes) -> dict[str, str]:
        """The error code for each key that a batch delete reports."""


def md5_header(data: Body) -> dict[str, str]:
    digest = hashlib.md5(usedforsecurity=False)
    for view in views_of(data):
        digest.update(view)
    return {"content-md5": base64.b64encode(digest.digest()).decode()}


def bare_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')
