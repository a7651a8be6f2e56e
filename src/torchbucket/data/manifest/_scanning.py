"""Finding the samples inside objects: in parallel, and only once."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from torchbucket import storage
from torchbucket._errors import ConfigError, Error, NotFoundError
from torchbucket._util.progress import Progress, format_bytes
from torchbucket.data.manifest._columns import Piece, pack
from torchbucket.data.manifest._compression import (
    Unpacked,
    compression_of,
    held_bytes,
    require_right_suffix,
)
from torchbucket.data.manifest._indexing import load_manifest, save_manifest
from torchbucket.data.manifest._kept import kept_on_this_machine
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.storage import ObjectInfo, Reader, Store, StoreConfig, Uri

T = TypeVar("T")
Note = Callable[[int], None]  # tells how far into its object a scan has come

_THREADS = 8


def located(objects: Manifest, number: int, config: StoreConfig | None) -> tuple[Store, ObjectInfo]:
    store, key = storage.connect(objects.root + objects.key(number), config)
    return store, ObjectInfo(key, objects.sizes[number], objects.etag(number))


def scan_objects(
    objects: Manifest, config: StoreConfig | None, scan: Callable[[Any, Note], T], *, unpack: bool
) -> tuple[list[T], list[Piece], dict[str, str]]:
    """Call `scan` on each object, several at a time.

    With `unpack` it gets the content of a compressed one. Also returns the columns and the notes
    that the manifest needs for those.
    """
    kinds = [compression_of(objects.key(n)) * unpack for n in range(len(objects))]
    held = [0]
    count, total = len(objects), sum(objects.sizes)
    reached, is_over = [0] * count, threading.Event()

    def scan_one(number: int) -> T:
        def note(position: int) -> None:
            reached[number] = position
            if is_over.is_set():
                raise CancelledError

        with Reader(*located(objects, number, config)) as file:
            if unpack:
                require_right_suffix(file.uri, start := file.read(32))
                held.append(held_bytes(kinds[number], start))
                file.seek(0)
            if kinds[number]:
                content = Unpacked(file.read, file.uri, kinds[number])
                result = scan(content, lambda _: note(content.stored_position))
            else:
                result = scan(file, note)
        note(file.size)
        return result

    # Threads, because zipfile and tarfile block while they read.
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Progress(f"Indexing {objects.root}", total=total >> 20) as progress:
            futures = [pool.submit(scan_one, number) for number in range(count)]
            waiting = set(futures)
            while waiting:
                done, waiting = wait(waiting, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                progress.move_to(sum(reached) >> 20, total >> 20, f"MiB of {format_bytes(total)}")
        results = [future.result() for future in futures]
        if not any(kinds):
            return results, [], {}
        return results, [pack(compressions=kinds)], {"held_bytes": str(max(held))}
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)


def indexed_once(
    objects: Manifest,
    options: Sequence[object],
    index: Callable[[dict[str, str]], Manifest],
    saved_at: Uri | None,
    config: StoreConfig | None,
) -> Manifest:
    """The saved manifest if it is of these very objects and options; else a new one, saved.

    `index` takes the notes to put in the manifest.
    """
    source = hashlib.sha256(
        b"".join([*objects.columns.values(), repr((objects.root, options)).encode()])
    ).hexdigest()[:32]

    def is_current(manifest: Manifest | None) -> bool:
        return manifest is not None and manifest.metadata.get("source") == source

    with contextlib.suppress(NotFoundError):
        if saved_at is not None:
            if is_current(manifest := load_manifest(saved_at, config)):
                return manifest
            if "source" not in manifest.metadata:  # a slip must not overwrite it
                raise ConfigError(
                    f"{saved_at} is the manifest of a split or of another kind of dataset. Open it "
                    "with from_manifest, or give manifest= another place"
                )
    keys = bytes(objects.columns["keys"])
    name = hashlib.sha256(repr((objects.root, keys, options)).encode()).hexdigest()[:32]
    with kept_on_this_machine(name) as path:
        kept = None
        with contextlib.suppress(Error):
            kept = load_manifest(path, None)
        manifest = kept if kept is not None and is_current(kept) else index({"source": source})
        if manifest is not kept:
            try:
                save_manifest(manifest, path, None)
            except OSError as error:
                warnings.warn(f"the index cannot be kept for next time: {error}", stacklevel=2)
    if saved_at is not None:
        save_manifest(manifest, saved_at, config)
    return manifest
