"""Deleting other caches of a folder when space runs short.

A cache goes only if no process has it open, and all of its datasets can be read again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import lmdb

from torchbucket import storage
from torchbucket._errors import DataError, Error
from torchbucket._util.progress import format_bytes, warn
from torchbucket.data.cache._database import ORIGINS, WITHOUT_SOURCE, Database, View
from torchbucket.data.cache._environment import folder_locked, is_open_anywhere
from torchbucket.data.cache._folder import cache_files, unlink_cache
from torchbucket.storage import StoreConfig


class KnownSources(NamedTuple):
    """What the dataset that needs the room shows to exist, and how it reaches each scheme."""

    view: View
    places: list[str]
    configs: Mapping[str, StoreConfig | None]


def reclaim(
    folder: str, own_path: str, known: KnownSources, is_short: Callable[[], object]
) -> None:
    """Delete the caches that were used longest ago, for as long as `is_short`."""
    for _, path in sorted(_replaceable(folder, own_path, known)):
        with contextlib.suppress(OSError), folder_locked(folder):  # it may be another user's
            if is_short() and not is_open_anywhere(path):
                size = os.path.getsize(path)
                unlink_cache(path)
                warn(f"to make room, deleted the unused cache {path} ({format_bytes(size)})")


def _replaceable(folder: str, own_path: str, known: KnownSources) -> Iterator[tuple[float, str]]:
    """Those that can be filled again, each with the time of its last use."""
    for path in cache_files(folder):
        with contextlib.suppress(DataError, OSError, lmdb.Error):  # of a later version, or gone
            if path != own_path and not is_open_anywhere(path):
                used_at = _last_use_if_replaceable(Database(path), known)
                if used_at is not None:
                    yield used_at, path


def _last_use_if_replaceable(database: Database, known: KnownSources) -> float | None:
    views = database.views()
    if database.get(WITHOUT_SOURCE) or not all(_has_source(database, v, known) for v in views):
        return None
    return max((view.used_at for view in views), default=0.0)


def _has_source(database: Database, view: View, known: KnownSources) -> bool:
    if origins := json.loads(database.get(ORIGINS + bytes.fromhex(view.id)) or b"[]"):
        return all(_exists(uri, known.configs) for uri in origins)
    # It names no files, so it must be older code's cache of the data that we have now.
    place, own = view.name.rpartition(" (")[0], known.view
    is_digest = " of " not in view.fingerprint  # and not just a type and a length
    is_same_folder = "/" in place and place in known.places and view.length <= own.length
    return is_same_folder or (is_digest and view.fingerprint == own.fingerprint)


def _exists(uri: str, configs: Mapping[str, StoreConfig | None]) -> bool:
    scheme = storage.parse_uri(uri).scheme
    if scheme == "file" or scheme not in configs:
        return scheme == "file" and os.path.isfile(uri)
    impatient = dataclasses.replace(configs[scheme] or StoreConfig(), max_attempts=2)
    try:
        store, key = storage.connect(uri, impatient)
        storage.run(store.head, key)
    except Error:
        return False
    return True
