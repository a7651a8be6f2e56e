"""Files on a web server, which can only be read.

Only GET is used, since an address is often signed for nothing else. A file whose server ignores
`Range` is downloaded once, to a nameless temporary file.
"""

from __future__ import annotations

import mmap
import os
import re
import tempfile

from torchbucket._errors import ConfigError, NotFoundError, StoreError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._queries import query_of
from torchbucket.storage._store import BY_TIME, Details, ObjectInfo, Store
from torchbucket.storage.backends._client import LONGEST_ERROR, Attempts
from torchbucket.storage.backends._dialect import Call, bare_etag
from torchbucket.storage.backends._endpoint import origin_of
from torchbucket.storage.backends._web_client import WebClient, escaped
from torchbucket.storage.http._messages import Failure, Op, Response
from torchbucket.storage.http._single_flight import SingleFlight

_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,18})-\d+|\*)/(\d{1,18})")
_LARGEST_WITHOUT_LENGTH = 1 << 30
_MOST_DOWNLOADS = 512  # each takes a file descriptor
_UNKNOWN = "unversioned"


class WebStore(Store):
    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        super().__init__(scheme, bucket, config)
        self.client = self._make_client()
        self._downloads: dict[ObjectInfo, memoryview] = {}
        self._without_ranges: set[str] = set()
        self._single_flight = SingleFlight()

    def inspect(self, key: str) -> Op[Details]:
        return (yield from self._describe(key, ""))

    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> Op[bytes]:
        room = memoryview(bytearray(stop - start)) if into is None else into
        is_needed = bool(room) and info not in self._downloads
        if is_needed and (yield from self._fetch(info, start, room)):
            return b"" if into is not None else bytes(room)
        while room and info not in self._downloads:
            yield from self._single_flight.once(
                info, lambda: info in self._downloads, self._download(info)
            )
        if room:
            room[:] = self._downloads[info][start:stop]
        return b"" if into is not None else bytes(room)

    def _make_client(self) -> WebClient:
        origin = origin_of(f"{self.scheme}://{self.bucket.rpartition('@')[2]}")
        return WebClient(self.scheme, self.bucket, self.config, origin)

    def _url(self, key: str, version: str) -> str:
        query = query_of(self.scheme, self.bucket, key)
        if "@" in self.bucket and not query:
            raise ConfigError(
                f"{self.uri(key)} stands for an address with a query, which is stored nowhere. "
                "Make the dataset from the whole address"
            )
        return escaped(f"{self.client.route.origin}/{key}" + f"?{query}" * bool(query))

    def _version_in(self, response: Response, asked: str) -> str:
        if etag := bare_etag(response.header("etag")):
            return etag
        seconds = response.time("last-modified")
        return f"{BY_TIME}{seconds:.0f}" if seconds else _UNKNOWN

    def _describe(self, key: str, version: str) -> Op[Details]:
        if not key and self.can_list:
            raise NotFoundError(f"{self.uri(key)} is a folder")
        call = Call("GET", key, {"url": self._url(key, version)})
        attempts, limit = Attempts(), LONGEST_ERROR
        while True:
            response = yield from self.client.exchange(call, attempts, limit, ["Range: bytes=0-0"])
            span = _CONTENT_RANGE.fullmatch(response.header("content-range"))
            length, is_whole = response.header("content-length"), not response.failure
            if response.status == 416 or (response.status == 206 and span):
                size = int(span[2]) if span else 0
            elif response.status == 200 and (is_whole or length.isdecimal()):
                size = len(response.body) if is_whole else int(length)
                self._without_ranges.add(key)
            elif response.status == 200 and response.failure is Failure.TOO_LONG:
                if limit == _LARGEST_WITHOUT_LENGTH:
                    raise StoreError(
                        f"{self.uri(key)} is over 1 GiB, and its server tells no size. Download it "
                        "with another tool"
                    )
                limit = _LARGEST_WITHOUT_LENGTH
                continue
            else:
                yield from self.client.recover(call, response, attempts)
                continue
            info = ObjectInfo(key, size, self._version_in(response, version))
            return Details(info, response.time("last-modified"), "")

    def _fetch(self, info: ObjectInfo, start: int, room: memoryview) -> Op[bool]:
        """False if the server would send the whole file for a part of it."""
        call, attempts = Call("GET", info.key, {"url": self._url(info.key, info.etag)}), Attempts()
        at, stop, is_all = start, start + len(room), len(room) == info.size
        while at < stop:
            if info.key in self._without_ranges:
                if not is_all:
                    return False
                at = 0
            headers = [f"Range: bytes={at}-{stop - 1}"] * (stop - at != info.size)
            limit, rest = stop - at + LONGEST_ERROR, room[at - start :]
            response = yield from self.client.exchange(call, attempts, limit, headers, rest)
            if response.status == 416:
                raise self.changed(info, "a shorter file")
            if response.status == 200 and headers:
                self._without_ranges.add(info.key)
                continue
            if response.status in (200, 206):
                self._require_same(info, response, at, len(rest))
                at += len(response.body)
                if response.status == 206 and response.body:
                    attempts.failures = 0  # a body that is cut again and again still gets there
                    if not response.failure:
                        continue  # a server may send less than was asked for
            if at < stop:
                yield from self.client.recover(call, response, attempts)
        return True

    def _require_same(self, info: ObjectInfo, response: Response, at: int, most: int) -> None:
        if (version := self._version_in(response, info.etag)) != info.etag:
            raise self.changed(info, f"ETag {version}")
        span, size = _CONTENT_RANGE.fullmatch(response.header("content-range")), info.size
        if response.status == 200:
            if (length := response.header("content-length")).isdecimal():
                size = int(length)
            elif not response.failure:
                size = len(response.body)
        elif not (span and span[1] == str(at)):
            raise StoreError(f"{self.uri(info.key)}: the server answers with another range")
        else:
            size = int(span[2])
        if size != info.size or len(response.body) > most:
            raise self.changed(info, f"{max(size, at + len(response.body))} bytes")

    def _download(self, info: ObjectInfo) -> Op[None]:
        try:
            with tempfile.TemporaryFile(prefix="torchbucket-") as file:
                file.truncate(info.size)
                if hasattr(os, "posix_fallocate"):  # or a full disk would end in SIGBUS
                    os.posix_fallocate(file.fileno(), 0, info.size)
                view = memoryview(mmap.mmap(file.fileno(), info.size))
        except OSError as error:
            raise StoreError(
                f"the server of {self.uri(info.key)} sends no ranges, so the file must be kept in "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk"
            ) from error
        yield from self._fetch(info, 0, view)
        self._downloads[info] = view
        if len(self._downloads) > _MOST_DOWNLOADS:
            self._downloads.pop(next(iter(self._downloads)), None)
