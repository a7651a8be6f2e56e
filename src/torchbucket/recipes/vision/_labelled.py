"""Pictures with their labels, before any of them is decoded."""

from __future__ import annotations

import ast
import copy
import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError
from torchbucket._util.progress import say
from torchbucket.data import (
    ImageDecoder,
    Labels,
    ObjectDataset,
    Rows,
    fingerprint,
    label_table,
    picture_and_label,
    picture_in,
    prefetch,
)
from torchbucket.data.cache import CachedDataset
from torchbucket.recipes.config._sections import ImageTaskSection
from torchbucket.recipes.vision._idx import IMAGES_NAME, read_idx_pair
from torchbucket.recipes.vision._image_files import MemoryImages, with_label
from torchbucket.recipes.vision._sources import PictureFinder, is_picture, paths_in

Label = tuple[int, ...]  # one class, or with `multi_label` any number

_SEPARATORS = "[,;|]"
_QUOTED = (
    r"""'(?:[^'\\\n]|\\[\\'"tn]|\\u[0-9a-f]{4})*'|"(?:[^"\\\n]|\\[\\'"tn]|\\u[0-9a-f]{4})*\""""
)
# A name in round brackets, such as "(other)", is no list.
_LIST = re.compile(r"""\s*(?:(?:\[|[({](?=['"\d)}]))(.*)[])}]|set\(\))\s*""", re.DOTALL)
_NUMBERS = re.compile(r"[\d\s.]*")
_USUAL_COLUMNS = ("label", "labels", "class", "category", "target", "tags")
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "")


class Labelled:
    """The pictures at one URI. A label is an index into `classes`, or else into the task's.

    Attributes:
        are_own: Whether the dataset's samples come with these labels.
        are_folders: Whether the classes are the names of folders.
    """

    def __init__(
        self,
        uri: str,
        dataset: Any,
        classes: list[str] | None,
        labels: list[Label] | None,
        are_own: bool,
    ) -> None:
        self.uri, self.dataset, self.classes, self.are_own = uri, dataset, classes, are_own
        self.paths = (
            paths_in(dataset)
            if isinstance(dataset, ObjectDataset)
            else list(map(str, range(len(dataset))))
        )
        self.are_folders = False
        if labels is not None:
            self.labels = labels

    @cached_property
    def labels(self) -> list[Label]:
        """WebDataset's are files, so they are fetched only if they are needed."""
        say(f"Reading the labels in {self.uri}")
        plain = copy.copy(self.dataset)
        plain.transform = lambda sample: (picture_and_label(sample, None, "cls")[1],)
        return list(plain)

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Rows) -> Labelled:
        if len(rows) == len(self):
            return self
        other, chosen = copy.copy(self), rows.tolist()
        is_ours = isinstance(self.dataset, ObjectDataset)
        other.dataset = self.dataset._take(rows) if is_ours else Subset(self.dataset, chosen)
        other.paths = [self.paths[row] for row in chosen]
        if "labels" in vars(self):
            other.labels = [self.labels[row] for row in chosen]
        return other

    def found_classes(self) -> list[str]:
        """A folder without pictures is no class, but a number that no row has is one."""
        if self.classes is None:
            return list(map(str, range(max(map(max, self.labels)) + 1)))
        used = set(chain.from_iterable(self.labels))
        return [name for n, name in enumerate(self.classes) if n in used or not self.are_folders]

    def labels_among(self, classes: Sequence[str]) -> list[Label]:
        distinct = set(self.labels)
        used = sorted(set(chain.from_iterable(distinct)))
        if self.classes is None:
            if not 0 <= used[0] <= used[-1] < len(classes):
                raise DataError(
                    f"{self.uri} has labels beyond the training set's {len(classes)} classes"
                )
            return self.labels
        table = label_table([self.classes[n] for n in used], classes, self.uri)
        number_of: Any = dict(zip(used, table, strict=False))
        moved = {label: tuple(map(number_of.get, label)) for label in distinct}
        return list(map(moved.__getitem__, self.labels))

    def as_dataset(
        self,
        classes: list[str],
        decoder: ImageDecoder | None,
        section: ImageTaskSection,
        cache: str | None,
    ) -> Any:
        """A dataset of (pixels, label). Without `decoder`, each picture is still to be decoded."""
        dataset, is_direct = copy.copy(self.dataset), self.are_own and not section.multi_label
        if not isinstance(dataset, ObjectDataset):  # in memory, and so in no need of a cache
            labels = self.labels_among(classes)
            images = dataset
            if isinstance(dataset, Subset):
                images = dataset.dataset = copy.copy(dataset.dataset)
            images.transform = decoder
            return dataset if is_direct else _Relabelled(dataset, labels, len(classes), True)
        if is_direct and self.classes is None:
            dataset.transform = partial(_with_number, decoder, len(classes))
        elif is_direct := is_direct and set(dataset.classes) <= set(classes):
            dataset = dataset._with_classes(classes)
            dataset.transform = decoder or with_label
        else:
            dataset.transform = partial(_without_label, decoder, section.image_column)
        dataset = CachedDataset(dataset, cache) if cache else dataset
        if is_direct:
            return dataset
        return _Relabelled(dataset, self.labels_among(classes), len(classes), section.multi_label)


def read_labelled(
    uri: str, finder: PictureFinder, section: ImageTaskSection, known: list[str] | None
) -> Labelled:
    """`known` has the task's classes, once there are some. Unlabelled pictures are left out."""
    if IMAGES_NAME.search(uri):
        images = MemoryImages(*read_idx_pair(uri, finder.store), str(storage.parse_uri(uri)))
        return Labelled(uri, images, None, [(n,) for n in images.labels.tolist()], True)
    dataset = finder.pictures_at(uri)
    manifest = dataset._manifest
    if "cls" in manifest.field_names:
        return Labelled(uri, dataset, None, None, True)
    if manifest.format == "parquet" or "values" in manifest.columns:
        found = Labelled(uri, dataset, *_in_columns(uri, dataset, section, known), False)
        if "values" in manifest.columns:  # so that other cells do not hide an overlap of splits
            dataset._use(manifest.without_values())
            found = _one_row_each(found) if section.multi_label else found
        is_kept = [bool(label) or section.multi_label for label in found.labels]
        what = "rows without a label"
    else:
        found = Labelled(
            uri, dataset, dataset.classes, _singly(dataset.labels), not manifest.field_names
        )
        if not found.classes:
            found = _by_parent_folder(found)
        found.are_folders, what = True, "objects that are not images in class folders"
        pairs = zip(found.labels, found.paths, strict=True)
        is_kept = [bool(label) and is_picture(path) for label, path in pairs]
    if not any(is_kept):
        raise DataError(
            f"{uri} has no pictures with a label; each needs a class folder, or a table"
        )
    if left_out := is_kept.count(False) + dataset.skipped * found.are_folders:
        say(f"{uri}: {what}: {left_out:,} left out")
    return found.take(np.flatnonzero(is_kept))


def _one_row_each(found: Labelled) -> Labelled:
    """A table may have a row for each of a picture's labels."""
    firsts: dict[str, int] = {}
    for row, path in enumerate(found.paths):
        if (first := firsts.setdefault(path, row)) != row:
            found.labels[first] = tuple(sorted({*found.labels[first], *found.labels[row]}))
    return found.take(np.array(list(firsts.values())))


def _by_parent_folder(found: Labelled) -> Labelled:
    """For a pattern such as "d/*/*.jpg", whose objects have no labels."""
    names = [path.rpartition("/")[0].partition("/")[0] for path in found.paths]
    found.classes = sorted(set(names) - {""})
    number_of = {name: number for number, name in enumerate(found.classes)}
    found.labels, found.are_own = _singly(map(number_of.get, names)), False
    return found


def _singly(labels: Iterable[int | None]) -> list[Label]:
    shared: dict[int | None, Label] = {None: (), -1: ()}
    return [shared[n] if n in shared else shared.setdefault(n, (n or 0,)) for n in labels]


def _in_columns(
    uri: str, dataset: ObjectDataset, section: ImageTaskSection, known: list[str] | None
) -> tuple[list[str], list[Label]]:
    own, names = dataset._manifest.metadata.get("label"), section.label_column
    if own and names in ([], [own]) and not section.multi_label:
        return dataset.classes, _singly(dataset.labels)
    columns = dataset._column_names()
    by_case = {name.lower(): name for name in columns} | {name: name for name in columns}
    names = names or [name for name in _USUAL_COLUMNS if name in by_case][:1]
    found = [by_case.get(name) or by_case.get(name.lower()) or "" for name in names]
    if not found or not all(found):
        lacking = f"no column {names[found.index('')]!r}, but" if found else "the columns"
        raise DataError(f"{uri} has {lacking} {columns[:20]}; name the labels' as label_column")
    if found[1:]:
        if not section.multi_label:
            raise ConfigError("several names in label_column need multi_label = true")
        marks = [[_is_marked(c, f"{uri}: {n!r}") for c in dataset._cells(n)] for n in found]
        return names, [tuple(np.flatnonzero(row).tolist()) for row in zip(*marks, strict=True)]
    separator = re.escape(section.label_separator) if section.label_separator else _SEPARATORS
    labels, counts = Labels(found[0], known, section.missing), []
    for row, cell in enumerate(dataset._cells(found[0]), 1):
        is_list = isinstance(cell, list) or (not section.classes and _LIST.fullmatch(str(cell)))
        if is_list and not section.multi_label:
            raise DataError(
                f"{uri}, row {row}, has the labels {cell!r:.60}; set multi_label = true"
            )
        parts = _parts_of(cell, separator) if section.multi_label else [cell]
        counts.append(len(parts))
        for part in parts:
            labels.add(part, f"{uri}, row {row}")
    classes, numbers = labels.numbered()
    _refuse_joined(uri, classes, section)
    each = iter(numbers)
    return classes, [tuple(sorted({next(each) for _ in range(count)} - {-1})) for count in counts]


def _parts_of(cell: Any, separator: str) -> list[Any]:
    """In a CSV file, pandas writes a list as `['a', 'b']` and an array as `['a' 'b']`."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    if not (match := _LIST.fullmatch(cell)):
        return re.split(separator, cell)
    quoted = re.findall(_QUOTED, inside := match[1] or "")
    if quoted:
        return [str(ast.literal_eval(text)) for text in quoted]
    return re.split(
        "," if "," in inside else r"\s+" if _NUMBERS.fullmatch(inside) else separator, inside
    )


def _is_marked(cell: Any, where: str) -> bool:
    if (text := str("" if cell is None else cell).strip().lower()) not in _YES + _NO:
        raise DataError(f"{where} must hold 0 or 1, not {cell!r}")
    return text in _YES


def _refuse_joined(uri: str, classes: Sequence[str], section: ImageTaskSection) -> None:
    """A class such as "cat;dog" beside "cat" and "dog" is two labels."""
    if section.classes or section.label_separator:
        return
    known, separator = set(classes), " " if section.multi_label else _SEPARATORS
    for name in classes:
        # Many a name of two words has one that is a class too.
        are_known = [part.strip() in known for part in re.split(separator, name)]
        if are_known[1:] and (all if section.multi_label else any)(are_known):
            key = 'label_separator = " "' if section.multi_label else "multi_label = true"
            raise DataError(
                f"{uri} has the label {name!r}, whose parts look like labels too. If a picture "
                f"can have several, set {key}; if not, list all classes in `classes`"
            )


def _without_label(decoder: ImageDecoder | None, field: str | None, sample: Any) -> tuple[Any]:
    picture = picture_in(sample, field)
    return (decoder.decode(picture) if decoder else picture,)


def _with_number(decoder: ImageDecoder | None, count: int, sample: Any) -> tuple[Any, int]:
    picture, label = picture_and_label(sample, None, "cls")
    if not 0 <= label < count:
        raise ValueError(f"its label {label} is not that of one of the {count} classes")
    return decoder.decode(picture) if decoder else picture, label


class _Relabelled(Dataset[Any]):
    """The labels are arrays, which workers share. Several become a 0 or 1 for each class."""

    def __init__(self, dataset: Any, labels: list[Label], count: int, are_several: bool) -> None:
        self.dataset, self._count, self._are_several = dataset, count, are_several
        self._numbers = np.fromiter(chain.from_iterable(labels), np.int64)
        self._starts = np.cumsum([0, *map(len, labels)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        picture, index = self.dataset[index][0], index % len(self)
        numbers = self._numbers[self._starts[index] : self._starts[index + 1]].tolist()
        if not self._are_several:
            return picture, numbers[0]
        (marks := torch.zeros(self._count))[numbers] = 1
        return picture, marks

    def prefetch(self, indices: Iterable[int]) -> None:
        prefetch(self.dataset, indices)

    def fingerprint(self) -> str:
        labels = self._numbers.astype("<i8").tobytes() + self._starts.astype("<i8").tobytes()
        return hashlib.sha256(fingerprint(self.dataset).encode() + labels).hexdigest()[:32]
