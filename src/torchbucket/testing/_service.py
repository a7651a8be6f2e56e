"""The server's state, and the way of a request through addressing, authorisation and faults."""

from __future__ import annotations

import dataclasses
import secrets
import time
from typing import Any
from xml.etree import ElementTree

from torchbucket.testing._azure import Azure, AzureCall, azure_operation, is_for_azure, verify_azure
from torchbucket.testing._behaviour import ArmedFault, Behaviour, Fault
from torchbucket.testing._buckets import Blob, Bucket
from torchbucket.testing._dialects import S3, Bos, Dialect, Google
from torchbucket.testing._messages import LoggedRequest, Refusal, Reply, Request
from torchbucket.testing._operations import Call, http_date, operation_of
from torchbucket.testing._signatures import Account, verify_bos, verify_s3, verify_token

_BOS, _S3, _GOOGLE, _AZURE = Bos(), S3(), Google(), Azure()
_CURSORS = ("marker", "start-after", "continuation-token")


class Service:
    def __init__(self) -> None:
        self.behaviour = Behaviour()
        self.concurrent = 0
        self._buckets: dict[str, Bucket] = {}
        self._accounts: dict[str, Account] = {}
        self._faults: list[ArmedFault] = []
        self._log: list[LoggedRequest] = []

    def answer(self, request: Request) -> tuple[Reply, Fault | None]:
        """Carry out a request. A fault that has hit it may also affect the connection."""
        headers = request.headers
        is_bos = "x-bce-date" in headers or headers.get("authorization", "").startswith("bce-")
        dialect: Dialect = _BOS if is_bos else _S3
        if is_for_azure(request):
            dialect = _AZURE
        elif headers.get("authorization", "").startswith("Bearer "):
            dialect = _GOOGLE
        by_host = _find_bucket_and_key(request)
        if is_bos and by_host and request.key.lower() in ("v1", "v1/"):
            request.key = ""  # the old prefix of the API, which is why the SDKs refuse such keys
        operation = (azure_operation if dialect is _AZURE else operation_of)(request) or "unknown"
        fault = None
        if self._faults:
            fault = next((f.fault for f in self._faults if f.hits(operation, request.key)), None)
        now = time.time() + self.behaviour.clock_offset_s
        try:
            self._admit(request, dialect, by_host, now)
            if operation == "unknown":
                raise Refusal(501, "NotImplemented")
            self._interfere(request, dialect, fault)
            reply = self._call(operation, request, dialect)
        except Refusal as refusal:
            reply = dialect.error(refusal)
            reply.headers.update(refusal.headers)
            if not refusal.code or (refusal.status == 503 and "bare_503" in self.behaviour.quirks):
                reply.body = ()
        reply.headers["Date"] = http_date(int(now))
        reply.headers[f"{dialect.header_prefix}request-id"] = "loopback"
        if self.behaviour.log:
            seen = (operation, request.key, reply.status, request.query, headers, self.concurrent)
            kind = fault.kind if fault else None
            self._log.append(LoggedRequest(*seen, sum(map(len, reply.body)), kind))
        return reply, fault

    def _admit(self, request: Request, dialect: Dialect, by_host: bool, now: float) -> None:
        behaviour = self.behaviour
        if request.bucket and not by_host and "virtual_host_only" in behaviour.quirks:
            raise Refusal(403, "VirtualHostDomainRequired")
        if dialect is _AZURE and ("authorization" in request.headers or "sig" in request.query):
            verify_azure(request, self._accounts, now)
        elif dialect is _GOOGLE:
            verify_token(request.headers["authorization"].removeprefix("Bearer "), self._accounts)
        elif "authorization" not in request.headers:
            if not (behaviour.public and request.bucket and request.method in ("GET", "HEAD")):
                raise Refusal(403, "AccessDenied", "Anonymous access is not allowed.")
        elif dialect is _BOS:
            verify_bos(request, self._accounts, now)
        else:
            verify_s3(request, self._accounts, now, behaviour.region)
        if dialect is _BOS and not {".", ".."}.isdisjoint(request.key.split("/")):
            raise Refusal(400, "InvalidURI")
        if len(request.key.encode()) > 1024:
            raise Refusal(400, "KeyTooLongError")
        if behaviour.max_concurrent is not None and self.concurrent > behaviour.max_concurrent:
            raise _throttled(dialect)

    def _interfere(self, request: Request, dialect: Dialect, fault: Fault | None) -> None:
        match fault and fault.kind:
            case "throttle":
                raise _throttled(dialect)
            case "error" | "reset":
                raise Refusal(500, "InternalError")
            case "refuse" if fault:
                raise Refusal(fault.status or 403, fault.code)
            case "redirect" if fault:
                is_whole = fault.location.count("/") > 2
                where = {"Location": fault.location + ("" if is_whole else request.target)}
                raise Refusal(fault.status or 307, "TemporaryRedirect", headers=where)
            case "error_in_200":
                raise Refusal(200, "InternalError")
            case "corrupt" if request.body:
                request.body = bytes([request.body[0] ^ 1]) + bytes(request.body[1:])
            case "ignore_range":
                request.headers.pop("range", None)
            case "stuck_cursor":
                request.query = {n: v for n, v in request.query.items() if n not in _CURSORS}

    def _call(self, operation: str, request: Request, dialect: Dialect) -> Reply:
        if operation == "create_session":
            key_id, secret, token = (secrets.token_hex(10) for _ in range(3))
            self.set_account(key_id, secret, token, False)
            return _S3.session(key_id, secret, token)
        try:
            call = (AzureCall if dialect is _AZURE else Call)(
                request, dialect, self._buckets, self.behaviour
            )
            reply: Reply = getattr(call, operation)()
        except (ValueError, KeyError, ElementTree.ParseError) as error:
            raise Refusal(400, "InvalidArgument", repr(error)) from error
        return reply

    # The methods below are what `Server` calls from the other process.

    def configure(self, settings: dict[str, Any]) -> None:
        self.behaviour = dataclasses.replace(self.behaviour, **settings)

    def set_faults(self, faults: tuple[Fault, ...]) -> None:
        self._faults = [ArmedFault(fault) for fault in faults]

    def set_account(self, key_id: str, secret: str, token: str | None, expired: bool) -> None:
        self._accounts[key_id] = Account(secret, token, expired)

    def put(self, bucket: str, objects: dict[str, bytes], headers: dict[str, str]) -> None:
        target = self._buckets.setdefault(bucket, Bucket())
        # Pickle keeps identity, so content repeated under many keys is hashed and held once.
        blobs: dict[int, Blob] = {}
        for key, data in objects.items():
            if id(data) not in blobs:
                blobs[id(data)] = Blob.of(data, headers)
            target.put(key, blobs[id(data)])

    def get(self, bucket: str, key: str) -> bytes:
        return b"".join(self._buckets[bucket].objects[key].chunks)

    def headers(self, bucket: str, key: str) -> dict[str, str]:
        return self._buckets[bucket].objects[key].metadata

    def delete(self, bucket: str, key: str) -> None:
        self._buckets[bucket].delete(key)

    def keys(self, bucket: str) -> list[str]:
        return self._buckets[bucket].keys()

    def uploads(self, bucket: str) -> list[str]:
        return sorted(upload.key for upload in self._buckets[bucket].uploads.values())

    def take_log(self) -> list[LoggedRequest]:
        log, self._log = self._log, []
        return log

    def cpu_time_s(self) -> float:
        return time.process_time()


def _find_bucket_and_key(request: Request) -> bool:
    """Fill in the request's bucket and key, and tell whether the host named the bucket."""
    bucket, by_host, _ = request.headers.get("host", "").partition(".localhost")
    if by_host:
        request.bucket, request.key = bucket, request.path[1:]
    else:
        request.bucket, _, request.key = request.path[1:].partition("/")
    return bool(by_host)


def _throttled(dialect: Dialect) -> Refusal:
    if dialect is _BOS:
        return Refusal(429, "RequestRateLimitExceeded")
    return Refusal(503, "SlowDown", "Please reduce your request rate.")
