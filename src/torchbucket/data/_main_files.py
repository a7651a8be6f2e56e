"""Which of a folder's files are its data, going by their suffixes, and how to name just those."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchbucket import storage
from torchbucket.data.formats._archives import ARCHIVES
from torchbucket.data.formats._lines import BESIDE_LINES
from torchbucket.data.formats._parquet_index import BESIDE_PARQUET
from torchbucket.data.formats._tokens import TOKEN_FILES
from torchbucket.data.images._fields import IMAGE_EXTENSIONS
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.storage import Selection, StoreConfig

_COMPRESSED = r"\.(?:gz|gzip|zst|zstd|bz2|xz)"
_SUFFIX = re.compile(rf"\.[a-z]+{_COMPRESSED}$", re.IGNORECASE)  # a double one, as in ".tar.gz"
_KINDS = {
    "Parquet": Selection("*.parquet"),
    "zip": Selection("*.zip"),
    "tar": Selection(ARCHIVES),
    "lines": Selection(["*.{jsonl,ndjson,txt}", "*.{json,jsonl,ndjson,txt}.*"]),
    "tokens": Selection(TOKEN_FILES),
    "a table": Selection("*.{csv,tsv}"),
}
# What each kind's constructor takes from a folder.
_IN_FOLDERS = {
    "Parquet": Selection(exclude=BESIDE_PARQUET),
    "zip": Selection(ARCHIVES),
    "tar": Selection(ARCHIVES),
    "lines": Selection(exclude=BESIDE_LINES),
    "tokens": Selection(TOKEN_FILES),
}
_FEWEST_DOCUMENTS, _LARGEST_DOCUMENT = 100, 64 << 10


class MainFiles:
    """The files of the kind that has the most bytes.

    Attributes:
        given: The folder, pattern or file that the user named.
        listing: All of its files, with `all_keys`.
        chosen: Those of the main `kind`, with `uris`.
    """

    def __init__(self, given: str, listing: Manifest, *, is_folder: bool) -> None:
        self.given, self.listing, self.is_folder = given, listing, is_folder
        self.all_keys = keys = list(map(listing.key, range(len(listing))))
        suffixes = list(map(suffix_of, keys))
        group_of = {suffix: _group_of(suffix) for suffix in set(suffixes)}
        weights = Counter[tuple[str, str]]()
        for suffix, size in zip(suffixes, listing.sizes, strict=True):
            weights[group_of[suffix]] += size + 1
        self.kind, _ = main = weights.most_common(1)[0][0]
        rows = [row for row, suffix in enumerate(suffixes) if group_of[suffix] == main]
        if _are_documents([suffixes[row] for row in rows], [listing.sizes[row] for row in rows]):
            self.kind = "objects"
        self._rows = self._taken_of(rows) or rows
        self._keys = [keys[row] for row in self._rows]
        self.chosen = listing.take(np.array(self._rows))
        self.uris = [listing.root + key for key in self._keys]

    def argument(self) -> str | list[str]:
        """The shortest way to name exactly the chosen files to the constructor of their kind."""
        if self._taken_of(range(len(self.all_keys))) == self._rows:
            return self.given
        if len(self.uris) == 1:
            return self.uris[0]
        endings = sorted({_written_suffix(key) for key in self._keys})  # patterns mind the case
        if sum(key.endswith(tuple(endings)) for key in self.all_keys) == len(self._keys):
            ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
            if self.is_folder:
                return f"{storage.as_folder(self.given)}**/*{ending}"
            if self.given.endswith("*"):
                return self.given + ending
        return self.uris

    def prefix_options(self) -> dict[str, list[str]]:
        """The patterns with which `from_prefix` takes only the chosen files."""
        own = set(map(suffix_of, self._keys))
        if not (others := set(map(suffix_of, self.all_keys)) - own):
            return {}
        if "" in own:
            return {"exclude": [f"*{suffix}" for suffix in sorted(others)]}
        return {"include": [f"*{suffix}" for suffix in sorted(own)]}

    def _taken_of(self, rows: Sequence[int]) -> list[int]:
        """Those that the constructor takes when it is given what the user named."""
        selection = _IN_FOLDERS.get(self.kind) if self.is_folder else None
        return [row for row in rows if not selection or selection.accepts(self.all_keys[row])]


def find_main_files(uri: str, config: StoreConfig | None) -> MainFiles:
    listing = find_objects(uri, config, Selection(), None)
    store, key = storage.connect(uri, config)
    is_pattern = "*" in key or storage.expanded(key) != [key]
    return MainFiles(uri, listing, is_folder=not (is_pattern or storage.file_at(store, key)))


def suffix_of(key: str) -> str:
    """In lower case. That of a compressed file includes its content's, as in ".jsonl.gz"."""
    return _written_suffix(key).lower()


def is_picture(key: str) -> bool:
    return suffix_of(key)[1:] in IMAGE_EXTENSIONS


def _written_suffix(key: str) -> str:
    return match[0] if (match := _SUFFIX.search(key)) else os.path.splitext(key)[1]


def _group_of(suffix: str) -> tuple[str, str]:
    """A kind, and what tells apart the files of that kind which do not make one dataset."""
    name = f"a{suffix}"
    kind = next((kind for kind, patterns in _KINDS.items() if patterns.accepts(name)), "objects")
    if kind == "objects":
        return kind, "pictures" if is_picture(name) else suffix
    return kind, "text" if suffix.startswith(".txt") else ""  # as a README beside JSON Lines


def _are_documents(suffixes: Sequence[str], sizes: Sequence[int]) -> bool:
    """Many small text files are a sample each."""
    are_many = set(suffixes) == {".txt"} and len(sizes) >= _FEWEST_DOCUMENTS
    return are_many and statistics.median(sizes) < _LARGEST_DOCUMENT
