"""Azure Blob Storage: its dialect, and uploads in blocks.

An upload has no existence of its own there. Blocks are put under names that no other upload has,
and those that are never committed are dropped by Azure after a week.
"""

from __future__ import annotations

import base64
import re
import secrets
from collections.abc import Mapping, Sequence
from email.utils import formatdate
from urllib.parse import unquote

from torchbucket._errors import AccessError
from torchbucket.storage._config import Credentials
from torchbucket.storage._store import Checksum, Page, Part, Upload
from torchbucket.storage.backends._client import ignore_reply
from torchbucket.storage.backends._dialect import (
    BucketInfo,
    Call,
    Dialect,
    Listed,
    Refusal,
    bare_etag,
)
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.storage.backends._signing import BEARER, SAS, Signer, azure_signer
from torchbucket.storage.backends._xml import parse_xml, take_rows
from torchbucket.storage.http._messages import Body, Op

_VERSION = "2021-12-02"
_PAGE_FACTOR = 5  # its pages hold 5,000
_COLUMNS = "Name", "Content-Length", "Etag", "Last-Modified"
_BLOB = re.compile("<Blob>.*?</Blob>", re.DOTALL)
_DIRECTORY = "<ResourceType>directory<"
_ESCAPED_NAME = re.compile(r'<Name Encoded="true">([^<]*)')
_IS_ESCAPED = "\ufdd0"  # a Unicode noncharacter, so no name starts with it
_S3_CODES = {
    "BlobArchived": "InvalidObjectState",
    "BlobNotFound": "NoSuchKey",
    "ContainerNotFound": "NoSuchBucket",
    "InvalidAuthenticationInfo": "ExpiredToken",
    "Md5Mismatch": "BadDigest",
    "OperationTimedOut": "RequestTimeout",
    "PublicAccessNotPermitted": "AccessDenied",
    "ResourceNotFound": "AccessDenied",  # what a private container says to a request without keys
}


class Azure(Dialect):
    prefix, signs_region = "x-ms-", False
    setting_headers: Mapping[str, str] = {
        "storage_class": "access-tier",
        "encryption_key": "encryption-scope",
    }

    def unaddressable(self, key: str, endpoint: Endpoint) -> str:
        if "\\" in key or any(part.endswith(".") for part in key.split("/")):
            return "Azure changes a name that has a backslash, or a part that ends in a dot"
        return ""

    def metadata(self, mark: str, origin: str, kept: Mapping[str, str]) -> dict[str, str]:
        """The names of metadata are identifiers there."""
        headers = {}
        for name, value in super().metadata(mark, origin, kept).items():
            if (own := name.removeprefix("x-ms-meta-")) == name:
                headers[f"x-ms-blob-{name}"] = value
            else:
                headers["x-ms-meta-" + re.sub(r"\W|^(?=\d)", "_", own)] = value
        return headers

    def kept_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        kept = super().kept_headers(headers).items()
        return {name.replace("meta-torchbucket_", "meta-torchbucket-"): v for name, v in kept}

    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        headers = {
            "x-ms-version": _VERSION,
            "x-ms-date": formatdate(now, usegmt=True),
            **call.headers,
        }
        if call.method == "PUT" and not call.query:
            headers["x-ms-blob-type"] = "BlockBlob"
        if not credentials or credentials.access_key_id == SAS:
            return headers, None
        if credentials.access_key_id == BEARER:
            return headers | {"authorization": f"Bearer {credentials.secret_access_key}"}, None
        try:
            key = base64.b64decode(credentials.secret_access_key, validate=True)
        except ValueError:
            raise AccessError("the key of the Azure account is not base64; copy it again") from None
        length = {"content-length": str(len(call.body))} if call.body else {}
        return headers, azure_signer(headers | length, credentials.access_key_id, key)

    def refusal(self, body: bytes) -> Refusal | None:
        if b"<Error" not in body[:1024]:
            return None
        try:
            root = parse_xml(body, "Error")
        except ValueError:
            return None
        code, detail = root.findtext("Code", ""), root.findtext("AuthenticationErrorDetail", "")
        if "date header too" in detail:
            code = "RequestTimeTooSkewed"
        return Refusal(_S3_CODES.get(code, code), root.findtext("Message", "").partition("\n")[0])

    def list_call(
        self, endpoint: Endpoint, prefix: str, delimiter: str, after: str, token: str, limit: int
    ) -> Call:
        query = {"restype": "container", "comp": "list", "prefix": prefix, "marker": token}
        query |= {"delimiter": delimiter, "maxresults": str(limit * _PAGE_FACTOR)}
        return Call("GET", query={name: value for name, value in query.items() if value})

    def parse_listing(self, body: bytes) -> Listed:
        text = _ESCAPED_NAME.sub(rf"<Name>{_IS_ESCAPED}\1", body.decode("utf-8-sig"))
        if _DIRECTORY in text:
            # An account with a hierarchical namespace lists its folders as empty blobs.
            text = _BLOB.sub(lambda row: "" if _DIRECTORY in row[0] else row[0], text)
        (keys, sizes, etags, times), rest = take_rows(text, "Blob", "BlobPrefix", _COLUMNS)
        root = parse_xml(rest.encode(), "EnumerationResults")
        folders = [name.text or "" for name in root.findall("Blobs/BlobPrefix/Name")]
        if _IS_ESCAPED in text:
            keys, folders = (
                [unquote(name[1:]) if name.startswith(_IS_ESCAPED) else name for name in names]
                for names in (keys, folders)
            )
        page = Page(keys, list(map(int, sizes)), list(map(bare_etag, etags)), folders, times)
        marker = root.findtext("NextMarker", "")
        return Listed(page.checked(), bool(marker), marker)

    def list_buckets_call(self, endpoint: Endpoint, cursor: Mapping[str, str]) -> Call:
        return Call("GET", query={"comp": "list", **cursor})

    def parse_buckets(self, body: bytes) -> tuple[list[BucketInfo], dict[str, str]]:
        """Azure tells only when a container's settings last changed, not when it was made."""
        root = parse_xml(body, "EnumerationResults")
        containers = [
            BucketInfo(row.findtext("Name", ""), "", row.findtext("Properties/Last-Modified", ""))
            for row in root.findall("Containers/Container")
        ]
        marker = root.findtext("NextMarker")
        return containers, {"marker": marker} if marker else {}


class AzureStore(RemoteStore):
    can_list_from_key = False

    def create_upload(
        self, key: str, *, for_copy: bool = False, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[Upload]:
        yield from ()
        return Upload(
            self._call_for("PUT", key).key, secrets.token_hex(15), "", "md5", origin, headers
        )

    def put_part(
        self, upload: Upload, number: int, offset: int, data: Body, checksum: Checksum = None
    ) -> Op[Part]:
        name = base64.b64encode(f"{upload.upload_id}{number:06}".encode()).decode()
        headers = dict(checksum or self.checksum(data, "md5"))
        if scope := self.config.encryption_key:
            headers["x-ms-encryption-scope"] = scope
        call = Call("PUT", upload.key, {"comp": "block", "blockid": name}, headers, data)
        yield from self.client.send(call, ignore_reply)
        return Part(number, name)

    def complete_upload(self, upload: Upload, parts: Sequence[Part]) -> Op[None]:
        """After a lost reply the blocks are committed ones, which "Latest" finds too."""
        rows = "".join(f"<Latest>{part.etag}</Latest>" for part in parts)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{rows}</BlockList>'.encode()
        headers = self._dialect.metadata("", upload.origin, upload.headers)
        headers |= self._dialect.new_object_headers | self.checksum(body, "md5")
        call = Call("PUT", upload.key, {"comp": "blocklist"}, headers, body, is_slow=True)
        yield from self.client.send(call, ignore_reply)

    def abort_upload(self, upload: Upload) -> Op[None]:
        yield from ()

    def list_uploads(self, prefix: str) -> Op[list[Upload]]:
        yield from ()
        return []
