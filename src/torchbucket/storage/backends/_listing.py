"""Listing in parallel, by splitting the range of keys. It needs no folders to split on.

A span (after, last] is listed page by page. While requests are to spare, its remainder is probed
at growing distances, one key a probe, and the farthest places that still have keys behind them
become borders of new spans. Spans never overlap, so every key is listed once.

A store that cannot start from a key fails the probes, and is listed page by page. So is one that
has an order of its own. If that shows only after a split, the listing starts again.
"""

from __future__ import annotations

import os
from array import array
from bisect import bisect_right
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING
from urllib.parse import unquote

from torchbucket._errors import StoreError
from torchbucket.storage._store import Page
from torchbucket.storage.backends._dialect import Listed
from torchbucket.storage.http._futures import Future, wait_for_any
from torchbucket.storage.http._messages import Op

if TYPE_CHECKING:
    from torchbucket.storage.backends._remote import RemoteStore

_PAGE = 1000
_MOST_PROBES = 24
_BORDERS_PER_ROUND = 2
_STUCK_ATTEMPTS = 3


@dataclass(eq=False)
class _Span:
    after: str = ""
    last: str | None = None  # None: to the end
    token: str = ""
    is_finished: bool = False
    probes: dict[Future[Listed], str] = field(default_factory=dict)

    def holds(self, key: str) -> bool:
        return key > self.after and (self.last is None or key <= self.last)


class _DisorderError(Exception):
    pass


def scan_in_parallel(
    store: RemoteStore, prefix: str, delimiter: str
) -> Generator[Page, None, None]:
    # A border inside a folder would list that folder twice.
    can_split = store.can_list_from_key and not delimiter
    scan = _Scan(store, prefix, delimiter, store.config.max_list_requests if can_split else 1)
    given = array("q")  # the hashes of keys, which take less memory
    try:
        for page in scan.run():
            given.extend(map(hash, page.keys if can_split else ()))
            yield page
    except _DisorderError:
        known = set(given)
        for page in _Scan(store, prefix, delimiter, 1).run():
            yield page.only(lambda key: hash(key) not in known)


def _split_points(prefix: str, first: str, last: str) -> list[str]:
    """Places beyond a page, from a few pages away to as far as keys with `prefix` can go."""
    shared = len(os.path.commonprefix([first, last]))  # noqa: RUF071 - these are keys, not paths
    points = set()
    for at in range(len(prefix), min(shared + 1, len(last))):
        code = ord(last[at])
        step = 4 if at == shared - 1 else 1
        if at == shared:  # the page itself crossed this many values of this character
            step = 4 * (code - ord(first[at : at + 1] or last[at]) + 1)
        while code + step < (0x7F if code < 0x7F else 0xD800):
            # Stores that keep objects as files dislike a marker that ends in "." or "/".
            points.add(last[:at] + max(chr(code + step), "0"))
            if code < 0x7F:
                break
            step *= 4
    nearest_first = sorted(points)
    return nearest_first[:: -(-len(points) // _MOST_PROBES) or 1]


class _Scan:
    def __init__(self, store: RemoteStore, prefix: str, delimiter: str, most_spans: int) -> None:
        self._store, self._prefix, self._delimiter = store, prefix, delimiter
        self._most_spans = most_spans
        self._has_split = False
        self._first_name = ""
        self._pages: dict[Future[Listed], _Span] = {}
        self._probes: dict[Future[Listed], _Span] = {}

    def run(self) -> Generator[Page, None, None]:
        try:
            self._request_page(_Span())
            while self._pages or self._probes:
                for future in wait_for_any([*self._pages, *self._probes]):
                    if future in self._pages:
                        yield self._take_page(future)
                    elif future in self._probes:
                        self._take_probe(future)
        finally:
            for future in [*self._pages, *self._probes]:
                future.cancel()

    def _request_page(self, span: _Span) -> None:
        self._pages[Future(self._page_after, span.after, span.token).start()] = span

    def _take_page(self, future: Future[Listed]) -> Page:
        span, listed = self._pages.pop(future), future.result()
        page, keys = listed.page, listed.page.keys
        self._first_name = self._first_name or next(iter(keys + page.folders), "")
        if any(a >= b for a, b in pairwise([span.after, *keys])):
            if self._has_split:
                raise _DisorderError
            self._most_spans = 1
        if span.last is not None and keys and keys[-1] >= span.last:
            span.is_finished = True
            end = bisect_right(keys, span.last)
            return Page(keys[:end], page.sizes[:end], page.etags[:end], [], page.times[:end])
        if not listed.is_truncated:
            span.is_finished = True
            return page
        span.after, span.token = _end_of(page) or listed.marker or span.after, listed.token
        if "%" in span.token and self._store.can_list_from_key:
            # OSS escapes its token, and other stores' stand as they are. The last key always works.
            span.token = "" if _end_of(page) else unquote(span.token)
        self._request_page(span)
        probing = len(set(self._probes.values()))
        if keys and not span.probes and len(self._pages) + probing < self._most_spans:
            for point in filter(span.holds, _split_points(self._prefix, keys[0], keys[-1])):
                probe = Future(self._probe, point).start()
                span.probes[probe], self._probes[probe] = point, span
        return page

    def _take_probe(self, future: Future[Listed]) -> None:
        span = self._probes.pop(future)
        if span in self._probes.values():
            return
        # Probes that found the same key have nothing between them; the nearest stands for all.
        border_before: dict[str, str] = {}
        for probe, point in span.probes.items():
            for key in probe.result().page.keys[:1]:
                if key > point:
                    border_before.setdefault(key, point)
        span.probes.clear()
        borders = [b for key, b in border_before.items() if span.holds(b) and span.holds(key)]
        for border in sorted(borders, reverse=True)[:_BORDERS_PER_ROUND]:
            if not span.is_finished and len(self._pages) < self._most_spans:
                self._has_split = True
                self._request_page(_Span(border, span.last))
                span.last = border

    def _probe(self, point: str) -> Op[Listed]:
        try:
            listed = yield from self._store.list_page(self._prefix, "", point, "", 1)
        except StoreError as error:
            if error.status not in (400, 501):
                raise
        else:
            if all(key > point for key in listed.page.keys):
                return listed
        self._most_spans = 1
        return Listed(Page(), False)

    def _page_after(self, after: str, token: str) -> Op[Listed]:
        for _ in range(_STUCK_ATTEMPTS):
            listed = yield from self._store.list_page(
                self._prefix, self._delimiter, after, token, _PAGE
            )
            if listed.page.folders[:1] == [after]:  # its keys do come after its own name
                del listed.page.folders[0]
            if self._has_moved(listed, after, token):
                return listed
        if self._has_split:
            raise _DisorderError
        raise StoreError(
            f"the listing of {self._store.uri(self._prefix)} does not move past {after!r}: the "
            "store ignores the cursor. Try list_version=1; for OBS, use obs://"
        )

    def _has_moved(self, listed: Listed, after: str, token: str) -> bool:
        names = [*listed.page.keys, *listed.page.folders]
        if not names:
            return (
                not listed.is_truncated or listed.token not in ("", token) or listed.marker > after
            )
        if self._has_split:
            return min(names) > after
        # The store may have an order of its own, so only a repeated key proves anything.
        return after not in names and not (after and names[0] == self._first_name)


def _end_of(page: Page) -> str:
    return max(page.keys[-1:] + page.folders[-1:], default="")
