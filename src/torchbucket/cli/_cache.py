"""`torchbucket cache`."""

from __future__ import annotations

import os
import time

from torchbucket._errors import ConfigError, DataError, StoreError
from torchbucket._util.progress import format_bytes
from torchbucket._util.text import printable
from torchbucket.data import cache


def manage_caches(root: str, only: str, *, verify: bool, clear: bool) -> bool:
    """Returns whether all is sound."""
    if verify and clear:
        raise ConfigError("give --verify or --clear, not both")
    paths = {path[-20:-4]: path for path in cache.cache_files(root)}
    if only and only not in paths:
        raise ConfigError(f"{root} has no cache with the id {only}, only {list(paths)}")
    if not paths:
        print(printable(f"No caches in {root}"))
    is_sound = True
    for name, path in paths.items():
        if only in ("", name):
            print(f"{name}  {format_bytes(os.path.getsize(path))}" + "  deleted" * clear)
            try:
                if clear:
                    cache.remove_cache(path)
                else:
                    is_sound &= _show(path, verify)
            except DataError as error:
                print(printable(f"  {error}"))
                is_sound = False
            except OSError as error:
                raise StoreError(error.errno, error.strerror, path) from error
    return is_sound


def _show(path: str, verify: bool) -> bool:
    damaged = 0
    if verify:
        total, damaged = cache.verify(path)
        remedy = "; they will be read from the source again" * bool(damaged)
        print(f"  {total:,} samples checked, {damaged:,} damaged{remedy}")
    for _, view, count in cache.summarise(path):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(view.used_at))
        print(printable(f"  {view.name}: {count:,} of {view.length:,} cached, last used {used}"))
    return not damaged
