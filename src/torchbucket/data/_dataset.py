"""`ObjectDataset`: objects as a map-style dataset."""

from __future__ import annotations

import copy
import hashlib
import json
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchbucket._counters import FamilyTie, is_first_notice
from torchbucket._errors import ConfigError, require_one_of
from torchbucket._util.ranks import find_ranks
from torchbucket._util.text import require_encoding
from torchbucket.data._classes import label_table, look_alikes
from torchbucket.data._concatenation import Concatenation, concatenate
from torchbucket.data._item import Item
from torchbucket.data.formats._archives import index_archives
from torchbucket.data.formats._lines import index_lines
from torchbucket.data.formats._pairs import index_pairs
from torchbucket.data.formats._table_formats import Table
from torchbucket.data.formats._table_labels import Labels
from torchbucket.data.formats._tables import index_table
from torchbucket.data.loading._bad_samples import sample_failure
from torchbucket.data.loading._fetch import Files
from torchbucket.data.loading._read_ahead import ReadTogether
from torchbucket.data.loading._samples import read_in_order
from torchbucket.data.manifest._indexing import (
    from_first_rank,
    index_folder,
    index_objects,
    load_manifest,
    save_manifest,
)
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._plans import IndexBatch, InOrder, Plan
from torchbucket.data.order._position_splits import Lineage, follow, note_lineage
from torchbucket.data.order._sample_names import names_in
from torchbucket.data.order._shards import in_arrays
from torchbucket.data.order._splits import folders_below, rows_by_name, rows_by_position
from torchbucket.storage import Patterns, Selection, StoreConfig, Uri

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Transform = Callable[[Any], Any]

_SMALL_BATCH, _SMALL_BATCH_BYTES = 16, 2 << 20
_NEIGHBOURS = 256
_SERIAL_READS_TO_WARN = 100


class ObjectDataset(Dataset[Any]):
    """Samples in a bucket or a folder, read as they are. Make one with a `from_` method.

    `transform` gets an `Item`, or a dict of them where a sample has several files. Every read is
    of the version that was listed, or an error.

    Attributes:
        classes: The names of the classes; an item's `label` is an index into them.
        skipped: How many files were left out: hidden ones, orphans, and by the patterns.
    """

    def __init__(
        self,
        manifest: Manifest,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(manifest, Manifest):
            raise ConfigError("make a dataset with from_prefix, or another of the from_ methods")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be callable, not {type(transform).__name__}")
        self.transform = transform
        self.classes = list(manifest.classes if classes is None else classes)
        self.skipped = manifest.skipped
        self._manifest, self._files = manifest, Files(manifest, config)
        self._labels = label_table(manifest.classes, self.classes, manifest.root)
        self._family = FamilyTie()
        self._name_prefix = manifest.metadata.get("name_prefix", "")  # for `split`
        self._lineage: Lineage | None = None
        if classes is None and (pair := look_alikes(self.classes)):
            warnings.warn(
                f"{manifest.root} has the classes {pair[0]!r} and {pair[1]!r}, which differ "
                "only in case or spaces. Merge the folders, or list both in classes=",
                stacklevel=3,
            )

    @classmethod
    def from_prefix(
        cls,
        uri: Uri,
        *,
        transform: Transform | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        hidden: bool = False,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """Everything under a folder, in the order of the keys' bytes.

        Args:
            include: Shell patterns such as "*.jpg" for keys relative to the folder, in any case.
            exclude: Patterns for keys to leave out.
            hidden: Keep names that start with a dot, `__MACOSX`, `Thumbs.db` and `desktop.ini`.
            classes: The folder names in label order; by default those found, sorted. Give a
                validation set the training set's, in case it lacks one.
            group: Its first rank lists for all; every rank in it must make this call.

        Raises:
            NotFoundError: The folder is empty.
        """
        selection = Selection(include, exclude, hidden)
        manifest = from_first_rank(lambda: index_folder(uri, config, selection), group)
        return cls(manifest, transform, config, classes)

    @classmethod
    def from_objects(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """These objects, in this order. Each is looked up now, so a missing one fails early."""
        manifest = from_first_rank(lambda: index_objects(uris, config, pin=True), group)
        return cls(manifest, transform, config)

    @classmethod
    def from_archive(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        hidden: bool = False,
        by_stem: bool | None = None,
        encoding: str = "utf-8",
        classes: Sequence[str] | None = None,
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """The members of zip files or uncompressed tar files, without unpacking them.

        Args:
            uris: Archives, folders of them, or patterns: "train-*.tar", "train-{000..127}.tar".
            include: As for `from_prefix`, for the members' names; so are `exclude` and `hidden`.
            by_stem: Make `a.jpg` and `a.cls` one sample, `{"jpg": item, "cls": item}`. By default
                that is done for tar files and not for zip files.
            encoding: Of the members' names, where the archive does not mark them as UTF-8.
            manifest: Where to keep the index for other machines. It is renewed when out of date.
        """
        selection = Selection(include, exclude, hidden)
        encoding, uris = require_encoding(encoding), _listed(uris)
        found = from_first_rank(
            lambda: index_archives(uris, selection, by_stem, encoding, manifest, config), group
        )
        return cls(found, transform, config, classes)._named_from(uris)

    @classmethod
    def from_lines(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        encoding: str = "utf-8",
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """Each line that is not blank, as UTF-8 without its end. See `from_archive`'s arguments.

        Args:
            encoding: Of the files that have no byte order mark.

        Raises:
            DataError: A line is not text in that encoding.
        """
        encoding, uris = require_encoding(encoding), _listed(uris)
        found = from_first_rank(lambda: index_lines(uris, encoding, manifest, config), group)
        return cls(found, transform, config)._named_from(uris)

    @classmethod
    def from_pairs(
        cls,
        uri: Uri,
        patterns: Mapping[str, str],
        *,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """Files in a folder that belong together, as a dict of items. Warns of `orphans`.

        Args:
            patterns: Such as `{"image": "images/*", "mask": "masks/*_mask.png"}`, where `*` is the
                stem that they share. One without an extension takes any.
        """
        manifest = from_first_rank(lambda: index_pairs(uri, patterns, config), group)
        dataset = cls(manifest, transform, config, classes)
        if (orphans := dataset.orphans) and not find_ranks().rank:
            warnings.warn(
                f"{manifest.root} has files without a partner, which are left out: {orphans[:5]}. "
                f"The dataset's `orphans` lists them all ({len(orphans):,})",
                stacklevel=2,
            )
        return dataset

    @classmethod
    def from_table(
        cls,
        uri: Uri,
        *,
        files: str | Sequence[str],
        label: str | None = None,
        root: Uri | None = None,
        columns: Sequence[str] | None = None,
        missing: str | int | Sequence[str | int] = (),
        encoding: str = "utf-8",
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> ObjectDataset:
        """The rows of a CSV, TSV or JSON Lines file, each as a dict.

        Args:
            files: The columns that name a file. Their cells become items.
            label: The column with the class. Its cells become indices into `classes`.
            root: The folder that paths count from; by default the table's.
            columns: The columns' names, if the table has no header.
            missing: Labels such as "NA" or -1 that stand for none, as an empty cell does.
            encoding: Of a table that has no byte order mark.
        """
        table = Table(uri, columns, require_encoding(encoding))
        labels = Labels(label, classes, missing)
        manifest = from_first_rank(lambda: index_table(table, files, labels, root, config), group)
        return cls(manifest, transform, config, classes)._named_from([root or uri])

    @classmethod
    def from_manifest(
        cls,
        uri: Uri,
        *,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
    ) -> ObjectDataset:
        """Start without listing, from what `torchbucket index` or `save_manifest` wrote."""
        return cls(load_manifest(uri, config), transform, config, classes)

    def save_manifest(self, uri: Uri, *, config: StoreConfig | None = None) -> None:
        """Save the table of samples for `from_manifest`. `config` defaults to the dataset's."""
        notes = {"name_prefix": self._name_prefix} if self._name_prefix else {}
        manifest = self._manifest.relabelled(self.classes, notes)
        save_manifest(manifest, uri, config or self._files.config)

    @property
    def orphans(self) -> list[str]:
        """The keys that `from_pairs` found no partner for."""
        count = len(self._manifest.columns.get("orphan_ends", ()))
        return [self._manifest.text("orphans", row) for row in range(count)]

    def split(
        self, *sizes: float, seed: int = 0, by: Literal["name", "position"] = "name"
    ) -> list[ObjectDataset]:
        """Divide the samples at random into disjoint datasets, the same way on every machine.

        Args:
            sizes: Fractions that add up to 1, or whole numbers that add up to the length.
            by: With "name", a sample's part follows from its name and the seed. Adding or removing
                files then moves no other sample, and fractions are met only approximately. With
                "position" they are met exactly, and any change to the data redraws all parts.

        Raises:
            ConfigError: A part would be empty.
        """
        require_one_of(("name", "position"), by=by)
        if by == "name":
            names = names_in(self._manifest, range(len(self)))
            rows = rows_by_name((self._name_prefix + name for name in names), sizes, seed)
        else:
            rows = rows_by_position(len(self), sizes, seed)
        parts = list(map(self._take, rows))
        for number, part in enumerate(parts):
            # Or splitting a part again would give the draws that made it, all on one side.
            part._name_prefix = f"{number}/{self._name_prefix}"
        if by == "name":
            note_lineage(self, parts, sizes, seed)
        return parts

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        follow(self)

    def __len__(self) -> int:
        return len(self._manifest)

    def __repr__(self) -> str:
        place = self._manifest.root or "several buckets"
        return f"<{type(self).__name__} of {len(self):,} samples in {place}>"

    def __getitem__(self, index: int) -> Any:
        row, manifest = self._row(index), self._manifest
        if manifest.field_names:
            sample: Any = self._several_files(row)
        else:
            sample = self._files.item(row, self._labels[manifest.labels[row]])
        if self._files.serial_reads >= _SERIAL_READS_TO_WARN:
            self._warn_of_serial_reads()
        if self.transform is None:
            return sample
        parts = list(sample.values()) if type(sample) is dict else [sample]  # it may be emptied
        try:
            return self.transform(sample)
        except Exception as error:
            name = " and ".join(item.uri for item in parts if isinstance(item, Item))
            raise sample_failure(error, name)  # noqa: B904 - it sets the cause

    __getitems__ = ReadTogether()

    def __iter__(self) -> Iterator[Any]:
        plan = InOrder(len(self), block_size=_NEIGHBOURS if self._files.are_ranges else 1)
        return read_in_order(self, self._in_small_batches(plan, in_arrays(range(len(self)))))

    def __add__(self, other: Dataset[Any]) -> Concatenation:
        return concatenate(self, other)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching samples that will be asked for soon."""
        rows: Iterable[int] = map(self._row, indices)
        if self._manifest.field_names:
            rows = chain.from_iterable(map(self._manifest.files_of, rows))
        self._files.prefetch(rows)

    def sample_id(self, index: int) -> str:
        """A string that changes whenever the sample's files, fields or label do."""
        row = self._row(index)
        return " ".join(
            [*map(self._files.identity, self._manifest.files_of(row)), *self._notes(row)]
        )

    def fingerprint(self) -> str:
        """A digest of keys, sizes and labels; a copy of the data elsewhere has the same."""
        text = json.dumps([self._manifest.fingerprint, self.classes])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def _root(self) -> str:
        return self._manifest.root

    def _sample_names(self, rows: Sequence[int]) -> Iterator[str]:
        """Rows of a table that share their files are told apart by their other cells."""
        names = names_in(self._manifest, rows)
        if "values" not in self._manifest.columns:
            return names
        return map(str.__add__, names, map(partial(self._manifest.text, "values"), rows))

    def _named_from(self, uris: Sequence[Uri]) -> ObjectDataset:
        self._name_prefix = folders_below(uris, self._root)
        return self

    def _take(self, rows: NDArray[np.int64]) -> ObjectDataset:
        other = copy.copy(self)
        other._manifest, other._lineage = self._manifest.take(rows), None
        other._files = Files(other._manifest, self._files.config)
        return other

    def _redraw(self) -> None:
        assert self._lineage
        self._manifest, self._lineage.is_redrawn = self._lineage.by_position(), True
        self._files = Files(self._manifest, self._files.config)

    def _with_classes(self, classes: Sequence[str]) -> ObjectDataset:
        other = copy.copy(self)
        other.classes = list(classes)
        other._labels = label_table(self._manifest.classes, classes, self._manifest.root)
        return other

    def _in_small_batches(
        self, plan: Plan, positions: Iterable[NDArray[np.int64]]
    ) -> Iterator[IndexBatch]:
        """For streaming. A batch's upkeep costs as much as a GET, so small samples share it."""
        most = _SMALL_BATCH + -_SMALL_BATCH % plan.block_size
        files_of, size_of, count = self._manifest.files_of, self._files.size, 0
        for some in positions:
            places, rows, first, weight = some.tolist(), plan.at(some), 0, 0
            for stop, row in enumerate(rows, start=1):
                for file in files_of(row):
                    weight += size_of(file)
                if not (count + stop) % most or weight >= _SMALL_BATCH_BYTES or stop == len(rows):
                    yield IndexBatch(places[first:stop], rows[first:stop], count + stop)
                    first, weight = stop, 0
            count += len(rows)

    def _row(self, index: int) -> int:
        row, size = operator.index(index), len(self._manifest.labels)
        if not -size <= row < size:
            raise IndexError(f"index {row} is outside a dataset of {size} samples")
        return row % size

    def _label(self, row: int) -> int | None:
        return self._labels[self._manifest.labels[row]]

    def _notes(self, row: int) -> list[str]:
        """What a sample depends on beside its files."""
        manifest, notes = self._manifest, [str(self._label(row))]
        if manifest.field_names:
            notes += map(self._field_of, manifest.files_of(row))
        if "values" in manifest.columns:
            notes += manifest.text("values", row), manifest.metadata.get("label", "")
        if "encoding" in manifest.metadata:
            notes.append(manifest.metadata["encoding"])
        return notes

    def _field_of(self, file: int) -> str:
        return self._manifest.field_names[self._manifest.columns["fields"][file]]

    def _several_files(self, row: int) -> dict[str, Any]:
        manifest, label = self._manifest, self._label(row)
        files = manifest.files_of(row)
        sample: dict[str, Any] = {self._field_of(f): self._files.item(f, label) for f in files}
        if "label" in manifest.metadata:
            sample[manifest.metadata["label"]] = label
        if "values" in manifest.columns and (values := manifest.text("values", row)):
            sample |= json.loads(values)
        return sample

    def _warn_of_serial_reads(self) -> None:
        self._files.serial_reads = 0
        if is_first_notice("serial reads"):
            warnings.warn(
                f"{self!r} is being read one object at a time, which is many times slower. If "
                "your own class wraps it, add `def prefetch(self, indices): "
                "tb.prefetch(self.dataset, indices)` and use tb.Loader, or forward "
                "`__getitems__` for torch's DataLoader. To join datasets, write `a + b`",
                stacklevel=3,
            )


def _listed(uris: Uri | Iterable[Uri]) -> list[Uri]:
    return [uris] if isinstance(uris, str | os.PathLike) else list(uris)
