"""Copying, renaming and removing."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable

from torchbucket import storage
from torchbucket._errors import ConfigError, NotFoundError
from torchbucket.compat.moxing._access import (
    config,
    connect,
    falling_back_to_moxing,
    is_remote,
    uri_of,
)
from torchbucket.compat.moxing._folders import exists, is_directory, list_directory, make_dirs
from torchbucket.job import noting_failures
from torchbucket.storage import Copying, Selection, as_folder, file_at, remove_tree


@noting_failures
@falling_back_to_moxing
def copy(src_url: str, dst_url: str, client_id: int = 0) -> None:
    """Copy a file. If `dst_url` is a folder or ends in a slash, the file goes into it."""
    storage.copy(uri_of(src_url), uri_of(dst_url), config=config(), progress=False)


@noting_failures
@falling_back_to_moxing
def copy_parallel(
    src_url: str,
    dst_url: str,
    file_list: Iterable[str] | None = None,
    threads: int = 16,
    is_processing: bool = True,
    use_queue: bool = True,
) -> None:
    """Copy a folder's contents, or those in `file_list`. The last three arguments are ignored."""
    if file_list is None:
        storage.copy(uri_of(src_url), uri_of(dst_url), config=config())
        return
    (source, key), (target, goal) = connect(src_url), connect(dst_url)
    prefix, top = as_folder(key), as_folder(os.fspath(src_url))
    wanted = {os.path.normpath(os.fspath(name).removeprefix(top)).lstrip("/") for name in file_list}
    missing = set(wanted)

    def accepts(name: str) -> bool:
        missing.discard(name.rstrip("/"))
        return name in wanted

    copying = Copying(source, target, as_folder(goal), progress=True)
    copying.run(copying.files_under(prefix, accepts))
    if absent := [name for name in sorted(missing) if not is_directory(top + name)]:
        raise NotFoundError(f"{len(absent):,} of file_list are not in {src_url}: {absent[:5]}")


@falling_back_to_moxing
def rename(src_url: str, dst_url: str) -> None:
    """Move a file or a folder. A folder's contents join those of one that is there already."""
    if not (is_remote(src_url) or is_remote(dst_url) or os.path.isdir(dst_url)):
        shutil.move(src_url, dst_url)
        return
    old, new = (as_folder(str(storage.parse_uri(uri_of(url)))) for url in (src_url, dst_url))
    if old == new:
        return
    is_tree = file_at(*connect(src_url)) is None
    if is_tree and (new.startswith(old) or old.startswith(new)):
        raise ConfigError(f"cannot rename {src_url} to {dst_url}: one holds the other")
    storage.copy(uri_of(src_url), uri_of(dst_url), config=config(), progress=False)
    if is_tree:
        names = ["", *list_directory(src_url, recursive=True, remove_sep=False)]
        for name, following in zip(names, [*names[1:], None], strict=True):
            if name == as_folder(name) and not (following and following.startswith(name)):
                make_dirs(as_folder(os.fspath(dst_url)) + name)  # it is empty
    remove(
        as_folder(os.fspath(src_url)) if is_tree else os.fspath(src_url).rstrip("/"), recursive=True
    )


@falling_back_to_moxing
def remove(url: str, recursive: bool = False) -> None:
    """Remove a file, or with `recursive` a folder. As in MoXing, anything else is left alone."""
    store, key = connect(url)
    if store.is_local and os.path.islink(key.rstrip("/")):
        os.unlink(key.rstrip("/"))
    elif exists(url) and file_at(store, key):
        if not key.endswith("/"):
            storage.run(store.delete, key)
    elif recursive and is_directory(url):
        list(remove_tree(store, as_folder(key), Selection(hidden=True), dry_run=False))
