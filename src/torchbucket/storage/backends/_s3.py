"""The S3 dialect, which OBS speaks too: Signature Version 4 and XML."""

from __future__ import annotations

import base64
import binascii
import hashlib
import html
import re
import time
from collections.abc import Mapping, Sequence
from urllib.parse import unquote_plus
from xml.etree.ElementTree import Element

from torchbucket.storage._config import Credentials
from torchbucket.storage._store import Page, Part, Upload
from torchbucket.storage.backends._dialect import (
    BucketInfo,
    Call,
    Listed,
    MultipartDialect,
    Refusal,
    bare_etag,
    md5_header,
)
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._signing import Signer, v4_signer
from torchbucket.storage.backends._xml import parse_xml, take_rows

_EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
_XML = {"content-type": "application/xml"}
_COLUMNS = "Key", "Size", "ETag", "LastModified"
_BROKEN_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")


class Session(Credentials):
    """The keys that a directory bucket of S3 Express hands out for five minutes."""


class S3(MultipartDialect):
    prefix, payer_header = "x-amz-", "request-payer"
    setting_headers: Mapping[str, str] = {
        "storage_class": "storage-class",
        "encryption": "server-side-encryption",
        "encryption_key": "server-side-encryption-aws-kms-key-id",
    }

    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        headers = {"host": endpoint.host, **self.request_headers, **call.headers}
        if not credentials:
            return headers, None
        headers["x-amz-date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        # A body is covered by its signed MD5 or CRC32, which spares a second pass over it.
        headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD" if call.body else _EMPTY_SHA256
        if credentials.session_token:
            kind = "s3session" if isinstance(credentials, Session) else "security"
            headers[f"x-amz-{kind}-token"] = credentials.session_token
        keys = credentials.access_key_id, credentials.secret_access_key
        service = "s3express" if endpoint.is_express else "s3"
        return headers, v4_signer(headers, *keys, endpoint.region, service)

    def refusal(self, body: bytes) -> Refusal | None:
        if b"<Error" not in body.lstrip()[:1024]:
            return None
        try:
            root = parse_xml(body, "Error")
        except ValueError:
            return None
        return Refusal(*(root.findtext(name, "") for name in ("Code", "Message", "Region")))

    def crc32_header(self, crc: int) -> dict[str, str]:
        return {"x-amz-checksum-crc32": base64.b64encode(crc.to_bytes(4, "big")).decode()}

    def list_call(
        self, endpoint: Endpoint, prefix: str, delimiter: str, after: str, token: str, limit: int
    ) -> Call:
        query = {"prefix": prefix, "delimiter": delimiter, "max-keys": str(limit)}
        if endpoint.url_encoding:
            query["encoding-type"] = "url"
        if endpoint.list_version == 1:
            query["marker"] = after
        else:
            query["list-type"] = "2"
            query["continuation-token" if token else "start-after"] = token or after
        return Call("GET", query={name: value for name, value in query.items() if value})

    def parse_listing(self, body: bytes) -> Listed:
        rows, rest = take_rows(body.decode(), "Contents", "CommonPrefixes", _COLUMNS)
        keys, sizes, etags, times = rows
        root = parse_xml(rest.encode(), "ListBucketResult")
        folders = [row.findtext("Prefix", "") for row in root.findall("CommonPrefixes")]
        marker = root.findtext("NextMarker", "")
        if root.findtext("EncodingType") == "url":
            keys, folders, marker = _unquoted(keys), _unquoted(folders), unquote_plus(marker)
        page = Page(keys, list(map(int, sizes)), list(map(bare_etag, etags)), folders, times)
        token = root.findtext("NextContinuationToken", "")
        is_v2 = bool(token) or root.find("KeyCount") is not None
        return Listed(page.checked(), _is_truncated(root), token, is_v2, marker)

    def list_buckets_call(self, endpoint: Endpoint, cursor: Mapping[str, str]) -> Call:
        # AWS refuses a request without a limit if the account may have over 10,000 buckets.
        limit = {"max-buckets": "1000"} if endpoint.pages_buckets else {}
        return Call("GET", query={**limit, **cursor})

    def parse_buckets(self, body: bytes) -> tuple[list[BucketInfo], dict[str, str]]:
        root = parse_xml(body, "ListAllMyBucketsResult")
        buckets = [
            BucketInfo(
                row.findtext("Name", ""),
                row.findtext("BucketRegion") or row.findtext("Location", ""),
                row.findtext("CreationDate", ""),
            )
            for row in root.findall("Buckets/Bucket")
        ]
        if root.find("IsTruncated") is None:  # AWS's token alone says that there are more
            token = root.findtext("ContinuationToken")
            return buckets, {"continuation-token": token} if token else {}
        if not _is_truncated(root):
            return buckets, {}
        if token := root.findtext("NextContinuationToken"):
            return buckets, {"continuation-token": token}
        last = buckets[-1].name if buckets else ""
        return buckets, {"marker": root.findtext("NextMarker") or last}  # OSS and COS

    def create_call(self, upload: Upload) -> Call:
        headers = self.metadata(upload.mark, upload.origin, upload.headers)
        if upload.checksum == "crc32":
            headers["x-amz-checksum-algorithm"] = "CRC32"
        return Call("POST", upload.key, {"uploads": ""}, headers, b"")

    def complete_call(self, upload: Upload, parts: Sequence[Part]) -> Call:
        rows = "".join(
            f'<Part><PartNumber>{part.number}</PartNumber><ETag>"{_escape(part.etag)}"</ETag>'
            + (f"<ChecksumCRC32>{part.checksum}</ChecksumCRC32>" if part.checksum else "")
            + "</Part>"
            for part in parts
        )
        body = f"<CompleteMultipartUpload>{rows}</CompleteMultipartUpload>".encode()
        return Call("POST", upload.key, {"uploadId": upload.upload_id}, _XML, body, is_slow=True)

    def parse_field(self, body: bytes, name: str) -> str:
        value = parse_xml(body).findtext(name)
        if value is None:
            raise KeyError(name)
        return value

    def list_uploads_call(self, prefix: str, after: Upload | None) -> Call:
        markers = {"key-marker": after.key, "upload-id-marker": after.upload_id} if after else {}
        return Call("GET", query={"uploads": "", "prefix": prefix, **markers})

    def parse_uploads(self, body: bytes) -> tuple[list[Upload], bool]:
        root = parse_xml(body, "ListMultipartUploadsResult")
        rows = root.findall("Upload")
        uploads = [Upload(row.findtext("Key", ""), row.findtext("UploadId", "")) for row in rows]
        return uploads, _is_truncated(root)

    def delete_call(self, keys: Sequence[str]) -> Call:
        rows = "".join(f"<Object><Key>{_escape(key)}</Key></Object>" for key in keys)
        body = f"<Delete><Quiet>true</Quiet>{rows}</Delete>".encode()
        return Call("POST", "", {"delete": ""}, _XML | md5_header(body), body, is_slow=True)

    def parse_undeleted(self, body: bytes) -> dict[str, str]:
        rows = parse_xml(body, "DeleteResult").findall("Error") if body.strip() else []  # OSS
        return {row.findtext("Key", ""): row.findtext("Code", "") for row in rows}


def _is_truncated(root: Element) -> bool:
    return root.findtext("IsTruncated", "").strip().lower() == "true"


def _unquoted(keys: list[str]) -> list[str]:
    joined = "\0".join(keys).replace("+", " ")
    if _BROKEN_ESCAPE.search(joined) or "%00" in joined or not keys:
        return [unquote_plus(key, errors="strict") for key in keys]
    # Quoted-printable is the same code with "=" for "%", and its decoder is written in C.
    quoted = joined.replace("=", "%3D").replace("%", "=")
    return binascii.a2b_qp(quoted.encode()).decode().split("\0")


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;").replace("\n", "&#10;")
