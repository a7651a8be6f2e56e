"""From an image task's keys to its classes and its datasets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from torchbucket._errors import ConfigError, DataError
from torchbucket.data import Rows, look_alikes
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes._valid_fraction import split_rows
from torchbucket.recipes.config._sections import ImageTaskSection
from torchbucket.recipes.vision._augment import Augmented, build_steps, crops
from torchbucket.recipes.vision._filter import PictureFilter
from torchbucket.recipes.vision._image_files import ImageShape
from torchbucket.recipes.vision._labelled import Label, Labelled, read_labelled
from torchbucket.recipes.vision._sources import PictureFinder
from torchbucket.storage import StoreConfig
from torchbucket.train import SPLITS

_OF_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


class Splits:
    """An image task's classes, and the labelled pictures of each of its splits.

    Attributes:
        sources: By split, the pictures at each of its URIs.
    """

    def __init__(
        self,
        name: str,
        section: ImageTaskSection,
        classes: list[str] | None,
        encoding: str,
        store: StoreConfig | None,
    ) -> None:
        self._name, self._section = name, section
        keys = section.model_dump(include={"image_column", "image_root", "columns"})
        finder = PictureFinder(store=store, encoding=encoding, is_for_predicting=False, **keys)
        self.filter = PictureFilter(name, section, finder)
        self.sources: dict[str, list[Labelled]] = {}
        for split in SPLITS:
            if not (uris := getattr(section, split)):
                continue
            found = [self.filter(read_labelled(u, finder, section, classes)) for u in uris]
            self.sources[split] = list(filter(None, found))
            if not self.sources[split]:
                raise ConfigError(
                    f"tasks.{name}: include, exclude or blocklist leave nothing of {split}"
                )
            classes = classes or self._classes_of(self.sources[split])
        self.classes: list[str] = classes or []

    def labels(self, split: str) -> list[Label]:
        return [label for each in self.sources[split] for label in each.labels_among(self.classes)]

    def set_valid_aside(self, fraction: float, builder: Builder) -> None:
        """By a picture's path in its source, so that it keeps its side in a new zip or folder."""
        whole, section, labels = self.sources["train"], self._section, self.labels("train")
        names = [path for source in whole for path in source.paths]

        def take(rows: Rows) -> list[Labelled]:
            starts = np.cumsum([0, *map(len, whole)])
            parts = np.split(rows, rows.searchsorted(starts[1:-1]))
            triples = zip(whole, parts, starts, strict=False)
            return [source.take(own - start) for source, own, start in triples if len(own)]

        strata = (
            [" ".join(self.classes[n] for n in label) for label in labels]
            if section.stratify
            else None
        )
        parts = split_rows(
            self._name,
            _joined([source.dataset for source in whole]),
            lambda rows: _joined([source.dataset for source in take(rows)]),
            labels,
            fraction,
            builder,
            names=list(self._groups_of(names, section.groups)) if section.groups else names,
            strata=strata,
            are_groups=bool(section.groups),
        )
        self.sources["train"], self.sources["valid"] = map(take, parts)

    def datasets(self, shape: ImageShape, cache: str | None) -> dict[str, Any]:
        section, found = self._section, {}
        for split, sources in self.sources.items():
            # A random crop is part of decoding, so both come after the cache.
            decoder = None if split == "train" and crops(section.augment) else shape.decoder()
            parts = [each.as_dataset(self.classes, decoder, section, cache) for each in sources]
            found[split] = _joined(parts)
        if section.augment:
            steps = build_steps(f"tasks.{self._name}.augment", section.augment, shape)
            found["train"] = Augmented(found["train"], steps)
        return found

    def _groups_of(self, paths: Sequence[str], expression: str) -> Iterator[str]:
        for path, match in zip(paths, map(re.compile(expression).search, paths), strict=True):
            if not match:
                raise ConfigError(f"tasks.{self._name}.groups does not match the path {path!r}")
            yield " ".join(match.groups("")) or match[0]

    def _classes_of(self, sources: Sequence[Labelled]) -> list[str]:
        lists, place = [source.found_classes() for source in sources], sources[0].uri
        names = {name for each in lists for name in each}
        classes = next((each for each in lists if len(each) == len(names)), sorted(names))
        if len(classes) < 2:
            raise DataError(f"{place} needs two or more class folders or labels, and has {classes}")
        if len(parts := [name for name in classes if name.lower() in _OF_SPLITS]) > 1:
            raise DataError(
                f"{place} has the folders {parts}, which are splits and not classes. Give each "
                f"split its own, as in train = '{place.rstrip('/')}/{parts[-1]}'"
            )
        if pair := look_alikes(classes):
            raise DataError(
                f"{place} has the class folders {pair[0]!r} and {pair[1]!r}, which differ only "
                "in case or spaces, or in how accents are stored. Merge them, or rename one"
            )
        return classes


def _joined(parts: list[Any]) -> Any:
    return ConcatDataset(parts) if parts[1:] else parts[0]
