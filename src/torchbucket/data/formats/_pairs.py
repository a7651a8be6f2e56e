"""Matching files by stem: an image with its mask, or with its caption."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Mapping

import numpy as np

from torchbucket._errors import ConfigError, DataError
from torchbucket.data.manifest._columns import pack
from torchbucket.data.manifest._indexing import index_folder
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.storage import Selection, StoreConfig, Uri


def index_pairs(uri: Uri, patterns: Mapping[str, str], config: StoreConfig | None) -> Manifest:
    if not isinstance(patterns, Mapping) or len(patterns) < 2:
        raise ConfigError(
            'expected two or more patterns, such as {"image": "images/*", "mask": "masks/*.png"}'
        )
    expressions = {field: _compile(field, pattern) for field, pattern in patterns.items()}
    listing = index_folder(uri, config, Selection())
    stems = _stems(listing, dict(sorted(expressions.items(), key=lambda e: _rank(patterns[e[0]]))))
    for field, pattern in patterns.items():
        if not any(field in rows for rows in stems.values()):
            raise DataError(
                f"nothing in {listing.root} matches {pattern!r}, the pattern for {field!r}; it has "
                f"keys such as {listing.key(0)!r}"
            )
    whole = sorted(stem for stem, rows in stems.items() if len(rows) == len(patterns))
    alone = sorted(
        row for rows in stems.values() if len(rows) < len(patterns) for row in rows.values()
    )
    if not whole:
        examples = {f: next(stem for stem in stems if f in stems[stem]) for f in patterns}
        raise DataError(
            f"no files in {listing.root} belong together: the part that * stands for must be the "
            f"same, and the first are {examples}"
        )
    folders = [stem.partition("/")[0] if "/" in stem else "" for stem in whole]
    classes = sorted(set(folders) - {""})
    label_of = {"": -1} | {name: label for label, name in enumerate(classes)}
    rows = np.array([stems[stem][field] for stem in whole for field in patterns])
    piece = pack(
        labels=[label_of[folder] for folder in folders],
        file_ends=np.full(len(whole), len(patterns)),
        fields=np.tile(np.arange(len(patterns)), len(whole)),
        orphans=map(listing.key, alone),
    )
    skipped = listing.skipped + len(listing) - len(rows)
    pieces = [*listing.pieces("objects", rows), piece]
    notes = {"fields": json.dumps(list(patterns))}
    return Manifest.build(listing.root, pieces, classes, skipped, notes)


def _compile(field: object, pattern: object) -> re.Pattern[str]:
    if not isinstance(field, str) or not isinstance(pattern, str) or pattern.count("*") > 2:
        raise ConfigError(f"expected a name and a pattern such as 'masks/*.png', not {pattern!r}")
    before, star, after = pattern.removeprefix("./").removesuffix(".*").partition("*")
    if not star or "*" in after:
        raise ConfigError(f"{pattern!r} needs one *, for the part that the files have in common")
    has_extension = "." in after.rpartition("/")[2] and not pattern.endswith(".*")
    extension = "" if has_extension else r"(?:\.[^./]*)?"
    return re.compile(f"{re.escape(before)}(.+?){re.escape(after)}{extension}", re.I | re.DOTALL)


def _rank(pattern: str) -> tuple[int, int]:
    """The more particular pattern comes first."""
    return -len(os.path.splitext(pattern)[0]), -len(pattern)


def _stems(listing: Manifest, expressions: dict[str, re.Pattern[str]]) -> dict[str, dict[str, int]]:
    """Each stem's rows by field. A key belongs to the first expression that matches it."""
    stems: dict[str, dict[str, int]] = {}
    for row in range(len(listing)):
        key = unicodedata.normalize("NFC", listing.key(row))  # a Mac takes accents apart
        for field, expression in expressions.items():
            if match := expression.fullmatch(key):
                other = stems.setdefault(match[1], {}).setdefault(field, row)
                if other != row:
                    raise DataError(
                        f"{listing.root} has both {listing.key(other)!r} and {key!r} as the "
                        f"{field!r} of one sample. Give its pattern an extension"
                    )
                break
    return stems
