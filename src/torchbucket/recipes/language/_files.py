"""The text of a file, of all files in a folder, or of those that match a pattern."""

from __future__ import annotations

from typing import NamedTuple

from torchbucket import storage
from torchbucket._errors import DataError, NotFoundError
from torchbucket._progress import Progress, say
from torchbucket._text import decode_text
from torchbucket.data import Item, ObjectDataset
from torchbucket.storage import StoreConfig

_NOTES = [f"{folder}{name}" for folder in ("", "*/") for name in ("readme*", "licen[cs]e*", "*.md")]


class TextFile(NamedTuple):
    uri: str
    text: str


def read_files(uri: str, config: StoreConfig | None) -> list[TextFile]:
    """In the order of their names, fetched in parallel."""
    dataset, files = _find(uri, config), []
    with Progress(f"Reading {uri}", total=len(dataset)) as bar:
        for file in dataset:
            files.append(file)
            bar.advance()
    return files


def _find(uri: str, config: StoreConfig | None) -> ObjectDataset:
    place = str(storage.parse_uri(uri))
    if "*" in place:
        folder = place[: place.rindex("/", 0, place.index("*")) + 1]
        pattern = place.removeprefix(folder)
        try:
            return ObjectDataset.from_prefix(
                folder, transform=_decode, include=pattern, config=config
            )
        except DataError as error:
            raise NotFoundError(f"no file matches {pattern}: {error}") from error
    if not place.endswith("/"):
        try:
            return ObjectDataset.from_objects(place, transform=_decode, config=config)
        except NotFoundError:
            pass  # it may be a folder
    dataset = ObjectDataset.from_prefix(place, transform=_decode, exclude=_NOTES, config=config)
    if dataset.skipped:
        say(f"{uri}: left out {dataset.skipped:,} hidden, README, LICENSE or Markdown files")
    return dataset


def _decode(item: Item) -> TextFile:
    return TextFile(item.uri, decode_text(item.read(), item.uri))
