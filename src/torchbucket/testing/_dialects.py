"""The two wire forms of the same operations: BOS's JSON and S3's XML."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote_plus
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from torchbucket.testing._behaviour import Behaviour
from torchbucket.testing._buckets import Blob, Bucket, Listing
from torchbucket.testing._messages import Refusal, Reply, Request

NamedBuckets = list[tuple[str, Bucket]]


class ListedPart(NamedTuple):
    number: int
    etag: str
    crc32: str | None


class Bos:
    header_prefix = "x-bce-"
    limit_parameter = "maxKeys"

    def error(self, refusal: Refusal) -> Reply:
        document = {"code": refusal.code, "message": refusal.message, "requestId": "loopback"}
        return self._reply(document, refusal.status)

    def cursor(self, request: Request, quirks: Collection[str]) -> str:
        return request.query.get("marker", "")

    def listing(self, request: Request, listing: Listing, quirks: Collection[str]) -> Reply:
        owner = {"id": "loopback", "displayName": "loopback"}
        document: dict[str, object] = {
            "name": request.bucket,
            "prefix": request.query.get("prefix", ""),
            "marker": request.query.get("marker", ""),
            "maxKeys": int(request.query.get("maxKeys", 1000)),
            "isTruncated": listing.last is not None,
            "contents": [
                {
                    "key": key,
                    "size": blob.size,
                    "eTag": blob.etag,
                    "lastModified": _iso(blob.modified),
                    "storageClass": "STANDARD",
                    "owner": owner,
                }
                for key, blob in listing.objects
            ],
        }
        if listing.last is not None:
            document["nextMarker"] = listing.last
        if request.query.get("delimiter"):
            document["commonPrefixes"] = [{"prefix": folder} for folder in listing.folders]
        return self._reply(document)

    def bucket_cursor(self, request: Request, quirks: Collection[str]) -> str:
        return ""

    def buckets(self, request: Request, buckets: NamedBuckets, behaviour: Behaviour) -> Reply:
        """All at once, since BOS has no pages of them."""
        rows = [
            {"name": name, "location": behaviour.region or "bj", "creationDate": _iso(each.created)}
            for name, each in buckets
        ]
        return self._reply({"owner": {"id": "loopback", "displayName": ""}, "buckets": rows})

    def uploads(self, request: Request, uploads: list[tuple[str, str]], more: bool) -> Reply:
        rows = [{"key": key, "uploadId": upload_id} for key, upload_id in uploads]
        return self._reply({"bucket": request.bucket, "uploads": rows, "isTruncated": more})

    def created(self, request: Request, upload_id: str) -> Reply:
        return self._reply({"bucket": request.bucket, "key": request.key, "uploadId": upload_id})

    def stored(self, request: Request, blob: Blob, root: str) -> Reply:
        where = {"bucket": request.bucket, "key": request.key, "location": request.path}
        return self._reply({**where, "eTag": blob.etag, "lastModified": _iso(blob.modified)})

    def deleted(self, missing: list[str]) -> Reply:
        errors = [{"key": key, "code": "NoSuchKey", "message": "No such key."} for key in missing]
        return self._reply({"errors": errors}) if errors else Reply()

    def parts_in(self, body: bytes) -> list[ListedPart]:
        return [ListedPart(p["partNumber"], p["eTag"], None) for p in json.loads(body)["parts"]]

    def keys_in(self, body: bytes) -> list[str]:
        return [row["key"] for row in json.loads(body)["objects"]]

    def _reply(self, document: object, status: int = 200) -> Reply:
        body = json.dumps(document, ensure_ascii=False).encode()
        return Reply(status, {"Content-Type": "application/json; charset=utf-8"}, [body])


class S3:
    header_prefix = "x-amz-"
    limit_parameter = "max-keys"

    def error(self, refusal: Refusal) -> Reply:
        content = _tags(
            Code=refusal.code, Message=refusal.message, RequestId="loopback", **refusal.details
        )
        return self._reply("Error", content, refusal.status)

    def cursor(self, request: Request, quirks: Collection[str]) -> str:
        query = request.query
        if "encoded_marker_sticks" in quirks and "encoding-type" in query:
            return ""
        if not self._answers_v2(request, quirks):
            return query.get("marker", "")
        if "continuation-token" in query:
            return base64.b64decode(query["continuation-token"], validate=True).decode()
        return query.get("start-after", "") * ("lists_from_start" not in quirks)

    def listing(self, request: Request, listing: Listing, quirks: Collection[str]) -> Reply:
        encoded = request.query.get("encoding-type") == "url"

        def text(key: str) -> str:
            return quote_plus(key, safe="/") if encoded else escape(key, {"\r": "&#13;"})

        def etag(blob: Blob) -> str:
            if "unlisted_etags" in quirks or "no_etags" in quirks:
                return ("<ETag/>", "<ETag></ETag>", "")[blob.size % 3]
            return f"<ETag>&quot;{blob.etag}&quot;</ETag>"

        content = [
            _tags(Name=request.bucket, IsTruncated=str(listing.last is not None).lower()),
            f"<Prefix>{text(request.query.get('prefix', ''))}</Prefix>",
            _tags(EncodingType="url") if encoded else "",
        ]
        if self._answers_v2(request, quirks):
            content.append(_tags(KeyCount=str(len(listing.objects) + len(listing.folders))))
            if listing.last is not None and "v2_without_token" not in quirks:
                token = base64.b64encode(listing.last.encode()).decode()
                if encoded and "encoded_token" in quirks:
                    token = quote_plus(token)
                content.append(_tags(NextContinuationToken=token))
        else:
            content.append(f"<Marker>{text(request.query.get('marker', ''))}</Marker>")
            if listing.last is not None and request.query.get("delimiter"):
                content.append(f"<NextMarker>{text(listing.last)}</NextMarker>")
        content += [
            f"<Contents><Key>{text(key)}</Key><LastModified>{_iso(blob.modified)}</LastModified>"
            f"{etag(blob)}<Size>{blob.size}</Size>"
            "<StorageClass>STANDARD</StorageClass></Contents>"
            for key, blob in listing.objects
        ]
        content += [
            f"<CommonPrefixes><Prefix>{text(folder)}</Prefix></CommonPrefixes>"
            for folder in listing.folders
        ]
        return self._reply("ListBucketResult", "".join(content))

    def bucket_cursor(self, request: Request, quirks: Collection[str]) -> str:
        if "buckets_by_marker" in quirks:
            return request.query.get("marker", "")
        return base64.b64decode(request.query.get("continuation-token", ""), validate=True).decode()

    def buckets(self, request: Request, buckets: NamedBuckets, behaviour: Behaviour) -> Reply:
        by_marker = "buckets_by_marker" in behaviour.quirks
        asked = request.query.get("max-keys" if by_marker else "max-buckets", len(buckets))
        page = buckets[: min(int(asked), behaviour.page_size)]
        region = {"Location" if by_marker else "BucketRegion": behaviour.region or "us-east-1"}
        rows = "".join(
            f"<Bucket>{_tags(Name=name, CreationDate=_iso(each.created), **region)}</Bucket>"
            for name, each in page
        )
        content = f"<Owner>{_tags(ID='loopback')}</Owner><Buckets>{rows}</Buckets>"
        last = page[-1][0] if 0 < len(page) < len(buckets) else ""
        if by_marker:
            content += _tags(IsTruncated=str(bool(last)).lower(), NextMarker=last)
        elif last:
            content += _tags(ContinuationToken=base64.b64encode(last.encode()).decode())
        return self._reply("ListAllMyBucketsResult", content)

    def uploads(self, request: Request, uploads: list[tuple[str, str]], more: bool) -> Reply:
        rows = "".join(f"<Upload>{_tags(Key=k, UploadId=u)}</Upload>" for k, u in uploads)
        head = _tags(Bucket=request.bucket, IsTruncated=str(more).lower())
        return self._reply("ListMultipartUploadsResult", head + rows)

    def created(self, request: Request, upload_id: str) -> Reply:
        content = _tags(Bucket=request.bucket, Key=request.key, UploadId=upload_id)
        return self._reply("InitiateMultipartUploadResult", content)

    def stored(self, request: Request, blob: Blob, root: str) -> Reply:
        return self._reply(root, _tags(ETag=f'"{blob.etag}"', LastModified=_iso(blob.modified)))

    def deleted(self, missing: list[str]) -> Reply:
        return self._reply("DeleteResult", "")

    def session(self, key_id: str, secret: str, token: str) -> Reply:
        keys = _tags(AccessKeyId=key_id, SecretAccessKey=secret, SessionToken=token)
        expiry = _tags(Expiration=_iso(int(time.time()) + 300))
        return self._reply("CreateSessionResult", f"<Credentials>{keys}{expiry}</Credentials>")

    def parts_in(self, body: bytes) -> list[ListedPart]:
        return [
            ListedPart(
                int(part.findtext("{*}PartNumber", "")),
                part.findtext("{*}ETag", "").strip('"'),
                part.findtext("{*}ChecksumCRC32"),
            )
            for part in ElementTree.fromstring(body)
        ]

    def keys_in(self, body: bytes) -> list[str]:
        return [key.text or "" for key in ElementTree.fromstring(body).findall("{*}Object/{*}Key")]

    def _answers_v2(self, request: Request, quirks: Collection[str]) -> bool:
        return request.query.get("list-type") == "2" and "v1_listing_only" not in quirks

    def _reply(self, root: str, content: str, status: int = 200) -> Reply:
        namespace = "" if root == "Error" else ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
        body = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}{namespace}>{content}</{root}>'
        return Reply(status, {"Content-Type": "application/xml"}, [body.encode()])


class Google(S3):
    """Under OAuth. With HMAC keys it is S3."""

    header_prefix = "x-goog-"


Dialect = Bos | S3


def _tags(**fields: str) -> str:
    return "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())


@lru_cache(1024)
def _iso(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
