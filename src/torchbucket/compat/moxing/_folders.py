"""Looking at files and folders. In a bucket, a folder is a prefix of keys, or an empty marker."""

from __future__ import annotations

import errno
import glob as local_glob
import os
import re
import stat as modes
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchbucket import storage
from torchbucket._errors import NotFoundError, StoreError
from torchbucket.compat.moxing._access import connect, falling_back_to_moxing, is_remote
from torchbucket.storage import as_folder, file_at, glob_expression, is_folder, seconds_of

Level = tuple[str, list[str], list[str]]


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool

    @property
    def st_size(self) -> int:
        return self.length

    @property
    def st_mtime(self) -> float:
        return self.mtime_nsec / 1e9

    @property
    def st_mode(self) -> int:
        return modes.S_IFDIR | 0o755 if self.is_directory else modes.S_IFREG | 0o644


_FOLDER = FileStatistics(0, 0, True)


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, folder: str, name: str, status: FileStatistics) -> None:
        self.name, self.path, self._status = name, as_folder(folder) + name, status

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._status.is_directory

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._status.is_directory

    def is_symlink(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> FileStatistics:
        return self._status


@falling_back_to_moxing
def stat(url: str) -> FileStatistics:
    """Return the `length`, `mtime_nsec` and `is_directory` of a file or folder."""
    details = file_at(*connect(url))
    if details is None:
        return _FOLDER
    return FileStatistics(details.info.size, int(details.modified_s * 1e9), False)


@falling_back_to_moxing
def exists(url: str) -> bool:
    """Tell whether there is a file or a folder at `url`."""
    if not is_remote(url):
        return os.path.exists(url)
    try:
        return stat(url) is not None
    except NotFoundError:
        return False


@falling_back_to_moxing
def is_directory(url: str) -> bool:
    """Tell whether there is a folder at `url`."""
    if not is_remote(url):
        return os.path.isdir(url)
    store, key = connect(url)
    return is_folder(store, key) or not key


@falling_back_to_moxing
def get_size(url: str, recursive: bool = False) -> int:
    """Return a file's size in bytes, or with `recursive` that of all files in a folder."""
    status = stat(url)
    if not (status.is_directory and recursive):
        return status.length
    store, key = connect(url)
    return sum(sum(page.sizes) for page in store.scan(as_folder(key)))


@falling_back_to_moxing
def list_directory(
    url: str,
    recursive: bool = False,
    remove_sep: bool = True,
    skip_file: bool = False,
    skip_dir: bool = False,
) -> list[str]:
    """Return the sorted paths of what is in a folder, relative to it."""
    names = [n for n in _contents(url, recursive) if not (skip_dir if n[-1] == "/" else skip_file)]
    return [name.removesuffix("/") for name in names] if remove_sep else names


@falling_back_to_moxing
def scan_dir(url: str) -> Iterator[_Entry]:
    """Go through the entries of a folder, as `os.scandir` does."""
    contents = _contents(url, False).items()
    return (_Entry(os.fspath(url), name.removesuffix("/"), status) for name, status in contents)


@falling_back_to_moxing
def walk(
    url: str,
    topdown: bool = True,
    onerror: Callable[[OSError], object] | None = None,
    followlinks: bool = False,
) -> Iterator[Level]:
    """Go through a tree of folders, as `os.walk` does."""
    if not is_remote(url):
        return os.walk(url, topdown, onerror, followlinks)
    levels: dict[str, tuple[list[str], list[str]]] = {}
    for path in _contents(url, True) if is_directory(url) else ():
        folder, _, name = path.removesuffix("/").rpartition("/")
        levels.setdefault(as_folder(folder), ([], []))[path[-1] != "/"].append(name)

    def visit(path: str, top: str) -> Iterator[Level]:
        folders, files = levels.get(path, ([], []))
        if topdown:
            yield top, folders, files
        for name in folders:  # which the caller may have pruned
            yield from visit(f"{path}{name}/", as_folder(top) + name)
        if not topdown:
            yield top, folders, files

    return visit("", url) if levels or is_directory(url) else iter(())


@falling_back_to_moxing
def glob(url: str) -> list[str]:
    """Return the paths that match a shell pattern, in which `**` spans folders."""
    if not is_remote(url):
        return sorted(local_glob.glob(os.fspath(url), recursive=True))
    fixed = re.split(r"[*?[]", url)[0]
    if fixed == url:
        return [url] if exists(url) else []
    folder = fixed[: fixed.rfind("/") + 1]
    pattern = url[len(folder) :]
    if not is_directory(folder):
        return []
    is_match = glob_expression(pattern + "/*" * pattern.endswith("**")).match
    names = _contents(folder, "/" in pattern.rstrip("/") or "**" in pattern)
    found = (name if pattern.endswith("/") else name.removesuffix("/") for name in names)
    shows_hidden = pattern.startswith(".") or "/." in pattern
    return [folder + n for n in found if is_match(n) and (shows_hidden or "/." not in f"/{n}")]


@falling_back_to_moxing
def make_dirs(url: str) -> None:
    """Make a folder and its parents, unless it exists."""
    if not is_remote(url):
        os.makedirs(url, exist_ok=True)
    elif not exists(url):
        store, key = connect(url)
        storage.run(store.put, as_folder(key), b"")
    elif not is_directory(url):
        raise StoreError(errno.EEXIST, "Is a file, not a folder", url)


@falling_back_to_moxing
def mk_dir(url: str) -> None:
    """Make a folder, unless it exists. Its parent must exist."""
    parent = os.path.dirname(os.fspath(url).rstrip("/")) or "."
    if not exists(url) and not is_directory(parent):
        raise NotFoundError(f"cannot make {url}, since there is no folder {parent}")
    make_dirs(url)


def _contents(url: str, recursive: bool) -> dict[str, FileStatistics]:
    """By relative path, sorted. A folder's ends in a slash."""
    store, key = connect(url)
    prefix, found = as_folder(key), dict[str, FileStatistics]()
    for page in store.scan(prefix, recursive=recursive):
        found |= {folder[len(prefix) :]: _FOLDER for folder in page.folders}
        for info, modified in zip(page, page.times, strict=True):
            name = info.key[len(prefix) :]
            found[name] = FileStatistics(info.size, int(seconds_of(modified) * 1e9), False)
            found |= {name[: slash.end()]: _FOLDER for slash in re.finditer("/", name)}
    if store.is_local and recursive:  # a listing has no empty folders
        for folder, inner, _ in os.walk(prefix):
            found |= {os.path.join(folder, n, "")[len(prefix) :]: _FOLDER for n in inner}
    if not found and not stat(url).is_directory:
        raise StoreError(errno.ENOTDIR, "Is a file, not a folder", url)
    return {name: found[name] for name in sorted(found) if name.strip("/")}
