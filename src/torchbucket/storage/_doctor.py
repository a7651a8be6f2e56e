"""Finding out how a bucket is reached, what may be done with it, and how fast."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchbucket._counters import local as counts
from torchbucket._errors import AccessError, ConfigError, Error, UnavailableError
from torchbucket._util.progress import format_bytes
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._connect import connect
from torchbucket.storage._store import ObjectInfo, Store
from torchbucket.storage._trees import file_at
from torchbucket.storage._uri import Uri, as_folder
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.storage.http._futures import Future, run, run_all
from torchbucket.storage.io._uploader import aborting_on_failure

_PROBE_SIZE, _PARALLEL = 4 << 20, 16
_LARGEST_SKEW_S, _LONGEST_LATENCY_S = 300, 0.15


class Finding(NamedTuple):
    topic: str
    text: str
    advice: str = ""
    is_failure: bool = False


def examine(uri: Uri, config: StoreConfig, *, may_write: bool) -> Iterator[Finding]:
    """Unless `may_write` is false, a few objects are written under `uri` and removed again."""
    store, key = connect(uri, dataclasses.replace(config, max_attempts=2, stall_timeout_s=10))
    if store.is_local:
        raise ConfigError(f"{key} is a local path; give a URI such as bos://BUCKET/FOLDER")
    if not isinstance(store, RemoteStore):
        yield from _examine_other(store, key)
        return
    yield from _settings(store)
    try:
        yield (keys := _credentials(store))
    except AccessError as error:
        yield Finding("Credentials", "failed", str(error), True)
        return
    may_write &= not keys.advice
    doctor = _Doctor(store, key)
    try:
        yield from doctor.look()
        if may_write:
            yield from doctor.write()
        yield from _measure_reading(store, doctor.objects)
    except UnavailableError as error:
        yield Finding("Connection", "failed", str(error), True)
    finally:
        doctor.tidy_up()


def _examine_other(store: Store, key: str) -> Iterator[Finding]:
    """A store without buckets is only tested for reading."""
    if client := getattr(store, "client", None):
        yield Finding("Endpoint", client.route.origin)
    if origin := getattr(client, "token_origin", ""):
        yield Finding("Credentials", f"a token (from {origin})")
    objects: list[ObjectInfo] = []

    def find() -> None:
        if file := file_at(store, key):
            return objects.append(file.info)
        objects.extend(next((page for page in store.scan(as_folder(key)) if page.keys), ()))

    try:
        yield _try("Find", find)
        objects.sort(key=lambda info: -info.size)
        if objects:
            yield _try("Read", lambda: run(store.read, objects[0], 0, min(1, objects[0].size)))
        yield from _measure_reading(store, objects)
    except UnavailableError as error:
        yield Finding("Connection", "failed", str(error), True)


def _settings(store: RemoteStore) -> Iterator[Finding]:
    endpoint, route = store.client.endpoint, store.client.route
    text, advice = f"{endpoint.origin}{endpoint.root} (from {endpoint.source})", ""
    if store.client.dialect.signs_region:
        text += f", region {endpoint.region}"
    if endpoint.origin.startswith("http:"):
        advice = "Data travels unencrypted; outside a private network, use https://"
    elif not route.ca_file:
        advice = "Certificates are not verified; pass ca_file instead of verify_tls=False"
    yield Finding("Endpoint", text, advice)
    if route.proxy:
        advice = "A proxy slows transfers; if the store is reachable without, add it to no_proxy"
        yield Finding("Proxy", route.proxy.rpartition("@")[2], advice)


def _credentials(store: RemoteStore) -> Finding:
    if (source := store.client.keys) is None:
        return Finding("Credentials", "anonymous")
    if (keys := source.if_any()) is None:
        return Finding(
            "Credentials", "none found, so only a public bucket can be read", source.absence
        )
    text = f"{keys.access_key_id[:4]}**** (from {source.origin})"
    return Finding("Credentials", text + ", with a session token" * bool(keys.session_token))


class _Doctor:
    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key = store, key
        self._probe = f"{as_folder(key)}.torchbucket-doctor-{secrets.token_hex(4)}"
        self._written: list[str] = []
        self.objects: list[ObjectInfo] = []

    def look(self) -> Iterator[Finding]:
        store = self._store
        yield (listing := _try("List", self._list))
        if not self.objects and self._key != as_folder(self._key):
            with contextlib.suppress(Error):  # the URI may name one object
                self.objects = [run(store.head, self._key)]
        if self.objects:
            info = self.objects[0]
            yield _try("Read", lambda: run(store.read, info, 0, min(1, info.size)))
        if (skew_s := run(store.client.clock_skew, self._probe)) is not None:
            text = f"{abs(skew_s):.0f} s {'ahead of' if skew_s > 0 else 'behind'} the store's"
            advice = "torchbucket corrects for this, but other tools fail; set the clock"
            is_off = abs(skew_s) > _LARGEST_SKEW_S
            yield Finding("Clock", text if abs(skew_s) > 2 else "right", advice * is_off)
        if not listing.is_failure:
            retries = counts.retries
            seconds = statistics.median(
                _timed(lambda: run(store.list_page, self._probe, "", "", "", 1)) for _ in range(7)
            )
            advice = "Use a bucket, or an internal endpoint, in this machine's region"
            is_far = seconds > _LONGEST_LATENCY_S
            yield Finding("Latency", f"{seconds * 1000:.0f} ms", advice * is_far)
            if counts.retries > retries:
                yield Finding(
                    "Retries", "some", "The store throttles, or the network loses requests"
                )

    def write(self) -> Iterator[Finding]:
        """Deleting is tried first, so that no more than one byte is left if it is refused."""
        store, probe = self._store, self._probe
        deleting = _try("Delete", lambda: run(store.delete, probe))
        self._written.append(probe)
        yield (writing := _try("Write", lambda: run(store.put, probe, b"?")))
        if deleting.is_failure and not writing.is_failure:
            deleting = deleting._replace(advice=f"{deleting.advice}. {store.uri(probe)} is left")
        yield deleting
        if writing.is_failure or deleting.is_failure:
            return
        yield _try("Upload in parts", self._upload_in_parts)
        keys, data = [f"{probe}-{number}" for number in range(_PARALLEL)], os.urandom(_PROBE_SIZE)
        self._written += keys
        seconds = _timed(lambda: list(run_all(Future(store.put, key, data) for key in keys)))
        yield Finding(
            "Upload", f"{format_bytes(_PARALLEL * len(data) / seconds)}/s, {_PARALLEL} at once"
        )
        with contextlib.suppress(AccessError):
            self.objects = list(run_all(Future(store.head, key) for key in keys))

    def tidy_up(self) -> None:
        with contextlib.suppress(Error):  # whose cause has been reported
            run(self._store.delete_many, self._written)

    def _list(self) -> None:
        page = run(self._store.list_page, as_folder(self._key), "", "", "", 100).page
        self.objects = sorted(page, key=lambda info: -info.size)

    def _upload_in_parts(self) -> None:
        upload = run(self._store.create_upload, self._probe)
        with aborting_on_failure(self._store, upload):
            part = run(self._store.put_part, upload, 1, 0, b"?")
            run(self._store.complete_upload, upload, [part])


def _measure_reading(store: Store, objects: list[ObjectInfo]) -> Iterator[Finding]:
    objects = objects[:_PARALLEL]
    sizes = [min(info.size, _PROBE_SIZE) for info in objects]
    futures = [Future(store.read, i, 0, size) for i, size in zip(objects, sizes, strict=True)]
    if sum(sizes):
        with contextlib.suppress(AccessError):  # which "Read" has reported
            seconds = _timed(lambda: list(run_all(futures)))
            text = f"{format_bytes(sum(sizes) / seconds)}/s, {len(futures)} at once"
            yield Finding("Download", text + " (small objects)" * (max(sizes) < _PROBE_SIZE))


def _try(topic: str, action: Callable[[], Any]) -> Finding:
    try:
        action()
    except UnavailableError:
        raise
    except Error as error:
        return Finding(
            topic, "refused" if isinstance(error, AccessError) else "failed", str(error), True
        )
    return Finding(topic, "permitted")


def _timed(action: Callable[[], Any]) -> float:
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at
