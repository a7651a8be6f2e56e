"""The text of a file, of all files in a folder, or of those that match a pattern."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from torchbucket._util.progress import Progress, say
from torchbucket._util.text import decode_text
from torchbucket.data import Item, ObjectDataset, find_objects
from torchbucket.storage import Selection, StoreConfig

_NOTES = [f"{folder}{name}" for folder in ("", "*/") for name in ("readme*", "licen[cs]e*", "*.md")]


class TextFile(NamedTuple):
    uri: str
    text: str


def read_files(uri: str, encoding: str, config: StoreConfig | None) -> list[TextFile]:
    """In the order of their names, fetched in parallel."""
    found = find_objects(uri, config, Selection(exclude=_NOTES), None)
    if found.skipped:
        say(f"{uri}: left out {found.skipped:,} hidden, README, LICENSE or Markdown files")
    dataset, files = ObjectDataset(found, partial(_decode, encoding), config), []
    with Progress(f"Reading {uri}", total=len(dataset)) as bar:
        for file in dataset:
            files.append(file)
            bar.advance()
    return files


def _decode(encoding: str, item: Item) -> TextFile:
    return TextFile(item.uri, decode_text(item.read(), item.uri, encoding))
