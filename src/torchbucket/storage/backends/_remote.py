"""A bucket as a store: what all dialects do alike. Uploads in parts are left to a subclass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torchbucket._errors import AccessError, ConfigError, NotFoundError, StoreError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._providers import class_of
from torchbucket.storage._store import BY_TIME, Details, ObjectInfo, Page, Store
from torchbucket.storage.backends._bucket_client import BucketClient
from torchbucket.storage.backends._client import LONGEST_ERROR, Attempts, ignore_reply
from torchbucket.storage.backends._dialect import ORIGIN, Call, Listed, bare_etag, md5_header
from torchbucket.storage.backends._listing import scan_in_parallel
from torchbucket.storage.http._futures import run
from torchbucket.storage.http._messages import Body, Bytes, Failure, Op, Response, run_together

_IGNORED_RANGE_ATTEMPTS = 3
_SINGLE_DELETES = 32  # at a time, for each batch


class RemoteStore(Store):
    can_list = can_list_from_key = can_write = True

    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        super().__init__(scheme, bucket, config)
        endpoint, client = class_of(scheme, "locate")(scheme, bucket, config), BucketClient
        if endpoint.is_express:
            from torchbucket.storage.backends._express import ExpressClient

            client, self.can_list_from_key = ExpressClient, False
        self.client = client(scheme, bucket, config, endpoint)
        self._dialect = self.client.dialect
        self.needs_equal_parts = endpoint.equal_parts
        self._has_only_weak_etags = False

    def inspect(self, key: str) -> Op[Details]:
        call, attempts = self._call_for("HEAD", key), Attempts()
        try:
            while True:
                response = yield from self.client.exchange(call, attempts, 0)
                if response.status == 200 and not response.failure:
                    break
                yield from self.client.recover(call, response, attempts)
            if response.is_transformed() and not self._has_only_weak_etags:
                response = yield from self._as_stored(call, attempts, 0)
            is_described = _version_in(response) and response.header("content-length").isdecimal()
            if response.status == 200 and is_described:
                info = _describe(key, response)
                kept = self._dialect.kept_headers(response.headers())
                origin = kept.get(f"meta-{ORIGIN}", "")
                return Details(info, response.time("last-modified"), origin, kept)
        except StoreError as error:
            if error.status not in (301, 400, 403):
                raise
        # A reply to HEAD has no body to name the cause, which may be one that we can correct.
        return Details((yield from self.get(key, 0))[0], 0.0, "")

    def get(self, key: str, max_bytes: int) -> Op[tuple[ObjectInfo, bytes | None]]:
        client, call, attempts = self.client, self._call_for("GET", key), Attempts()
        limit = max(max_bytes, LONGEST_ERROR)
        while True:
            response = yield from client.exchange(call, attempts, limit)
            if response.is_transformed() and not self._has_only_weak_etags:
                response = yield from self._as_stored(call, attempts, limit)
            if response.status == 200 and (version := _version_in(response)):
                data = bytes(response.body)
                if not response.failure:
                    info = ObjectInfo(key, len(data), version)
                    return info, data if info.size <= max_bytes else None
                if response.header("content-length").isdecimal():
                    info = _describe(key, response)
                    if info.size > max_bytes:
                        return info, None
                    return info, data + (yield from self.read(info, len(data), info.size))
            yield from client.recover(call, response, attempts)

    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> Op[bytes]:
        client, call, attempts = self.client, Call("GET", info.key), Attempts()
        pieces: list[Bytes] = []
        at, ignored_ranges = start, 0
        while at < stop or not info.size:
            headers = [] if info.etag.startswith(BY_TIME) else [f'If-Match: "{info.etag}"']
            if stop - at != info.size:
                headers.append(f"Range: bytes={at}-{stop - 1}")
            room = None if into is None else into[at - start :]
            limit = stop - at + LONGEST_ERROR
            response = yield from client.exchange(call, attempts, limit, headers, room)
            if (
                response.status == 200
                and into is None
                and len(response.body) == stop - at == info.size
                and response.header("etag")[1:-1] == info.etag != ""
                and not response.failure
            ):
                return bytes(response.body)  # the usual case for a sample, so it is tested first
            if response.is_transformed() and not self._has_only_weak_etags:
                response = yield from self._as_stored(call, attempts, limit, headers, room)
            if response.status in (412, 416):
                raise self.changed(info, "another version")
            if not self._holds_object(response, info):
                yield from client.recover(call, response, attempts)
                continue
            body = self._range_in(response, info, at, stop)
            if body is None:
                ignored_ranges += 1
                if ignored_ranges == _IGNORED_RANGE_ATTEMPTS:
                    raise StoreError(
                        f"{self.uri(info.key)}: the store, or a proxy before it, does not answer "
                        f"with the range that was asked for (bytes {at}-{stop - 1})"
                    )
                continue
            if room is None:
                pieces.append(body)
            elif body is not response.body or not isinstance(body, memoryview):
                room[: len(body)] = body
            at += len(body)
            if at == stop:
                break
            if body:
                attempts.failures = 0  # a body that is cut again and again still gets there
            yield from client.recover(call, response, attempts)
        return b"".join(pieces)

    def put(
        self, key: str, data: Bytes, *, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[None]:
        headers = self._dialect.metadata("", origin, headers) | self._dialect.new_object_headers
        headers |= self.checksum(data, self.client.endpoint.checksum)
        call = self._call_for("PUT", key)._replace(headers=headers, body=data)
        yield from self.client.send(call, ignore_reply)

    def delete(self, key: str) -> Op[None]:
        yield from self._remove(self._call_for("DELETE", key))

    def delete_many(self, keys: Sequence[str]) -> Op[None]:
        yield from run_together(map(self.delete, keys), min(len(keys), _SINGLE_DELETES))

    def checksum(self, data: Body, kind: str) -> dict[str, str]:
        return md5_header(data)

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        # A directory bucket lists only whole folders.
        asked = prefix[: prefix.rfind("/") + 1] if self.client.endpoint.is_express else prefix
        with contextlib.closing(scan_in_parallel(self, asked, "" if recursive else "/")) as pages:
            for page in pages:
                if asked != prefix:
                    page = page.only(lambda name: name.startswith(prefix))
                if "" in page.etags:
                    run(self._find_versions, page)
                yield page

    def list_page(
        self, prefix: str, delimiter: str, after: str, token: str, limit: int
    ) -> Op[Listed]:
        client = self.client
        while True:
            call = self._dialect.list_call(client.endpoint, prefix, delimiter, after, token, limit)
            listed = yield from client.send(
                call, lambda response: self._dialect.parse_listing(bytes(response.body))
            )
            is_sound_v2 = listed.is_v2 and (listed.token or not listed.is_truncated)
            if is_sound_v2 or "list-type" not in call.query:
                return listed
            # A V1 answer to a V2 request has ignored our cursor.
            client.endpoint = client.endpoint._replace(list_version=1)

    def _call_for(self, method: str, key: str) -> Call:
        # Without a key the same request would list, create or delete the bucket.
        if not key:
            raise ConfigError(f"{self.uri(key)} names a bucket; expected the key of an object too")
        if reason := self._dialect.unaddressable(key, self.client.endpoint):
            kind = NotFoundError if method in ("GET", "HEAD") else ConfigError
            raise kind(f"{self.uri(key)} cannot be an object: {reason}. Choose another name")
        return Call(method, key)

    def _as_stored(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        headers: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Op[Response]:
        """Ask again for an object that may have been unpacked on the way.

        GCS and R2 unpack what is stored with `Content-Encoding: gzip`, unless the request accepts
        gzip. We do not accept it always, since a proxy would then pack other objects.
        """
        exchange = self.client.exchange
        accepting = [*headers, "Accept-Encoding: gzip"]
        response = yield from exchange(call, attempts, max_bytes, accepting, into)
        if response.status in (200, 206) and response.header("etag").startswith("W/"):
            self._has_only_weak_etags = True
            response = yield from exchange(call, attempts, max_bytes, headers, into)
        return response

    def _find_versions(self, page: Page) -> Op[None]:
        """Some stores list no ETags. Without them no change of an object would be noticed."""

        def ask(row: int) -> Op[None]:
            with contextlib.suppress(AccessError, NotFoundError):  # then no read succeeds either
                _, page.sizes[row], page.etags[row] = yield from self.head(page.keys[row])

        rows = [n for n, etag in enumerate(page.etags) if not (etag or page.keys[n].endswith("/"))]
        yield from run_together(map(ask, rows), min(len(rows), self.config.max_requests))

    def _holds_object(self, response: Response, info: ObjectInfo) -> bool:
        """Tell whether a reply has the object's content, and raise if of another version."""
        version = _version_in(response) if response.status in (200, 206) else ""
        if version and version != info.etag and version.lower() != info.etag.lower():
            raise self.changed(info, f"ETag {version}")
        return bool(version)

    def _range_in(self, response: Response, info: ObjectInfo, at: int, stop: int) -> Bytes | None:
        """What a reply has of the range, which may be less than all; None if it is another."""
        body = response.body
        if response.status == 206:
            is_right = response.header("content-range") == f"bytes {at}-{stop - 1}/{info.size}"
            return body if is_right and len(body) <= stop - at else None
        if not response.failure and len(body) != info.size:
            raise self.changed(info, f"{len(body)} bytes")
        if stop - at == info.size and len(body) <= info.size:
            return body if response.failure is not Failure.TOO_LONG else None
        return None if response.failure else bytes(body[at:stop])

    def _remove(self, call: Call) -> Op[None]:
        try:
            yield from self.client.send(call, ignore_reply)
        except NotFoundError as error:
            if error.code == "NoSuchBucket":
                raise


def _describe(key: str, response: Response) -> ObjectInfo:
    size = int(response.header("content-length"))
    return ObjectInfo(key, size, _version_in(response))


def _version_in(response: Response) -> str:
    """The ETag, or else the time if a store sent it. An error inside a 200 has neither."""
    if etag := bare_etag(response.header("etag")):
        return etag
    seconds = response.header("x-amz-request-id") and response.time("last-modified")
    return f"{BY_TIME}{seconds:.0f}" if seconds else ""
