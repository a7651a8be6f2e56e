"""What a URI names: one file, or a folder of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from torchbucket._errors import AccessError, ConfigError, NotFoundError
from torchbucket.storage._selection import Selection
from torchbucket.storage._store import Details, Store
from torchbucket.storage._uri import as_folder
from torchbucket.storage.backends._local import translated
from torchbucket.storage.http._futures import Future, run, run_all
from torchbucket.storage.http._messages import Op


def is_folder(store: Store, key: str) -> bool:
    if store.is_local:
        return os.path.isdir(key)
    pages = store.scan(as_folder(key), recursive=False) if store.can_list else ()
    return any(page.keys or page.folders for page in pages)


def file_at(store: Store, key: str) -> Details | None:
    """The file, or None for a folder. A slash at the end decides only where there are both.

    Raises:
        NotFoundError: There is neither.
    """
    bare = key.rstrip("/")
    if not store.can_list:  # then all that it has is files
        return run(store.inspect, key)
    if not bare or (bare != key and is_folder(store, key)):
        return None
    try:
        details = run(store.inspect, bare)
    except (NotFoundError, AccessError) as error:  # keys may be good for the folder's inside alone
        if bare == key and is_folder(store, key):
            return None
        if isinstance(error, AccessError):
            raise
        hint = "; give a pattern apart from its folder, as include" * ("*" in key)
        raise NotFoundError(f"there is no file or folder {store.uri(key)}{hint}") from None
    # Some tools mark a folder with an empty object of its name.
    return None if not details.info.size and is_folder(store, key) else details


def checked_filter(store: Store, prefix: str, selection: Selection) -> Callable[[str], bool]:
    """A test for names under `prefix`, once it is known that no `exclude` misses its files.

    What is copied or removed by mistake cannot be taken back, so this lists the folder first.
    """
    above = prefix, store.uri(prefix)

    def accepted() -> Iterator[str]:
        names = (key[len(prefix) :] for page in store.scan(prefix) for key in page.keys)
        return (name for name in names if selection.accepts(name, *above))

    if selection.unmatched:
        for _ in accepted():
            if not selection.unmatched:
                break
        selection.require_effect(accepted(), above[1])
    return lambda name: selection.accepts(name, *above)


def remove_tree(store: Store, prefix: str, selection: Selection, *, dry_run: bool) -> Iterator[str]:
    """Yields the key of each file that is gone. Local links are removed, never followed."""
    accepts = checked_filter(store, prefix, selection)
    if store.is_local:
        yield from _remove_local_tree(store, prefix, accepts, dry_run)
        return

    def remove(keys: list[str]) -> Op[list[str]]:
        if not dry_run:
            yield from store.delete_many(keys)
        return keys

    batches = ([k for k in page.keys if accepts(k[len(prefix) :])] for page in store.scan(prefix))
    for keys in run_all((Future(remove, keys) for keys in batches if keys), ahead=8):
        yield from keys


def _remove_local_tree(
    store: Store, root: str, accepts: Callable[[str], bool], dry_run: bool
) -> Iterator[str]:
    if os.path.islink(root.rstrip("/")):
        raise ConfigError(f"{root} is a link; name the folder that it leads to")

    def fail(error: OSError) -> None:
        raise translated(error, error.filename)

    for folder, inner, names in os.walk(root, topdown=False, onerror=fail):
        paths = [os.path.join(folder, name) for name in names]
        paths += filter(os.path.islink, (os.path.join(folder, name) for name in inner))
        chosen = [path for path in paths if accepts(path[len(root) :])]
        if not dry_run:
            run(store.delete_many, chosen)
            if accepts(as_folder(folder)[len(root) :]):
                run(store.delete, as_folder(folder))
        yield from chosen
