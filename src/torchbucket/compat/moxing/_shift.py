"""`mox.file.shift`: the standard library's file calls learn OBS URLs."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import glob
import os
import pkgutil
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from torchbucket._errors import ConfigError, StoreError
from torchbucket.compat.moxing import _folders, _moving
from torchbucket.compat.moxing._access import connect, is_remote
from torchbucket.compat.moxing._contents import OpenFile
from torchbucket.storage import MoxingStore


def shift(source: str, target: str) -> None:
    """With `("os", "mox")`, make `open`, `glob`, `os` and `shutil` accept OBS URLs too."""
    if (source, target) != ("os", "mox"):
        raise ConfigError(f"only shift('os', 'mox') is known, not {(source, target)}")
    for (module, name), ours in _SHIFTED.items():
        if not isinstance(usual := getattr(module, name), _Dispatcher):
            setattr(
                module, name, dispatcher := _Dispatcher(f"{module.__name__}:{name}", usual, ours)
            )
            for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                abilities.update([dispatcher] * (usual in abilities))


class _Dispatcher:
    """Calls ours for a URL. It is an object, since a class that holds a function would bind it."""

    def __init__(self, name: str, usual: Callable[..., Any], ours: Callable[..., Any]) -> None:
        functools.update_wrapper(self, usual)
        self._name, self._usual, self._ours = name, usual, ours

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(map(is_remote, (*args[:2], *kwargs.values())))
        return (self._ours if is_ours else self._usual)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _open(
    file: str,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> Any:
    if isinstance(store := connect(file)[0], MoxingStore):
        return store.file.File(file, mode)
    return OpenFile(file, mode, encoding, errors, newline)


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    def __init__(self, path: str) -> None:
        self._entries = _folders.scan_dir(path)

    def __iter__(self) -> Iterator[Any]:
        return self._entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *exc_info: object) -> None:
        """Nothing is held open."""


def _remove(path: str) -> None:
    if _folders.stat(path).is_directory:
        raise StoreError(errno.EISDIR, "Is a folder, not a file", path)
    _moving.remove(path)


def _rmdir(path: str) -> None:
    if _folders.list_directory(path):
        raise StoreError(errno.ENOTEMPTY, "The folder is not empty", path)
    _moving.remove(path, recursive=True)


def _into(function: Callable[[str, str], None]) -> Callable[..., str]:
    """As in shutil: a folder as the destination means into it."""

    def call(src: str, dst: str, *args: Any, **options: Any) -> str:
        if _folders.is_directory(dst):
            dst = os.path.join(dst, os.path.basename(os.fspath(src).rstrip("/")))
            if function is _moving.rename and _folders.exists(dst):
                raise StoreError(errno.EEXIST, "The destination exists already", dst)
        function(src, dst)
        return dst

    return call


def _copytree(src: str, dst: str, symlinks: bool = False, ignore: Any = None, **_: Any) -> str:
    if ignore:
        raise ConfigError("ignore= does not work with OBS URLs; use tb.copy(exclude=...)")
    _moving.copy_parallel(src, dst)
    return dst


_SHIFTED: dict[tuple[Any, str], Callable[..., Any]] = {
    (builtins, "open"): _open,
    (os, "listdir"): lambda path: _folders.list_directory(path),
    (os, "scandir"): _Entries,
    (os, "walk"): lambda top, *args, **options: _folders.walk(top, *args, **options),
    (os, "stat"): lambda path, **_: _folders.stat(path),
    (os, "mkdir"): lambda path, *_, **__: _folders.mk_dir(path),
    (os, "makedirs"): lambda name, *_, **__: _folders.make_dirs(name),
    (os, "remove"): _remove,
    (os, "unlink"): _remove,
    (os, "rmdir"): _rmdir,
    (os, "rename"): lambda src, dst: _moving.rename(src, dst),
    (os, "replace"): lambda src, dst: _moving.rename(src, dst),
    (os.path, "exists"): lambda path: _folders.exists(path),
    (os.path, "isdir"): lambda s: _folders.is_directory(s),
    (os.path, "isfile"): lambda path: (
        _folders.exists(path) and not _folders.stat(path).is_directory
    ),
    (os.path, "getsize"): lambda filename: _folders.get_size(filename),
    (os.path, "getmtime"): lambda filename: _folders.stat(filename).mtime_nsec / 1e9,
    (glob, "glob"): lambda pathname, **_: _folders.glob(pathname),
    (glob, "iglob"): lambda pathname, **_: iter(_folders.glob(pathname)),
    **{(shutil, name): _into(_moving.copy) for name in ("copy", "copy2", "copyfile")},
    (shutil, "copytree"): _copytree,
    (shutil, "move"): _into(_moving.rename),
    (shutil, "rmtree"): lambda path, *_, **__: _moving.remove(path, recursive=True),
}
