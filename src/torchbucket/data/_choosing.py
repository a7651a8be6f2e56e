"""What a dataset knows of its samples without fetching them, and choosing samples by that."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import numpy as np

from torchbucket._errors import ConfigError, require_one_of
from torchbucket.data.formats._parquet import column_names, column_of
from torchbucket.data.loading._assembly import LabelTable, names_of
from torchbucket.data.loading._fetch import Fetcher
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._position_splits import note_lineage
from torchbucket.data.order._splits import (
    rows_by_name,
    rows_by_position,
    rows_in_groups,
)
from torchbucket.data.order._windows import Rows
from torchbucket.storage import parse_uri

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
PerSample = Callable[["Entry"], Hashable] | Sequence[Hashable]

_PARTS_ABOVE = re.compile(r"^(?:\d+/)*")


class Entry:
    """A sample that has not been fetched, with its `key`, `size` and `label`."""

    __slots__ = ("_dataset", "_index", "key")

    def __init__(self, dataset: Choosing, index: int, key: str) -> None:
        self._dataset, self._index, self.key = dataset, index, key

    @property
    def size(self) -> int:
        return self._dataset._fetcher.size_of(self._index)

    @property
    def label(self) -> int | None:
        return self._dataset.labels[self._index]

    def __repr__(self) -> str:
        return f"<Entry {self.key}>"


class _Listed(Generic[T]):
    """A cached property that a subclass may assign over.

    The list stays with the manifest, so it is neither sent to workers nor part of a cache's key.
    """

    def __init__(self, make: Callable[[Any], list[T]]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    @overload
    def __get__(self, dataset: None, kind: type) -> _Listed[T]: ...

    @overload
    def __get__(self, dataset: Choosing, kind: type) -> list[T]: ...

    def __get__(self, dataset: Choosing | None, kind: type) -> _Listed[T] | list[T]:
        if dataset is None:
            return self
        kept, key = dataset._manifest.derived, (self, id(dataset._labels))
        if key not in kept:
            kept[key] = self._make(dataset), dataset._labels  # so that no other list gets that id
        return kept[key][0]  # type: ignore[no-any-return]


class Choosing:
    """The part of `ObjectDataset` that makes datasets of some of its samples."""

    _manifest: Manifest
    _fetcher: Fetcher
    _labels: LabelTable
    _name_prefix: str
    _take: Callable[..., Any]

    @_Listed
    def keys(self) -> list[str]:
        """Each sample's key, as a list. Nothing is fetched.

        A sample of several files has the key of its first, and a row of a file has `KEY:NUMBER`.
        """
        return list(self._keys())

    @_Listed
    def sizes(self) -> list[int]:
        """Each sample's size in bytes as it is stored, as a list. Nothing is fetched.

        A line or a row of a file has the mean size of those that are stored in one chunk with it.
        """
        return list(map(self._fetcher.size_of, range(len(self._manifest))))

    @_Listed
    def labels(self) -> list[int | None]:
        """Each sample's index into `classes`, or None where it has no label, as a list.

        For Parquet this fetches the label's column. For all other data nothing is fetched.
        """
        manifest, table = self._manifest, self._labels
        if manifest.labels is not None:
            return list(map(table.__getitem__, manifest.labels))
        if "label" not in manifest.metadata:
            return [None] * len(manifest)
        cells = self._cells(manifest.metadata["label"])
        return [None if cell is None or cell < 0 else table[cell] for cell in cells]

    def filter(self, predicate: Callable[[Entry], Any]) -> Self:
        """Keep the samples that pass a test, without fetching them.

        Args:
            predicate: A function that gets an entry for each sample, and returns whether to keep
                it. An entry has the attributes `key`, `size` and `label`.

        Returns:
            A new dataset with the same classes and transform.

        Raises:
            ConfigError: No sample is left.
        """
        if not callable(predicate):
            raise ConfigError("filter takes a function of an entry; give a list to select")
        is_kept = np.fromiter(map(bool, map(predicate, self._entries())), bool)
        return self._chosen(np.flatnonzero(is_kept), "filter")

    def select(self, which: Iterable[int] | Iterable[str] | Iterable[bool]) -> Self:
        """Take these samples in this order, without fetching them.

        Args:
            which: Their indices, or their keys, or a true or false for every sample of the dataset.
                A key may also be a whole URI, or be relative to the dataset's folder. A set is
                taken in the dataset's order.

        Returns:
            A new dataset with the same classes and transform.

        Raises:
            ConfigError: An index or a key is not the dataset's, or no sample is left.
        """
        if isinstance(which, str | bytes | os.PathLike) or not isinstance(which, Iterable):
            raise ConfigError(f"select takes a list of indices or of keys, not {which!r}")
        given: list[Any] = list(which.tolist() if hasattr(which, "tolist") else which)
        if all(isinstance(each, str | os.PathLike) for each in given):
            rows = self._rows_with(list(map(os.fspath, given)))
        else:
            rows = _rows_at(np.asarray(given), len(self._manifest))
        # A set of texts has another order in each process, and so in each rank.
        return self._chosen(np.sort(rows) if isinstance(which, set | frozenset) else rows, "select")

    def split(
        self,
        *sizes: float,
        seed: int = 0,
        by: Literal["name", "position"] = "name",
        stratify: bool | PerSample = False,
        groups: PerSample | None = None,
    ) -> list[Self]:
        """Divide the samples at random into disjoint datasets, the same way on every machine.

        Args:
            *sizes: Fractions that add up to 1, as in `split(0.9, 0.1)`, or counts that add up to
                the dataset's length. Counts are always met exactly.
            seed: Another seed gives another split.
            by: With `"name"`, a sample's part follows from the seed and its key below the dataset's
                folder. Fractions are then met only approximately, but adding or removing files
                moves no other sample. With `"position"` they are met exactly, and any change to the
                data draws all parts anew.
            stratify: With True, each part gets its share of every class, to within a sample or a
                group. To use other values than the classes, give them as for `groups`.
            groups: Values that keep samples together, such as each one's patient. Give a list with
                a text or a number for each sample, or a function that gets an entry with `key`,
                `size` and `label`. With None, each sample is placed by itself.

        Returns:
            A dataset for each of `sizes`, with the same classes and transform.

        Raises:
            ConfigError: The sizes do not add up, or a part would be empty. Or `stratify` or
                `groups` is given with `by="position"`, `groups` with counts, or `stratify=True`
                where a sample has no label.
        """
        require_one_of(("name", "position"), by=by)
        size, prefix = len(self._manifest), self._name_prefix
        names = (prefix + name for name in names_of(self._fetcher, range(size)))
        is_plain = stratify is False and groups is None
        if is_plain and by == "name":
            rows = rows_by_name(names, sizes, seed)
        elif is_plain:
            rows = rows_by_position(size, sizes, seed)
        elif by == "position":
            raise ConfigError('stratify and groups go by name; leave by="position" out')
        else:
            if groups is not None:  # a patient's side must not depend on the dataset's folder
                parts_above = _PARTS_ABOVE.findall(prefix)[0]
                names = (parts_above + name for name in self._names_by("groups", groups))
            strata = None if stratify is False else self._names_by("stratify", stratify)
            rows = rows_in_groups(list(names), strata, sizes, seed, are_groups=groups is not None)
        parts: list[Self] = list(map(self._take, rows))
        for number, part in enumerate(parts):
            # Or splitting a part again would give the draws that made it, all on one side.
            part._name_prefix = f"{number}/{prefix}"
        if is_plain and by == "name":
            note_lineage(self, parts, sizes, seed)
        return parts

    def _chosen(self, rows: Rows, verb: str) -> Self:
        if not len(rows):
            raise ConfigError(f"{verb} leaves none of the {len(self._manifest):,} samples")
        return self._take(rows)  # type: ignore[no-any-return]

    def _path(self, index: int) -> str:
        """Its key, relative to the root."""
        manifest, rows = self._manifest, self._manifest.rows_of(index)
        return self._fetcher.format._sample_name(manifest, rows[:1])

    def _paths(self) -> Iterator[str]:
        manifest = self._manifest
        is_plain = "objects" not in manifest.columns and not manifest.field_names
        return map(manifest.key if is_plain else self._path, range(len(manifest)))

    def _keys(self) -> Iterator[str]:
        if root := self._manifest.root:
            return map(_key_of(root).__add__, self._paths())
        return map(_key_of, self._paths())

    def _entries(self) -> Iterator[Entry]:
        return map(partial(Entry, self), range(len(self._manifest)), self._keys())

    def _column_names(self) -> list[str]:
        """Of a table, those of its first row that name no file."""
        if self._manifest.format == "parquet":
            return column_names(self._manifest)
        return list(json.loads(self._manifest.text("values", 0) or "{}"))

    def _cells(self, column: str) -> list[Any]:
        """Each sample's value in a column of a table or of Parquet; None where it has none."""
        manifest = self._manifest
        if manifest.format == "parquet":
            return column_of(self._fetcher.whole_chunk, manifest, column)
        texts = (manifest.text("values", n) or "{}" for n in range(len(manifest)))
        return [json.loads(text).get(column) for text in texts]

    def _rows_with(self, keys: list[str]) -> Rows:
        root, found = self._manifest.root, dict[str, list[int]]()
        wanted = set(keys)
        for row, (path, key) in enumerate(zip(self._paths(), self._keys(), strict=True)):
            for form in wanted.intersection((key, root + path, path)):
                found.setdefault(form, []).append(row)
        if unknown := [key for key in keys if key not in found]:
            raise ConfigError(
                f"{len(unknown):,} of the keys are not in the dataset, such as {unknown[0]!r}. Its "
                f"first is {next(self._keys())!r}"
            )
        return np.array([row for key in keys for row in found[key]], np.int64)

    def _names_by(self, argument: str, given: Any) -> list[str]:
        if given is True:
            if None in self.labels:
                raise ConfigError("stratify=True needs a label for every sample")
            return [self.classes[label] for label in self.labels]  # type: ignore[attr-defined]
        if callable(given):
            given = list(map(given, self._entries()))
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, list | tuple | range) or len(given) != len(self._manifest):
            raise ConfigError(
                f"{argument} takes a function of an entry, or a list with a value for each of the "
                f"{len(self._manifest):,} samples"
            )
        return [_name_of(value, argument) for value in given]


def _key_of(uri: str) -> str:
    key = parse_uri(uri).key
    return key + "/" * (uri.endswith("/") and not key.endswith("/") and bool(key))


def _name_of(value: Any, argument: str) -> str:
    """Other values print differently in each process, so that the ranks would split differently."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return repr([_name_of(part, argument) for part in value])
    if not isinstance(value, str | int | float | os.PathLike):
        raise ConfigError(f"{argument} must give each sample a text or a number, not {value!r}")
    return str(value)


def _rows_at(indices: np.ndarray, size: int) -> Rows:
    if indices.dtype == bool:
        if indices.shape != (size,):
            raise ConfigError(f"select got {indices.size:,} trues and falses for {size:,} samples")
        return np.flatnonzero(indices)
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        raise ConfigError("select takes either whole numbers or keys")
    if len(outside := indices[(indices < -size) | (indices >= size)]):
        raise ConfigError(f"index {outside[0]} is outside a dataset of {size:,} samples")
    return indices.astype(np.int64) % size
