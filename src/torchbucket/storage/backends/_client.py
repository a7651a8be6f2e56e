"""One bucket's requests: addressing, signing, and what to do when one fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from torchbucket._counters import local as counts
from torchbucket._counters import shared_fact
from torchbucket._errors import AccessError, ConfigError, StoreError, UnavailableError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._providers import class_of
from torchbucket.storage.backends import _refusals
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.storage.backends._dialect import Call, Dialect, Refusal
from torchbucket.storage.backends._endpoint import Endpoint, resolve_endpoint, resolve_route
from torchbucket.storage.backends._redirects import plan_redirect
from torchbucket.storage.backends._signing import encode_query, escape_path
from torchbucket.storage.http._messages import Failure, Op, Pause, Request, Response
from torchbucket.storage.http._outage import POLL_S, Outage
from torchbucket.storage.http._pacing import backoff_s

T = TypeVar("T")

LONGEST_ERROR = 64 << 10
_LONGEST_DOCUMENT = 32 << 20
_FIRST_CONTACT_ATTEMPTS = 4  # a mistyped endpoint should not take minutes to report
_MOST_MENDS = 3  # the clock, the region and the keys
_MOST_REDIRECTS = 5


class Attempts:
    """What one request has been through. The defaults are the class's, since most need no more."""

    credentials: Credentials | None = None
    region = ""
    failures = 0
    mends = 0
    unanswered = 0  # failures that may have taken effect
    due_at = 0.0  # when its backoff ends
    is_early = False  # it was sent before that, to see whether an outage is over


class Client:
    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        self._scheme, self._bucket, self._config = scheme, bucket, config
        self.dialect: Dialect = class_of(scheme, "dialect")()
        self.endpoint = resolve_endpoint(scheme, bucket, config)
        self.route = resolve_route(self.endpoint, config)
        self.keys = None if config.anonymous else CredentialSource(scheme, config)
        self.clock_offset_s = 0.0
        self._signing: tuple[Any, ...] = ()  # shared by the plain requests of one second
        self._outage = Outage(self.endpoint.service, f"{scheme}://{bucket}")
        self._has_succeeded = False

    def send(
        self, call: Call, parse: Callable[[Response], T], attempts: Attempts | None = None
    ) -> Op[T]:
        """Make a call whose reply is at most a small document, until it succeeds or cannot."""
        attempts = attempts or Attempts()
        while True:
            response = yield from self.exchange(call, attempts, _LONGEST_DOCUMENT)
            is_success = 200 <= response.status < 300 and not response.failure
            if is_success and not self.dialect.refusal(bytes(response.body)):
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
        response: Response = yield self._request(self.endpoint, Call("HEAD", key), Attempts(), 0)
        return time.time() - now if (now := response.time("date")) else None

    def exchange(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Op[Response]:
        """Make one attempt, redirects included. If it fails, pass its reply to `recover`."""
        outage = self._outage
        yield self.route
        while outage.is_away and not self._may_go_in_outage(attempts):
            yield Pause(min(POLL_S, attempts.due_at - time.monotonic()), False)
            yield self.route
        if attempts.due_at:
            attempts.is_early = time.monotonic() < attempts.due_at
        request = self._request(self.endpoint, call, attempts, max_bytes, unsigned, into)
        response: Response = yield request
        if not 200 <= response.status < 300:
            response = yield from self._follow(call, attempts, request, response, unsigned)
        if not (outage.is_well or _refusals.is_unserved(response)):
            outage.record_answer()
        if not self._has_succeeded and 200 <= response.status < 300:
            self._has_succeeded = True
            with shared_fact(self._fact_of(attempts.credentials)) as fact:
                fact[0] = 1
        return response

    def recover(self, call: Call, response: Response, attempts: Attempts) -> Op[None]:
        """Prepare for another attempt after a failed one, or raise the reason to give up."""
        attempts.unanswered += response.failure is Failure.BROKEN
        is_content = response.status < 300 and response.failure  # part of an object is no error
        refusal = (not is_content and self.dialect.refusal(bytes(response.body))) or Refusal()
        if response.status >= 300 and self._mend(response, refusal, attempts):
            attempts.mends += 1
            if attempts.mends <= _MOST_MENDS:
                # Nothing was wrong with the network, so even max_attempts=1 permits this.
                counts.retries += 1
                return
        if not (_refusals.may_pass(response, refusal) or self._awaits_keys(refusal, attempts)):
            raise self._error(call, response, refusal, attempts, is_passing=False)

        outage, allowed = self._outage, self._config.max_attempts
        is_throttled = _refusals.is_throttled(response, refusal)
        is_first_contact = response.failure is Failure.UNREACHABLE and not (
            allowed > StoreConfig.max_attempts or outage.has_ever_answered()
        )
        if is_first_contact:
            allowed = min(allowed, _FIRST_CONTACT_ATTEMPTS)
        elif _refusals.is_unserved(response):
            cause = self._cause(response, refusal, attempts)
            outage.record_failure(cause, is_throttled=is_throttled)
        if not attempts.is_early:
            _count_failure(attempts)
        if attempts.failures >= allowed:
            raise self._error(call, response, refusal, attempts, is_passing=True)
        counts.retries += 1
        wait_s = attempts.due_at - time.monotonic()
        yield Pause(min(wait_s, POLL_S) if outage.is_away else wait_s, is_throttled)

    def _may_go_in_outage(self, attempts: Attempts) -> bool:
        """A request that is held back uses up its attempts on their schedule, all but the last."""
        is_due = time.monotonic() >= attempts.due_at
        if is_due and attempts.failures + 1 >= self._config.max_attempts:
            return True
        if self._outage.admits_probe(has_failed=bool(attempts.region)):
            return True
        if is_due:
            _count_failure(attempts)
        return False

    def _request(
        self,
        endpoint: Endpoint,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Request:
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
        return Request(
            call.method, url, lines, call.body, max_bytes, into, call.is_slow, self._outage
        )

    def _follow(
        self,
        call: Call,
        attempts: Attempts,
        request: Request,
        response: Response,
        unsigned: Sequence[str],
    ) -> Op[Response]:
        """The reply at the end of any redirects. One that names a region is left to `_mend`."""
        own, stranger, is_permanent = self.endpoint, "", True
        limits = request.max_bytes, unsigned, request.into
        for hops_left in reversed(range(_MOST_REDIRECTS + 1)):
            location = response.status in (301, 302, 303, 307, 308) and response.header("location")
            region = not stranger and response.header("x-amz-bucket-region")
            if not location or (region and region != attempts.region):
                break
            try:
                if not hops_left:
                    raise ValueError(f"the store redirects more than {_MOST_REDIRECTS} times")
                moved, url = plan_redirect(
                    self._scheme, self._bucket, own, call, request.url, location
                )
            except ValueError as error:
                raise self._redirect_error(StoreError, call, response, str(error)) from None
            route = resolve_route(moved, self._config)
            yield route
            stranger = moved.origin if url else stranger
            is_permanent &= not stranger and response.status in (301, 308)
            if stranger:  # once outside the store, no redirect gets a request signed again
                url = url or self._request(moved, call, Attempts(), *limits).url
                request = Request(
                    call.method, url, [*unsigned], None, limits[0], limits[2], False, self._outage
                )
            else:
                request = self._request(moved, call, attempts, *limits)
            response = yield request
            if is_permanent and 200 <= response.status < 300:
                self.endpoint, self.route = moved, route
        if stranger and response.status in (401, 403):
            reason = f"the store redirects to {stranger}, which refuses a request without keys"
            raise self._redirect_error(AccessError, call, response, reason)
        return response

    def _mend(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
        """Correct our clock, region or keys if the reply shows one of them wrong."""
        if refusal.code in _refusals.SKEWED and (now := response.time("date")):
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
        is_stale = refusal.code in _refusals.STALE_KEYS
        if self.keys and attempts.credentials and (is_stale or response.status in (401, 403)):
            return self.keys.replace(attempts.credentials, is_stale=is_stale)
        return False

    def _awaits_keys(self, refusal: Refusal, attempts: Attempts) -> bool:
        """Keys that worked a moment ago have expired; give their renewal time to arrive."""
        are_fixed = isinstance(self._config.credentials, Credentials)
        if are_fixed or refusal.code not in _refusals.STALE_KEYS:
            return False
        with shared_fact(self._fact_of(attempts.credentials)) as fact:
            return self._has_succeeded or bool(fact[0])

    def _fact_of(self, keys: Credentials | None) -> str:
        """The name of the fact that these keys have worked. Only its hash is stored."""
        identity = keys and (keys.access_key_id, keys.secret_access_key, keys.session_token)
        return f"accepted {self.endpoint.service} {identity}"

    def _error(
        self, call: Call, response: Response, refusal: Refusal, attempts: Attempts, is_passing: bool
    ) -> StoreError:
        origin = self.keys.origin if self.keys else None
        kind, remedy = _refusals.kind_and_remedy(response, refusal, origin, is_passing=is_passing)
        cause = self._cause(response, refusal, attempts)
        if kind is UnavailableError:
            if response.failure and "SSL" in cause and not self._outage.has_ever_answered():
                remedy = "If this store has no TLS, start its endpoint with http://"
            cause = f"gave up after {attempts.failures} attempts; the last: {cause}"
        details = [f"endpoint {self.endpoint.origin}"]
        if request_id := response.header(f"{self.dialect.prefix}request-id"):
            details.append(f"request {request_id}")
        error = kind(f"{self._name(call)}: {cause} ({', '.join(details)}). {remedy}".rstrip(". "))
        error.status, error.code = response.status or None, refusal.code or None
        return error

    def _redirect_error(
        self, kind: type[StoreError], call: Call, response: Response, reason: str
    ) -> StoreError:
        error = kind(
            f"{self._name(call)}: {reason} (endpoint {self.endpoint.origin}). If that is the "
            "store's own address, make it the endpoint"
        )
        error.status = response.status
        return error

    def _cause(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        """Without secrets: some stores quote the request back, and libcurl quotes the proxy."""
        text, keys = _refusals.cause_of(response, refusal), attempts.credentials
        secrets = [keys.secret_access_key, keys.session_token] if keys else []
        for secret in filter(None, [*secrets, self.route.proxy.rpartition("@")[0]]):
            if len(secret) >= 8 or secret in self.route.proxy:
                text = text.replace(secret, "[hidden]").replace(quote(secret, safe=""), "[hidden]")
        return text[:350].rstrip(". ")

    def _name(self, call: Call) -> str:
        key = call.key or call.query.get("prefix", "")
        return f"{call.method} {self._scheme}://{self._bucket}/{key}"


def _count_failure(attempts: Attempts) -> None:
    attempts.failures += 1
    attempts.due_at = time.monotonic() + backoff_s(attempts.failures)
