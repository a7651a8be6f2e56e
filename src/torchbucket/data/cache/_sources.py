"""What a cached sample is tied to.

The recipe is the code and settings that make samples; it chooses the cache file. An id names one
sample's data within that file.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._read_ahead import is_image_folder, offers
from torchbucket.data.cache._digest import digest_of

_NAMES_A_FOLDER = re.compile(r"root|dir|folder|path", re.IGNORECASE)
_FILES_SAMPLED = 256
_BYTES_SAMPLED = 64 << 10
_OF_THE_LISTING = {"root", "samples", "imgs", "targets", "classes", "class_to_idx"}


class Source(NamedTuple):
    """A leaf dataset. Its ids are its `sample_id`s, its files' contents, or else its indices."""

    leaf: Any
    recipe: str
    has_ids: bool
    has_files: bool

    @classmethod
    def of(cls, leaf: Any) -> Source:
        has_ids = offers(leaf, "sample_id")
        has_files = not has_ids and is_image_folder(leaf)
        subject: Any = leaf
        if has_files:
            settings = {name: v for name, v in vars(leaf).items() if name not in _OF_THE_LISTING}
            subject = type(leaf), settings
        elif not has_ids and offers(leaf, "fingerprint"):
            subject = leaf, leaf.fingerprint()
        substitute = _Substitutes(ids_cover_objects=has_ids, looks_at_files=not has_files)
        recipe = digest_of(subject, substitute) + _digest_files(substitute.files)
        return cls(leaf, hashlib.sha256(recipe.encode()).hexdigest(), has_ids, has_files)

    @property
    def place(self) -> str:
        if isinstance(self.leaf, ObjectDataset):
            return self.leaf._manifest.root or "objects"
        root = getattr(self.leaf, "root", None)
        return os.fspath(root) if isinstance(root, str | os.PathLike) else type(self.leaf).__name__


def leaves_of(dataset: Any) -> Iterator[Any]:
    getter = type(dataset).__getitem__
    if getter is Subset.__getitem__:
        yield from leaves_of(dataset.dataset)
    elif getter is ConcatDataset.__getitem__:
        for part in dataset.datasets:
            yield from leaves_of(part)
    else:
        yield dataset


class _Substitutes:
    """Replaces what would make a digest change needlessly, and notes the files that it names."""

    def __init__(self, *, ids_cover_objects: bool, looks_at_files: bool) -> None:
        self._ids_cover_objects, self._looks_at_files = ids_cover_objects, looks_at_files
        self.files: list[tuple[str, str]] = []

    def __call__(self, value: Any, name: str) -> Any:
        if isinstance(value, ObjectDataset):
            own = {
                n: v
                for n, v in vars(value).items()
                if n not in ("skipped", "classes") and n[0] != "_"
            }
            if self._ids_cover_objects:
                return type(value), own
            return type(value), own, value.classes, value._manifest.view
        if not (self._looks_at_files and isinstance(value, str | os.PathLike)):
            return NotImplemented
        path = os.fspath(value)
        if not isinstance(path, str) or len(path) > 4096:
            return NotImplemented
        # Where the files are does not count, so that staging them elsewhere keeps the cache.
        if ("." in path or "/" in path) and os.path.isfile(path):
            self.files.append(("/".join(path.split("/")[-2:]) if not name else "", path))
            return f"file {os.path.basename(path)}"
        if _NAMES_A_FOLDER.search(name) and os.path.isdir(path) and not self._ids_cover_objects:
            self.files += _files_under(path)
            return "folder"
        return NotImplemented


def _files_under(root: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = sorted(n for n in folders if is_new and n[0] != "." and n != "__pycache__")
        for path in sorted(os.path.join(folder, n) for n in names if is_new and n[0] != "."):
            if os.path.isfile(path):
                yield os.path.relpath(path, root), path


def _digest_files(files: list[tuple[str, str]]) -> str:
    """Every name and size, and some of the content. Times change whenever data is staged."""
    digest = hashlib.sha256()
    for name, path in files:
        digest.update(os.fsencode(f"{name}\0{os.path.getsize(path)}\0"))
    for _, path in files[:: -(-len(files) // _FILES_SAMPLED) or 1]:
        with open(path, "rb") as file:
            digest.update(file.read(_BYTES_SAMPLED))
            file.seek(max(file.tell(), os.path.getsize(path) - _BYTES_SAMPLED))
            digest.update(file.read(_BYTES_SAMPLED))
    return digest.hexdigest()
