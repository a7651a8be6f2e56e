"""One bucket's requests: addressing, signing, and correcting the clock, region and keys."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from torchbucket._counters import shared_fact
from torchbucket._errors import AccessError, ConfigError, StoreError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._providers import class_of
from torchbucket.storage.backends import _refusals
from torchbucket.storage.backends._client import MOST_REDIRECTS, REDIRECTS, Attempts, Client
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.storage.backends._dialect import Call, Dialect, Refusal
from torchbucket.storage.backends._endpoint import Endpoint, resolve_endpoint
from torchbucket.storage.backends._redirects import plan_redirect
from torchbucket.storage.backends._routes import resolve_route
from torchbucket.storage.backends._signing import SAS, encode_query, escape_path
from torchbucket.storage.http._messages import Op, Request, Response


class BucketClient(Client):
    def __init__(self, scheme: str, bucket: str, config: StoreConfig, endpoint: Endpoint) -> None:
        super().__init__(scheme, bucket, config, endpoint.service, resolve_route(endpoint, config))
        self.dialect: Dialect = class_of(scheme, "dialect")(config)
        self.endpoint = endpoint
        self.keys = None if config.anonymous else CredentialSource(scheme, config)
        self.clock_offset_s = 0.0
        self._signing: tuple[Any, ...] = ()  # shared by the plain requests of one second
        self.has_succeeded = False

    def clock_skew(self, key: str) -> Op[float | None]:
        """How many seconds our clock is ahead. A refusal carries the store's time too."""
        yield self.route
        response: Response = yield self._request(self.endpoint, Call("HEAD", key), Attempts(), 0)
        return time.time() - now if (now := response.time("date")) else None

    def _attempt(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str],
        into: memoryview | None,
    ) -> Op[Response]:
        request = self._request(self.endpoint, call, attempts, max_bytes, unsigned, into)
        response: Response = yield request
        if not 200 <= response.status < 300:
            response = yield from self._follow(call, attempts, request, response, unsigned)
        if not self.has_succeeded and 200 <= response.status < 300:
            self.has_succeeded = True
            with shared_fact(self._fact_of(attempts.credentials)) as fact:
                fact[0] = 1
        return response

    def _keys_for(self, call: Call) -> Credentials | None:
        """Where there are none, a read is tried without, since the bucket may be public."""
        if self.keys is None:
            return None
        return self.keys.if_any() if call.method in ("GET", "HEAD") else self.keys.current()

    def _refusal(self, response: Response) -> Refusal | None:
        return self.dialect.refusal(bytes(response.body))

    def _denial(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        if self.keys and attempts.credentials:
            return f"Check the keys from {self.keys.origin} and their permissions"
        if self.keys and self.keys.absence:
            return f"It is not public, and there are {self.keys.absence}"
        return "The request was anonymous"

    def _request_id(self, response: Response) -> str:
        return response.header(f"{self.dialect.prefix}request-id")

    def _request(
        self,
        endpoint: Endpoint,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str] = (),
        into: memoryview | None = None,
    ) -> Request:
        attempts.credentials = credentials = self._keys_for(call)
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
            lines.append(f"authorization: {signer(call.method, path, query, unsigned)}")
        elif credentials and credentials.access_key_id == SAS:
            query += "&" * bool(query) + credentials.secret_access_key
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
        """The reply at the end of any redirects. One that names a region is left to `_correct`."""
        own, other_origin, is_permanent = self.endpoint, "", True
        limits = request.max_bytes, unsigned, request.into
        for hops_left in reversed(range(MOST_REDIRECTS + 1)):
            location = response.status in REDIRECTS and response.header("location")
            region = not other_origin and response.header("x-amz-bucket-region")
            if not location or (region and region != attempts.region):
                break
            try:
                if not hops_left:
                    raise ValueError(f"the store redirects more than {MOST_REDIRECTS} times")
                moved, url = plan_redirect(
                    self._scheme, self._bucket, own, call, request.url, location
                )
            except ValueError as error:
                raise self._redirect_error(StoreError, call, response, str(error)) from None
            route = resolve_route(moved, self._config)
            yield route
            other_origin = moved.origin if url else other_origin
            is_permanent &= not other_origin and response.status in (301, 308)
            if other_origin:  # once outside the store, no request is signed again
                url = url or self._request(moved, call, Attempts(), *limits).url
                request = Request(
                    call.method, url, [*unsigned], None, limits[0], limits[2], False, self._outage
                )
            else:
                request = self._request(moved, call, attempts, *limits)
            response = yield request
            if is_permanent and 200 <= response.status < 300:
                self.endpoint, self.route = moved, route
        if other_origin and response.status in (401, 403):
            reason = f"the store redirects to {other_origin}, which refuses a request without keys"
            raise self._redirect_error(AccessError, call, response, reason)
        return response

    def _correct(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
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
        if self.keys and (is_stale or response.status in (401, 403)):
            return self.keys.replace(attempts.credentials, is_stale=is_stale)
        return False

    def _awaits_keys(self, refusal: Refusal, attempts: Attempts) -> bool:
        """Keys that worked a moment ago have expired; give their renewal time to arrive."""
        are_fixed = isinstance(self._config.credentials, Credentials)
        if are_fixed or refusal.code not in _refusals.STALE_KEYS:
            return False
        with shared_fact(self._fact_of(attempts.credentials)) as fact:
            return self.has_succeeded or bool(fact[0])

    def _fact_of(self, keys: Credentials | None) -> str:
        """The name of the fact that these keys have worked. Only its hash is stored."""
        identity = keys and (keys.access_key_id, keys.secret_access_key, keys.session_token)
        return f"accepted {self.endpoint.service} {identity}"

    def _redirect_error(
        self, kind: type[StoreError], call: Call, response: Response, reason: str
    ) -> StoreError:
        error = kind(
            f"{self._name(call)}: {reason} (endpoint {self.endpoint.origin}). If that is the "
            "store's own address, make it the endpoint"
        )
        error.status = response.status
        return error
