"""Reading from a web server: redirects, the signed addresses that they give, and rate limits.

A call has its whole address as the query "url". A token goes only to the origin that it is for.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from urllib.parse import quote, urljoin

from torchbucket._errors import StoreError
from torchbucket._util.progress import warn
from torchbucket.storage._config import StoreConfig
from torchbucket.storage.backends._client import MOST_REDIRECTS, REDIRECTS, Attempts, Client
from torchbucket.storage.backends._dialect import Call, Refusal
from torchbucket.storage.backends._endpoint import origin_of
from torchbucket.storage.backends._routes import route_to
from torchbucket.storage.http._messages import Op, Pause, Request, Response, Route
from torchbucket.storage.http._single_flight import SingleFlight

_EXPIRED = (400, 401, 403, 404, 410)
_MOST_REMEMBERED = 20_000
_LONGEST_WAIT_S = 900
_NONE_LEFT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,6})")  # in the header RateLimit


class WebClient(Client):
    """For an ordinary server, which gets no token."""

    token = ""

    def __init__(self, scheme: str, bucket: str, config: StoreConfig, origin: str) -> None:
        super().__init__(scheme, bucket, config, origin, route_to(origin, config))
        self._routes: dict[str, Route] = {origin: self.route}
        self._final_urls: dict[str, str] = {}
        self._single_flight, self._held_until = SingleFlight(), 0.0

    def _attempt(
        self,
        call: Call,
        attempts: Attempts,
        max_bytes: int,
        unsigned: Sequence[str],
        into: memoryview | None,
    ) -> Op[Response]:
        url, final_urls, replies = call.query["url"], self._final_urls, list[Response]()

        def ask(start: str) -> Op[None]:
            end, response = yield from self._follow(call, start, max_bytes, unsigned, into)
            replies.append(response)
            if response.status in (200, 206, 416):
                final_urls[url] = end
                if len(final_urls) > _MOST_REMEMBERED:
                    final_urls.pop(next(iter(final_urls)), None)

        if not any(line.startswith("Range") for line in unsigned):
            yield from ask(url)  # nothing else will ask for it soon
            return replies[0]
        for _ in range(2):
            # The many ranges of a file wait for the first, and then go where that was sent.
            yield from self._single_flight.once(url, lambda: url in final_urls, ask(url))
            if replies:
                break
            yield from ask(known := final_urls.get(url, url))
            if known == url or replies[0].status not in _EXPIRED:
                break
            if final_urls.get(url) == known:
                del final_urls[url]
            replies.clear()
        else:
            yield from ask(url)
        return replies[0]

    def _follow(
        self, call: Call, url: str, max_bytes: int, headers: Sequence[str], into: memoryview | None
    ) -> Op[tuple[str, Response]]:
        """The last address, and its reply."""
        redirects = waits = 0
        while True:
            route = self._route_for(call, url)
            is_own = route is self.route
            yield route
            while is_own and (wait_s := self._held_until - time.monotonic()) > 0:
                yield Pause(wait_s, True)
                yield route
            lines = [*headers]
            if is_own and self.token:
                lines.append(f"Authorization: Bearer {self.token}")
            response = yield Request("GET", url, lines, None, max_bytes, into, False, self._outage)
            if is_own:
                self._on_own_reply(call, response)
            is_held = is_own and self._apply_rate_limit(response)
            if (
                is_held
                and response.status == 429
                and (waits := waits + 1) < self._config.max_attempts
            ):
                continue
            if not (location := response.status in REDIRECTS and response.header("location")):
                return url, response
            if (redirects := redirects + 1) > 2 * MOST_REDIRECTS:
                raise StoreError(f"{self._name(call)}: the server redirects again and again")
            before, url = url, urljoin(url, escaped(location.encode("latin-1")))
            if before.startswith("https:") and not url.startswith("https:"):
                raise StoreError(
                    f"{self._name(call)}: the server redirects to an address without TLS"
                )

    def _on_own_reply(self, call: Call, response: Response) -> None:
        """Each reply of the server itself comes here, also a redirect."""

    def _route_for(self, call: Call, url: str) -> Route:
        try:
            origin = origin_of(url)
        except ValueError:
            raise StoreError(f"{self._name(call)}: the server redirects to no address") from None
        if origin not in self._routes:
            self._routes[origin] = route_to(origin, self._config)
        return self._routes[origin]

    def _apply_rate_limit(self, response: Response) -> bool:
        """Hold all requests back for as long as the server asks, if it does."""
        found = _NONE_LEFT.search(response.header("ratelimit"))
        asked = found[1] if found else response.header("retry-after") * (response.status == 429)
        if not asked.isdecimal():
            return False
        now, wait_s = time.monotonic(), min(int(asked[:6]), _LONGEST_WAIT_S)
        if wait_s > 3 and self._held_until < now:
            warn(f"waiting {wait_s} s for the rate limit of {self.route.origin}")
        self._held_until = max(self._held_until, now + wait_s)
        return True

    def _refusal(self, response: Response) -> Refusal | None:
        """Only from the Hub's headers. An error page may quote the request, secrets and all."""
        return Refusal(code) if (code := response.header("x-error-code")) else None

    def _denial(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        return "If the address is signed, its signature may have expired"


def escaped(text: str | bytes) -> str:
    """What is escaped already stays as it is."""
    return quote(text, safe="%/:?#[]@!$&'()*+,;=")
