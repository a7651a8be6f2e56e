"""The cache files in a folder. Nothing else in it is ever touched."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from torchbucket._errors import ConfigError, DataError, NotFoundError
from torchbucket.data.cache._database import Database, View
from torchbucket.data.cache._environment import folder_locked
from torchbucket.storage import Uri, parse_uri

_FILE_NAME = re.compile(r"\.torchbucket-cache-[0-9a-f]{16}\.mdb")
_NETWORK = re.compile(r"nfs\d?|cifs|smb\w*|lustre|gpfs|ceph|beegfs|glusterfs|9p|afs|fuse\..*")


class Summary(NamedTuple):
    path: str
    view: View
    count: int  # type: ignore[assignment]


def local_folder(root: Uri) -> str:
    location = parse_uri(root)
    if location.scheme != "file":
        raise ConfigError(f"a cache must be in a local folder, not in {location}")
    if os.path.exists(location.key) and not os.path.isdir(location.key):
        raise ConfigError(f"{location.key} is a file; a cache needs a folder")
    return os.path.normpath(location.key)


def cache_path(folder: str, recipe: str) -> str:
    return os.path.join(folder, f".torchbucket-cache-{recipe[:16]}.mdb")


def cache_files(root: Uri) -> list[str]:
    folder = local_folder(root)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in sorted(filter(_FILE_NAME.fullmatch, names))]


def summarise(path: str) -> list[Summary]:
    database = Database(path)
    return [Summary(path, view, database.count(view)) for view in database.views()]


def verify(path: str) -> tuple[int, int]:
    return Database(path).drop_damaged()


def remove_cache(path: str) -> None:
    """Jobs that have it open go on undisturbed, and free its space when they end."""
    with folder_locked(os.path.dirname(path)):
        unlink_cache(path)


def unlink_cache(path: str) -> None:
    """The caller holds the folder's lock."""
    for name in (path, f"{path}-lock"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)


def find_complete(folder: str, name: str | None) -> Summary:
    """The cache last used under `name`, for opening without a source."""
    found = [summary for path in cache_files(folder) for summary in summarise(path)]
    names = sorted({summary.view.name for summary in found})
    if name is None and len(names) > 1:
        raise ConfigError(f"{folder} has several caches; choose with name=: {names}")
    found = [summary for summary in found if name in (None, summary.view.name)]
    if not found:
        raise NotFoundError(
            f"{folder} has no cache" + f" named {name!r}, only {names}" * bool(names)
        )
    newest = max(found, key=lambda summary: summary.view.used_at)
    if newest.count < newest.view.length:
        raise DataError(
            f"the cache {newest.view.name!r} in {folder} has {newest.count:,} of "
            f"{newest.view.length:,} samples. Open it with its source, and call build()"
        )
    return newest


def network_file_system(folder: str, mounts_path: str = "/proc/self/mounts") -> str | None:
    """The type of the folder's file system, if that is a network's."""
    try:
        with open(mounts_path, errors="replace") as file:
            mounts = {row[1].replace("\\040", " "): row[2] for row in map(str.split, file)}
    except OSError:
        return None
    path = os.path.realpath(folder)
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    kind = mounts.get(path, "")
    return kind if _NETWORK.fullmatch(kind) and "overlay" not in kind else None
