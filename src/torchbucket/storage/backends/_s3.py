"""The S3 dialect, which OBS speaks too: Signature Version 4 and XML."""

from __future__ import annotations

import base64
import binascii
import hashlib
import html
import re
import time
from collections.abc import Sequence
from urllib.parse import unquote_plus
from xml.etree.ElementTree import Element, ParseError, fromstring

from torchbucket.storage._config import Credentials
from torchbucket.storage._store import Page, Part, Upload
from torchbucket.storage.backends._dialect import (
    Call,
    Dialect,
    Listed,
    Refusal,
    bare_etag,
    md5_header,
)
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._signing import Signer, v4_signer

_EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
_XML = {"content-type": "application/xml"}
_ENTITY = re.compile(r"&(#?\w{1,8});")
_BROKEN_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
_DEFAULT_NAMESPACE = re.compile(rb"""\sxmlns=(?:"[^"]*"|'[^']*')""")


class S3(Dialect):
    prefix = "x-amz-"

    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        headers = {"host": endpoint.host, **call.headers}
        if not credentials:
            return headers, None
        headers["x-amz-date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        # A body is covered by its signed MD5 or CRC32, which spares a second pass over it.
        headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD" if call.body else _EMPTY_SHA256
        if credentials.session_token:
            headers["x-amz-security-token"] = credentials.session_token
        keys = credentials.access_key_id, credentials.secret_access_key
        return headers, v4_signer(headers, *keys, endpoint.region)

    def refusal(self, body: bytes) -> Refusal | None:
        if b"<Error" not in body.lstrip()[:1024]:
            return None
        try:
            root = _parse(body, "Error")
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
        (keys, sizes, etags, times), rest = _take_rows(body.decode())
        root = _parse(rest.encode(), "ListBucketResult")
        folders = [row.findtext("Prefix", "") for row in root.findall("CommonPrefixes")]
        marker = root.findtext("NextMarker", "")
        if root.findtext("EncodingType") == "url":
            keys, folders, marker = _unquoted(keys), _unquoted(folders), unquote_plus(marker)
        page = Page(keys, list(map(int, sizes)), list(map(bare_etag, etags)), folders, times)
        token = root.findtext("NextContinuationToken", "")
        is_v2 = bool(token) or root.find("KeyCount") is not None
        return Listed(page.checked(), _is_truncated(root), token, is_v2, marker)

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
        value = _parse(body).findtext(name)
        if value is None:
            raise KeyError(name)
        return value

    def list_uploads_call(self, prefix: str, after: Upload | None) -> Call:
        markers = {"key-marker": after.key, "upload-id-marker": after.upload_id} if after else {}
        return Call("GET", query={"uploads": "", "prefix": prefix, **markers})

    def parse_uploads(self, body: bytes) -> tuple[list[Upload], bool]:
        root = _parse(body, "ListMultipartUploadsResult")
        rows = root.findall("Upload")
        uploads = [Upload(row.findtext("Key", ""), row.findtext("UploadId", "")) for row in rows]
        return uploads, _is_truncated(root)

    def delete_call(self, keys: Sequence[str]) -> Call:
        rows = "".join(f"<Object><Key>{_escape(key)}</Key></Object>" for key in keys)
        body = f"<Delete><Quiet>true</Quiet>{rows}</Delete>".encode()
        return Call("POST", "", {"delete": ""}, _XML | md5_header(body), body, is_slow=True)

    def parse_undeleted(self, body: bytes) -> dict[str, str]:
        rows = _parse(body, "DeleteResult").findall("Error") if body.strip() else []  # OSS
        return {row.findtext("Key", ""): row.findtext("Code", "") for row in rows}


def _parse(body: bytes, root_name: str | None = None) -> Element:
    body = body.lstrip()
    if b"<!DOCTYPE" in body[:1024]:
        raise ValueError("expected XML without a document type")
    # Vendors' namespaces differ, and plain names keep ElementTree on its fast path.
    body = _DEFAULT_NAMESPACE.sub(b"", body[:256], count=1) + body[256:]
    try:
        root = fromstring(body)
    except ParseError as error:
        raise ValueError(f"broken XML: {error}") from None
    if root_name not in (None, root.tag):
        raise ValueError(f"expected <{root_name}>, found <{root.tag}>")
    return root


def _is_truncated(root: Element) -> bool:
    return root.findtext("IsTruncated", "").strip().lower() == "true"


def _take_rows(text: str) -> tuple[list[list[str]], str]:
    """Cut a listing's `<Contents>` out, as columns. A tree of them is far slower."""
    start, stop = text.find("<Contents>"), text.rfind("</Contents>") + len("</Contents>")
    if start < 0:
        return [[], [], [], []], text
    rows, columns = text[start:stop], []
    count = rows.count("<Contents>")
    for name in ("Key", "Size", "ETag"):
        cells = re.findall(f"<{name}>([^<]*)</", rows)
        if len(cells) != count and name == "ETag":  # it is optional
            found = (re.search("<ETag>([^<]*)</", row) for row in rows.split("<Contents>")[1:])
            cells = [match[1] if match else "" for match in found]
        if len(cells) != count:
            raise ValueError(f"{count} objects, but {len(cells)} of <{name}>")
        # XML cannot hold NUL, so the whole column can be unescaped at once.
        joined = "\0".join(cells).replace("&quot;", '"').replace("&#34;", '"')
        columns.append(_ENTITY.sub(_character, joined).split("\0"))
        if len(columns[-1]) != count:
            raise ValueError(f"a NUL in <{name}>")
    times = re.findall("<LastModified>([^<]*)</", rows)
    columns.append(times if len(times) == count else [""] * count)
    folders = re.findall("<CommonPrefixes>.*?</CommonPrefixes>", rows, re.DOTALL)
    return columns, "".join([text[:start], *folders, text[stop:]])


def _character(entity: re.Match[str]) -> str:
    name = entity[1]
    if name.startswith("#"):
        return chr(int(name[2:], 16) if name[1] == "x" else int(name[1:]))
    return {"amp": "&", "lt": "<", "gt": ">", "apos": "'"}[name]


def _unquoted(keys: list[str]) -> list[str]:
    joined = "\0".join(keys).replace("+", " ")
    if _BROKEN_ESCAPE.search(joined) or "%00" in joined or not keys:
        return [unquote_plus(key, errors="strict") for key in keys]
    # Quoted-printable is the same code with "=" for "%", and its decoder is written in C.
    quoted = joined.replace("=", "%3D").replace("%", "=")
    return binascii.a2b_qp(quoted.encode()).decode().split("\0")


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;").replace("\n", "&#10;")
