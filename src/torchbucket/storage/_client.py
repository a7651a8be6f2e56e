"""One bucket's requests: addressing, signing, and what to do when one fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from torchbucket._counters import local as counts
from torchbucket._errors import (
    AccessError,
    ChangedError,
    ConfigError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from torchbucket.storage._bos import Bos
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._credentials import CredentialSource
from torchbucket.storage._dialect import Call, Refusal
from torchbucket.storage._endpoint import resolve_endpoint, resolve_route
from torchbucket.storage._http import Failure, Op, Pause, Request, Response
from torchbucket.storage._pacing import backoff_s
from torchbucket.storage._s3 import S3
from torchbucket.storage._signing import encode_query, escape_path

T = TypeVar("T")

LONGEST_ERROR = 64 << 10
_LONGEST_DOCUMENT = 32 << 20
_FIRST_CONTACT_ATTEMPTS = 4  # a mistyped endpoint should not take minutes to report
_THROTTLED = {"SlowDown", "SlowDownRead", "SlowDownWrite", "RequestRateLimitExceeded"}
_PASSING = {"InternalError", "RequestTimeout", "ServiceUnavailable", "BadDigest", "Http400"}
_SKEWED = {"RequestTimeTooSkewed", "RequestExpired"}
_STALE_KEYS = {
    "ExpiredToken", "InvalidAccessKeyId", "InvalidSessionToken", "InvalidToken", "InvalidTokenId",
    "SignatureDoesNotMatch", "TokenRefreshRequired",
}  # fmt: skip
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name, and that the endpoint is its region's",
    "AccountOverdue": "The account has an unpaid bill",
    "InvalidObjectState": "The object is archived; restore it first",
    "RequestTimeTooSkewed": "Set this machine's clock",
    "PermanentRedirect": "Use the endpoint of the bucket's region",
    "VirtualHostDomainRequired": "Set addressing='virtual'",
    "SecondLevelDomainForbidden": "Set addressing='virtual'",
    "PathStyleDomainForbidden": "Set addressing='virtual'",
}


class Attempts:
    """What one request has been through."""

    __slots__ = ("credentials", "failures", "region", "unanswered")
    credentials: Credentials | None
    region: str

    def __init__(self) -> None:
        self.failures = 0
        self.unanswered = 0  # failures that may have taken effect


class Client:
    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        self._scheme, self._bucket, self._config = scheme, bucket, config
        self.dialect = Bos() if scheme == "bos" else S3()
        self.endpoint = resolve_endpoint(scheme, bucket, config)
        self.route = resolve_route(self.endpoint, config)
        self.keys = None if config.anonymous else CredentialSource(scheme, config)
        self.clock_offset_s = 0.0
        self._signing: tuple[Any, ...] = ()  # shared by the plain requests of one second
        self.has_succeeded = False

    def send(
        self, call: Call, parse: Callable[[Response], T], attempts: Attempts | None = None
    ) -> Op[T]:
        """Make a call whose reply is at most a small document, until it succeeds or cannot."""
        attempts = attempts or Attempts()
        while True:
            yield self.route
            response: Response = yield self.request(call, attempts, _LONGEST_DOCUMENT)
            is_success = 200 <= response.status < 300 and not response.failure
            if is_success and not self.dialect.refusal(bytes(response.body)):
                self.has_succeeded = True
                try:
                    return parse(response)
                except (ValueError, KeyError, TypeError, OverflowError) as error:
                    raise StoreError(
                        f"{self._name(call)}: {self.endpoint.origin} sent a reply that is not "
                        f"{self._scheme.upper()}'s ({error!r}). Check the endpoint"
                    ) from error
            yield from self.recover(call, response, attempts)

    def clock_skew(self, key: str) -> Op[float | None]:
        """How many seconds our clock is ahead. A refusal carries the store's time too."""
        yield self.route
        response: Response = yield self.request(Call("HEAD", key), Attempts(), 0)
        return time.time() - now if (now := response.time("date")) else None

    def request(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Request:
        endpoint = self.endpoint
        attempts.credentials = credentials = self.keys.current() if self.keys else None
        attempts.region = endpoint.region
        path = endpoint.root + escape_path(call.key) if call.key else endpoint.root[:-1] or "/"
        query = encode_query(call.query) if call.query else ""
        now = int(time.time() + self.clock_offset_s)
        signing = self._signing
        if call.headers or call.body is not None or signing[:3] != (now, credentials, endpoint):
            headers, signer = self.dialect.headers(call, endpoint, credentials, now)
            signing = now, credentials, endpoint, list(map(": ".join, headers.items())), signer
            if not call.headers and call.body is None:
                self._signing = signing
        lines = [*signing[3], *unsigned]
        if signer := signing[4]:
            lines.append(f"authorization: {signer(call.method, path, query)}")
        if call.body is not None:
            lines.append("Expect:")  # or libcurl spends a round trip asking for permission
        if call.method == "HEAD":
            max_bytes = 0  # no limit: the length announced is the object's
        url = f"{endpoint.origin}{path}?{query}" if query else endpoint.origin + path
        return Request(call.method, url, lines, call.body, max_bytes, into, call.is_slow)

    def recover(self, call: Call, response: Response, attempts: Attempts) -> Op[None]:
        """Prepare for another attempt after a failed one, or raise the reason to give up."""
        attempts.failures += 1
        attempts.unanswered += response.failure is Failure.BROKEN
        status = response.status
        is_content = status < 300 and response.failure  # part of an object is no error document
        refusal = (not is_content and self.dialect.refusal(bytes(response.body))) or Refusal()
        throttled = status in (429, 503) or refusal.code in _THROTTLED
        allowed = self._config.max_attempts

        if status >= 300 and self._mend(response, refusal, attempts):
            # Nothing was wrong with the network, so even max_attempts=1 permits this.
            wait_s, allowed = 0.0, max(allowed, 4)
        else:
            wait_s = backoff_s(attempts.failures)
            if response.failure is Failure.UNREACHABLE and not self.has_succeeded:
                allowed = min(allowed, _FIRST_CONTACT_ATTEMPTS)
            if not (throttled or self._may_pass(response, refusal)):
                raise self._error(call, response, refusal, attempts, is_passing=False)
        if attempts.failures >= allowed:
            raise self._error(call, response, refusal, attempts, is_passing=True)
        counts.retries += 1
        yield Pause(wait_s, throttled)

    def _mend(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
        """Correct our clock, region or keys if the reply shows one of them wrong."""
        if refusal.code in _SKEWED and (now := response.time("date")):
            self.clock_offset_s = now - time.time()
            return True
        region = response.header("x-amz-bucket-region") or refusal.region
        if response.status in (301, 302, 307, 400) and region and region != attempts.region:
            try:
                moved = resolve_endpoint(self._scheme, self._bucket, self._config, region)
            except ConfigError:
                return False
            self.endpoint = moved._replace(list_version=self.endpoint.list_version)
            self.route = resolve_route(moved, self._config)
            return True
        is_rejection = response.status in (401, 403) or refusal.code in _STALE_KEYS
        if is_rejection and self.keys and attempts.credentials:
            return self.keys.replace(attempts.credentials)
        return False

    def _may_pass(self, response: Response, refusal: Refusal) -> bool:
        if response.failure is Failure.UNTRUSTED:
            return False
        if response.failure in (Failure.UNREACHABLE, Failure.BROKEN):
            return True
        if refusal.code in _STALE_KEYS:
            # Keys that worked a moment ago have expired; give their renewal time to arrive.
            return self.has_succeeded and not isinstance(self._config.credentials, Credentials)
        return response.status in (408, 500, 502, 504) or refusal.code in _PASSING

    def _error(
        self, call: Call, response: Response, refusal: Refusal, attempts: Attempts, is_passing: bool
    ) -> StoreError:
        status, code = response.status, refusal.code
        message = self._without_secrets(refusal.message, attempts)[:300].rstrip(". ")
        cause = " ".join(filter(None, [f"HTTP {status}", code, message]))
        if response.failure and not code:
            cause = self._without_secrets(response.reason, attempts)
        kind, remedy = StoreError, ""
        if response.failure is Failure.UNTRUSTED:
            remedy = "If the store has a private CA, pass its certificate as ca_file"
        elif code in _STALE_KEYS or status in (401, 403):
            kind, remedy = AccessError, "The request was anonymous"
            if self.keys:
                remedy = f"Check the keys from {self.keys.origin} and their permissions"
        elif is_passing:
            kind = UnavailableError
            cause = f"gave up after {attempts.failures} attempts; the last: {cause}"
            remedy = "Check the endpoint and the network, or raise max_attempts"
            if not self.has_succeeded and response.failure and "SSL" in cause:
                remedy = "If this store has no TLS, start its endpoint with http://"
        elif status == 404:
            kind, remedy = NotFoundError, "" if code else "There is no such object, or bucket"
        elif status == 412:
            kind = ChangedError

        details = [f"endpoint {self.endpoint.origin}"]
        if request_id := response.header(f"{self.dialect.prefix}request-id"):
            details.append(f"request {request_id}")
        text = f"{self._name(call)}: {cause} ({', '.join(details)}). {_REMEDIES.get(code, remedy)}"
        error = kind(text.rstrip(". "))
        error.status, error.code = status or None, code or None
        return error

    def _without_secrets(self, text: str, attempts: Attempts) -> str:
        """Some stores quote the request back, and libcurl quotes the proxy."""
        keys = attempts.credentials
        secrets = [keys.secret_access_key, keys.session_token] if keys else []
        for secret in filter(None, [*secrets, self.route.proxy.rpartition("@")[0]]):
            if len(secret) >= 8 or secret in self.route.proxy:
                text = text.replace(secret, "[hidden]").replace(quote(secret, safe=""), "[hidden]")
        return text

    def _name(self, call: Call) -> str:
        key = call.key or call.query.get("prefix", "")
        return f"{call.method} {self._scheme}://{self._bucket}/{key}"
