"""Baidu BOS's native dialect: bce-auth-v1 and JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from torchbucket.storage._config import Credentials
from torchbucket.storage._store import Page, Part, Upload
from torchbucket.storage.backends._dialect import (
    BucketInfo,
    Call,
    Listed,
    MultipartDialect,
    Refusal,
    bare_etag,
)
from torchbucket.storage.backends._endpoint import Endpoint
from torchbucket.storage.backends._signing import Signer, bos_signer

_JSON = {"content-type": "application/json; charset=utf-8"}


class Bos(MultipartDialect):
    prefix, signs_region = "x-bce-", False
    setting_headers: Mapping[str, str] = {
        "storage_class": "storage-class",
        "encryption": "server-side-encryption",
        "encryption_key": "server-side-encryption-bos-kms-key-id",
    }

    def unaddressable(self, key: str, endpoint: Endpoint) -> str:
        if key == "/" or not {".", ".."}.isdisjoint(key.split("/")):
            return "BOS allows no key that is '/' or has '.' or '..' between slashes"
        if endpoint.root == "/" and key in ("v1", "v1/", "V1", "V1/"):
            return f"BOS takes /{key} for the version of its API, and so for the bucket itself"
        return ""

    def headers(
        self, call: Call, endpoint: Endpoint, credentials: Credentials | None, now: int
    ) -> tuple[dict[str, str], Signer | None]:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
        headers = {"host": endpoint.host, "x-bce-date": stamp, **call.headers}
        if not credentials:
            return headers, None
        if credentials.session_token:
            headers["x-bce-security-token"] = credentials.session_token
        return headers, bos_signer(
            headers, credentials.access_key_id, credentials.secret_access_key
        )

    def refusal(self, body: bytes) -> Refusal | None:
        try:
            document = _parse(body)
            return Refusal(str(document["code"]), str(document.get("message", "")))
        except (ValueError, KeyError):
            return None

    def crc32_header(self, crc: int) -> dict[str, str]:
        return {"x-bce-content-crc32": str(crc)}

    def list_call(
        self, endpoint: Endpoint, prefix: str, delimiter: str, after: str, token: str, limit: int
    ) -> Call:
        query = {"prefix": prefix, "delimiter": delimiter, "marker": after, "maxKeys": str(limit)}
        return Call("GET", query={name: value for name, value in query.items() if value})

    def parse_listing(self, body: bytes) -> Listed:
        document = _parse(body)
        rows = document.get("contents") or []
        page = Page(
            [str(row["key"]) for row in rows],
            [int(row["size"]) for row in rows],
            [bare_etag(str(row.get("eTag") or "")) for row in rows],
            [str(row["prefix"]) for row in document.get("commonPrefixes") or []],
            [str(row.get("lastModified", "")) for row in rows],
        )
        return Listed(
            page.checked(),
            bool(document["isTruncated"]),
            marker=str(document.get("nextMarker") or ""),
        )

    def parse_buckets(self, body: bytes) -> tuple[list[BucketInfo], dict[str, str]]:
        """BOS has no pages of buckets."""
        document = _parse(body)
        if not document.keys() & {"owner", "buckets"}:
            raise ValueError("expected a list of buckets")
        return [
            BucketInfo(
                str(row["name"]), str(row.get("location") or ""), str(row.get("creationDate") or "")
            )
            for row in document.get("buckets") or []
        ], {}

    def create_call(self, upload: Upload) -> Call:
        # What describes the content is given now, and user metadata on completing.
        headers = {"content-type": "application/octet-stream"}
        headers |= {n: v for n, v in upload.headers.items() if not n.startswith("meta-")}
        return Call("POST", upload.key, {"uploads": ""}, headers, b"")

    def complete_call(self, upload: Upload, parts: Sequence[Part]) -> Call:
        body = json.dumps({"parts": [{"partNumber": p.number, "eTag": p.etag} for p in parts]})
        kept = {n: v for n, v in upload.headers.items() if n.startswith("meta-")}
        headers = _JSON | self.metadata(upload.mark, upload.origin, kept)
        query = {"uploadId": upload.upload_id}
        return Call("POST", upload.key, query, headers, body.encode(), is_slow=True)

    def parse_field(self, body: bytes, name: str) -> str:
        return str(_parse(body)[name[0].lower() + name[1:]])

    def list_uploads_call(self, prefix: str, after: Upload | None) -> Call:
        marker = {"keyMarker": after.key} if after else {}
        return Call("GET", query={"uploads": "", "prefix": prefix, **marker})

    def parse_uploads(self, body: bytes) -> tuple[list[Upload], bool]:
        document = _parse(body)
        uploads = [Upload(row["key"], row["uploadId"]) for row in document.get("uploads") or []]
        return uploads, bool(document.get("isTruncated"))

    def delete_call(self, keys: Sequence[str]) -> Call:
        body = json.dumps({"objects": [{"key": key} for key in keys]}, ensure_ascii=False)
        return Call("POST", query={"delete": ""}, headers=_JSON, body=body.encode(), is_slow=True)

    def parse_undeleted(self, body: bytes) -> dict[str, str]:
        rows = _parse(body).get("errors") if body.strip() else None
        return {row["key"]: row["code"] for row in rows or []}


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object")
    return document
