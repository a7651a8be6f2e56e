"""Copying one file between two stores, as a plan."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torchbucket._errors import AccessError, NotFoundError, StoreError
from torchbucket.storage._buffers import allocate
from torchbucket.storage._store import ObjectInfo, Part, Store, Upload, seconds_of
from torchbucket.storage.copying._atomic_file import Destination, PartialFile
from torchbucket.storage.copying._moxing import MoxingStore, copy_by_moxing
from torchbucket.storage.copying._runner import Blocking, Plan, Step
from torchbucket.storage.copying._stamps import (
    CLOCK_TICK_S,
    has_plain_etag,
    is_same,
    origin_text,
    original_time_s,
    stamp_of,
    stamped_time_ns,
)
from torchbucket.storage.http._messages import Op, Pause
from torchbucket.storage.io._uploader import MOST_PARTS, aborting_on_failure

_MOST_KEYS_KNOWN = 250_000
_SERVER_PART = 256 << 20


class File(NamedTuple):
    info: ObjectInfo
    key: str  # at the target
    modified: str | float


class Transfer:
    """Makes the plan for each file that goes from one store to another.

    Args:
        root: The target's folder, or None for a single file.
        moved: Called with each number of bytes that has been copied.
        compare: Leave alone what is the same already.
        original_times: Give downloads the time that they had before they were uploaded, at the
            cost of a request each.
    """

    def __init__(
        self,
        source: Store,
        target: Store,
        root: str | None,
        moved: Callable[[int], None],
        *,
        dry_run: bool = False,
        compare: bool = True,
        original_times: bool = False,
    ) -> None:
        self._source, self._target, self._moved = source, target, moved
        self._dry_run, self._compare, self._original_times = dry_run, compare, original_times
        self.destination = Destination(root if target.is_local and root else "/")
        self.by_moxing = isinstance(source, MoxingStore) or isinstance(target, MoxingStore)
        # One endpoint may serve both dialects, but a copy is asked for with the target's keys.
        self._in_store = source.scheme == target.scheme and source.shares_endpoint(target)
        self._part_size = (source if target.is_local else target).config.part_size_mib << 20
        self._spare: list[memoryview] = []
        is_listed = compare and not (target.is_local or self.by_moxing)
        self._known = _listed(target, root) if is_listed and root is not None else None

    def plan(self, file: File) -> Plan[int | None]:
        """Returns the file's size, or None if it was there already."""
        if self.by_moxing:
            if file.info.size < 0:
                (details,) = yield [Step(partial(self._source.inspect, file.info.key))]
                file = File(details.info, file.key, details.modified_s)
        elif self._in_store:
            try:
                return (yield from self._copy(file, in_store=True))
            except StoreError as error:
                if error.status not in (301, 400, 403, 405, 501):
                    raise
                self._in_store = False  # another region or account, or a store that cannot copy
        return (yield from self._copy(file, in_store=False))

    def _copy(self, file: File, *, in_store: bool) -> Plan[int | None]:
        size = file.info.size
        # A plain copy of a multipart object may get a new ETag, and could not carry our stamp.
        is_one_piece = size <= self._part_size or self.by_moxing
        if in_store:
            is_one_piece = size <= _SERVER_PART and (has_plain_etag(file.info) or not size)
            if not (is_one_piece or self._target.can_copy_parts):
                return (yield from self._copy(file, in_store=False))
        held = 0 if in_store else min(size, self._part_size)
        if is_one_piece or self._dry_run:
            (was_needed,) = yield [Step(partial(self._whole, file, in_store), held)]
            return size if was_needed else None
        # It counts as a part, so that only a few large files are open at a time.
        (stamp_and_time,) = yield [Step(partial(self._prepare, file), self._part_size)]
        if stamp_and_time is None:
            return None
        if self._target.is_local:
            with self.destination.create(file.key) as local:
                yield self._in_parts(
                    size, self._part_size, partial(self._download_part, local, file.info)
                )
                local.commit(stamped_time_ns(*stamp_and_time))
        else:
            yield from self._upload(file, origin_text(*stamp_and_time), in_store)
        return size

    def _prepare(self, file: File) -> Op[tuple[int, float] | None]:
        """The stamp and time for the copy, or None if none is needed."""
        source, info, modified_s = self._source, file.info, seconds_of(file.modified)
        if source.is_local and 0 <= time.time() - modified_s < CLOCK_TICK_S:
            yield Pause(CLOCK_TICK_S, False)
        found = (yield from self._look_up(file.key)) if self._compare else None
        if found and (yield from is_same(source, info, self._target, found)):
            return None
        if self._original_times:
            modified_s = original_time_s((yield from source.inspect(info.key)).origin) or modified_s
        return stamp_of(source, info), modified_s

    def _look_up(self, key: str) -> Op[ObjectInfo | None]:
        if self._known is not None:
            size, _, etag = self._known.get(key, "").partition(" ")
            return ObjectInfo(key, int(size), etag) if size else None
        if self._target.is_local and not os.path.isfile(key):
            return None
        try:
            return (yield from self._target.head(key))
        except (NotFoundError, AccessError):  # some keys may write, but not read
            return None

    def _whole(self, file: File, in_store: bool) -> Op[bool | Blocking]:
        stamp_and_time = yield from self._prepare(file)
        if stamp_and_time is None or self._dry_run:
            return stamp_and_time is not None
        source, info, target = self._source, file.info, self._target
        if in_store:
            yield from target.copy(source, info, file.key)
        elif target.is_local and self.by_moxing:
            with self.destination.create(file.key) as local:
                yield from copy_by_moxing(source, info, target, local.path)
                local.commit(stamped_time_ns(*stamp_and_time))
        elif target.is_local:
            data = yield from source.read(info, 0, info.size)
            return Blocking(partial(self._write, file.key, data, stamped_time_ns(*stamp_and_time)))
        elif self.by_moxing:
            yield from copy_by_moxing(source, info, target, file.key)
        else:
            data = yield from source.read(info, 0, info.size)
            headers = yield from self._headers_of(info)
            yield from target.put(
                file.key, data, origin=origin_text(*stamp_and_time), headers=headers
            )
        self._moved(info.size)
        return True

    def _headers_of(self, info: ObjectInfo) -> Op[Mapping[str, str]]:
        """The content type and user metadata, which only a plain copy in a store keeps itself."""
        return {} if self._source.is_local else (yield from self._source.inspect(info.key)).headers

    def _write(self, path: str, data: bytes, modified_ns: int) -> bool:
        with self.destination.create(path) as local:
            local.write(data, 0)
            local.commit(modified_ns)
        self._moved(len(data))
        return True

    def _upload(self, file: File, origin: str, in_store: bool) -> Plan[None]:
        target, size = self._target, file.info.size
        least = -(-size // (MOST_PARTS << 20)) << 20
        part_size = max(least, _SERVER_PART if in_store else self._part_size)

        def create() -> Op[Upload]:
            headers = yield from self._headers_of(file.info)
            return (
                yield from target.create_upload(
                    file.key, for_copy=in_store, origin=origin, headers=headers
                )
            )

        (upload,) = yield [Step(create)]
        with aborting_on_failure(target, upload):
            send = partial(
                self._part_in_store if in_store else self._upload_part, upload, file.info
            )
            steps = self._in_parts(size, part_size, send)
            parts = yield [Step(s.operation, self._part_size) for s in steps] if in_store else steps
            yield [Step(partial(target.complete_upload, upload, parts))]

    def _in_parts(self, size: int, part_size: int, send: Callable[..., Op[Any]]) -> list[Step]:
        return [
            Step(partial(send, number, start, min(size, start + part_size)), part_size)
            for number, start in enumerate(range(0, size, part_size), start=1)
        ]

    def _download_part(
        self, local: PartialFile, info: ObjectInfo, number: int, start: int, stop: int
    ) -> Op[Blocking]:
        buffer = self._take_buffer(stop - start)
        yield from self._source.read(info, start, stop, buffer[: stop - start])

        def write() -> None:
            local.write(buffer[: stop - start], start)
            self._part_moved(buffer, stop - start)

        return Blocking(write)

    def _upload_part(
        self, upload: Upload, info: ObjectInfo, number: int, start: int, stop: int
    ) -> Op[Blocking]:
        buffer = self._take_buffer(stop - start)
        yield from self._source.read(info, start, stop, data := buffer[: stop - start])

        def send(checksum: dict[str, str]) -> Op[Part]:
            part = yield from self._target.put_part(upload, number, start, data, checksum)
            self._part_moved(buffer, stop - start)
            return part

        return Blocking(partial(self._target.checksum, data, upload.checksum), send)

    def _part_in_store(
        self, upload: Upload, info: ObjectInfo, number: int, start: int, stop: int
    ) -> Op[Part]:
        part = yield from self._target.copy_part(upload, number, self._source, info, start, stop)
        self._moved(stop - start)
        return part

    def _take_buffer(self, size: int) -> memoryview:
        """Fresh memory costs more than filling it, so buffers of the usual size are kept."""
        if size <= self._part_size and self._spare:
            return self._spare.pop()
        return allocate(max(size, self._part_size), will_be_filled=True)

    def _part_moved(self, buffer: memoryview, size: int) -> None:
        self._moved(size)
        if len(buffer) == self._part_size:
            self._spare.append(buffer)


def _listed(target: Store, root: str) -> dict[str, str] | None:
    """What is there. If that is too much to keep, or not ours to list, each file is asked for."""
    known: dict[str, str] = {}
    try:
        for page in target.scan(root):
            known |= {info.key: f"{info.size} {info.etag}" for info in page}
            if len(known) > _MOST_KEYS_KNOWN:
                return None
    except AccessError:
        return None
    return known
