"""Making a request until it succeeds or cannot: retries, outages, and the error at the end.

A subclass knows where requests go and how they are authorised.
"""

from __future__ import annotations

import errno
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import quote

from torchbucket._counters import local as counts
from torchbucket._errors import AccessError, StoreError, UnavailableError
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage.backends import _refusals
from torchbucket.storage.backends._dialect import Call, Refusal
from torchbucket.storage.http._messages import Failure, Op, Pause, Response, Route
from torchbucket.storage.http._outage import POLL_S, Outage
from torchbucket.storage.http._pacing import backoff_s

T = TypeVar("T")

LONGEST_ERROR = 64 << 10
_LONGEST_DOCUMENT = 32 << 20
_FIRST_CONTACT_ATTEMPTS = 4  # a mistyped endpoint should not take minutes to report
_MOST_CORRECTIONS = 3  # the clock, the region and the keys
MOST_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)


class Attempts:
    """What one request has been through. The defaults are the class's, since most need no more."""

    credentials: Credentials | None = None
    region = ""
    was_sent = False
    failures = 0
    corrections = 0
    unanswered = 0  # failures that may have taken effect
    due_at = 0.0  # when its backoff ends
    is_early = False  # it was sent before that, to see whether an outage is over


class Client(ABC):
    def __init__(
        self, scheme: str, bucket: str, config: StoreConfig, service: str, route: Route
    ) -> None:
        self._scheme, self._bucket, self._config, self.route = scheme, bucket, config, route
        self._outage = Outage(service, f"{scheme}://{bucket}")

    def send(
        self, call: Call, parse: Callable[[Response], T], attempts: Attempts | None = None
    ) -> Op[T]:
        """Make a call whose reply is at most a small document, until it succeeds or cannot."""
        attempts = attempts or Attempts()
        while True:
            response = yield from self.exchange(call, attempts, _LONGEST_DOCUMENT)
            is_success = 200 <= response.status < 300 and not response.failure
            if is_success and not self._refusal(response):
                try:
                    return parse(response)
                except (ValueError, KeyError, TypeError, OverflowError) as error:
                    raise StoreError(
                        f"{self._name(call)}: {self.route.origin} sent a reply that is not "
                        f"{self._scheme.upper()}'s ({error!r}). Check the endpoint"
                    ) from error
            yield from self.recover(call, response, attempts)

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
        while outage.is_down and not self._may_go_in_outage(attempts):
            yield Pause(min(POLL_S, attempts.due_at - time.monotonic()), False)
            yield self.route
        if attempts.due_at:
            attempts.is_early = time.monotonic() < attempts.due_at
        attempts.was_sent = True
        response = yield from self._attempt(call, attempts, max_bytes, unsigned, into)
        if not (outage.is_up or _refusals.is_unserved(response)):
            outage.record_answer()
        return response

    def recover(self, call: Call, response: Response, attempts: Attempts) -> Op[None]:
        """Prepare for another attempt after a failed one, or raise the reason to give up."""
        attempts.unanswered += response.failure is Failure.BROKEN
        is_content = response.status < 300 and response.failure  # part of an object is no error
        refusal = (not is_content and self._refusal(response)) or Refusal()
        if response.status >= 300 and self._correct(response, refusal, attempts):
            attempts.corrections += 1
            if attempts.corrections <= _MOST_CORRECTIONS:
                # Nothing was wrong with the network, so even max_attempts=1 permits this.
                counts.retries += 1
                return
        if not (_refusals.is_transient(response, refusal) or self._awaits_keys(refusal, attempts)):
            raise self._error(call, response, refusal, attempts, has_given_up=False)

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
            raise self._error(call, response, refusal, attempts, has_given_up=True)
        counts.retries += 1
        wait_s = attempts.due_at - time.monotonic()
        yield Pause(min(wait_s, POLL_S) if outage.is_down else wait_s, is_throttled)

    def _may_go_in_outage(self, attempts: Attempts) -> bool:
        """A request that is held back uses up its attempts on their schedule, all but the last."""
        is_due = time.monotonic() >= attempts.due_at
        if is_due and attempts.failures + 1 >= self._config.max_attempts:
            return True
        if self._outage.admits_probe(has_failed=attempts.was_sent):
            return True
        if is_due:
            _count_failure(attempts)
        return False

    @abstractmethod
    def _attempt(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str],
        into: memoryview | None,
    ) -> Op[Response]:
        """It starts with a connection of `route` free."""

    @abstractmethod
    def _refusal(self, response: Response) -> Refusal | None:
        """The error that a reply names."""

    @abstractmethod
    def _denial(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        """What the user can do about a refusal of access."""

    def _correct(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
        """Correct what the reply shows to be wrong on our side, if anything."""
        return False

    def _awaits_keys(self, refusal: Refusal, attempts: Attempts) -> bool:
        return False

    def _request_id(self, response: Response) -> str:
        return response.header("x-request-id")

    def _error(
        self,
        call: Call,
        response: Response,
        refusal: Refusal,
        attempts: Attempts,
        has_given_up: bool,
    ) -> StoreError:
        kind, remedy = _refusals.kind_and_remedy(response, refusal, has_given_up=has_given_up)
        if kind is AccessError:
            remedy = remedy or self._denial(response, refusal, attempts)
        cause = self._cause(response, refusal, attempts)
        if kind is UnavailableError:
            if response.failure and "SSL" in cause and not self._outage.has_ever_answered():
                remedy = "If this store has no TLS, start its endpoint with http://"
            if response.failure is Failure.UNREACHABLE and _lacks_descriptors():
                cause, remedy = "Too many open files", "Raise `ulimit -n`"
            cause = f"gave up after {attempts.failures} attempts; the last: {cause}"
        details = [f"endpoint {self.route.origin}"]
        if request_id := self._request_id(response):
            details.append(f"request {request_id}")
        error = kind(f"{self._name(call)}: {cause} ({', '.join(details)}). {remedy}".rstrip(". "))
        error.status, error.code = response.status or None, refusal.code or None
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


def ignore_reply(response: Response) -> None:
    """The `parse` of a call that only has to succeed."""


def _count_failure(attempts: Attempts) -> None:
    attempts.failures += 1
    attempts.due_at = time.monotonic() + backoff_s(attempts.failures)


def _lacks_descriptors() -> bool:
    """libcurl tells that as a failure to connect, which would blame the store."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
