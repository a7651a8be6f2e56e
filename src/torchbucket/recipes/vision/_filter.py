"""`include`, `exclude` and `blocklist`: which of a task's pictures are left out."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator

import numpy as np

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket._util.progress import count_of, say
from torchbucket._util.text import decode_text
from torchbucket.data import ObjectDataset
from torchbucket.recipes.config._sections import ImageTaskSection
from torchbucket.recipes.vision._labelled import Labelled
from torchbucket.recipes.vision._sources import PictureFinder
from torchbucket.storage import Selection


class PictureFilter:
    """Call it with each of a task's sources, and then call `report`."""

    def __init__(self, name: str, section: ImageTaskSection, finder: PictureFinder) -> None:
        self._key, self._blocklist = f"tasks.{name}", section.blocklist
        self._has_patterns = bool(section.include or section.exclude)
        self._selection = Selection(section.include, section.exclude, hidden=True)
        self._listed = dict.fromkeys(_lines(section.blocklist, finder) if section.blocklist else ())
        self._kept: list[str] = []
        self._used: set[str] = set()
        self._blocked = 0

    def __call__(self, source: Labelled) -> Labelled | None:
        if not (self._has_patterns or self._listed):
            return source
        is_kept, uris = np.ones(len(source), bool), source.paths
        if isinstance(dataset := source.dataset, ObjectDataset):
            uris = [dataset._root + path for path in dataset._paths()]
        for row, (path, uri) in enumerate(zip(source.paths, uris, strict=True)):
            if self._has_patterns:
                above = uri.removesuffix(path)  # a pattern may start with the archive's top folder
                is_kept[row] = self._selection.accepts(path, above, above.split("/")[-2:][0] + "/")
            if self._listed and (lines := self._listed.keys() & _ends_of(uri)):
                self._used |= lines
                self._blocked += bool(is_kept[row])
                is_kept[row] = False
        source = source.take(np.flatnonzero(is_kept)) if is_kept.any() else None  # type: ignore[assignment]
        self._kept += source.paths if source and self._has_patterns else ()
        return source

    def report(self, *, is_strict: bool = True) -> None:
        """Raises ConfigError for a pattern or a blocklist that plainly misses its aim."""
        self._selection.require_effect(self._kept, self._key)
        for pattern in self._selection.unmatched:
            say(f"{self._key}.exclude: {pattern!r} matches nothing")
        unused = [line for line in self._listed if line not in self._used and line[0] != "#"]
        if unused and not self._used and is_strict:
            raise ConfigError(
                f"{self._key}.blocklist: no line of {self._blocklist} names one of the pictures. "
                f"Its first is {unused[0]!r}; write the end of a path, such as 'daisy/1.jpg'"
            )
        if self._blocklist:
            rest = (
                f"; {count_of(len(unused), 'line')} name none, such as {unused[0]!r}"
                if unused
                else ""
            )
            say(f"{self._blocklist} leaves out {count_of(self._blocked, 'picture')}{rest}")


def _lines(uri: str, finder: PictureFinder) -> Iterator[str]:
    with storage.open(uri, config=finder.store) as file:
        text = unicodedata.normalize("NFC", decode_text(file.read(), file.uri, finder.encoding))
    lines = (
        line.strip().strip('"').replace("\\", "/").removeprefix("./") for line in text.split("\n")
    )
    return filter(None, lines)


def _ends_of(uri: str) -> set[str]:
    parts = unicodedata.normalize("NFC", uri).split("/")
    return {"/".join(parts[first:]) for first in range(len(parts))}
