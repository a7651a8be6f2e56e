"""`ObjectDataset`: objects as a map-style dataset."""

from __future__ import annotations

import copy
import hashlib
import json
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import ConcatDataset, Dataset

from torchbucket import storage
from torchbucket._counters import FamilyTie, is_first_notice
from torchbucket._errors import ConfigError, Error, SampleError
from torchbucket.data._indexing import from_first_rank, index_folder, index_objects, load_manifest
from torchbucket.data._item import Item, LargeItem, whole_item
from torchbucket.data._manifest import Manifest
from torchbucket.data._order import Batch, Order, split_rows
from torchbucket.data._read_ahead import ReadAhead, read_together
from torchbucket.data._samples import read_in_order
from torchbucket.storage import Job, ObjectInfo, Store, StoreConfig, Uri
from torchbucket.storage._selection import Patterns, Selection

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Transform = Callable[[Item], Any]

_LARGEST_WHOLE = 16 << 20
_LARGEST_OF_UNKNOWN_SIZE = 4 << 20
_SMALL_BATCH, _SMALL_BATCH_BYTES = 16, 2 << 20
_SERIAL_READS_TO_WARN = 100


class ObjectDataset(Dataset[Any]):
    """Objects in a bucket or files in a folder, read as they are.

    Make one with `from_prefix`, `from_objects` or `from_manifest`. A sample is `transform(item)`,
    or the `Item` itself. Every read is of the version that was listed, or an error.

    Attributes:
        classes: The names of the class folders; an item's `label` is an index into them.
        skipped: How many objects were left out as hidden, or by the patterns.
    """

    def __init__(
        self,
        manifest: Manifest,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(manifest, Manifest):
            raise ConfigError("make a dataset with from_prefix, from_objects or from_manifest")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be callable, not {type(transform).__name__}")
        self.transform = transform
        self.classes = list(manifest.classes if classes is None else classes)
        self.skipped = manifest.skipped
        self._manifest, self._config = manifest, config
        self._labels = _label_table(manifest, self.classes)
        self._root = storage.connect(manifest.root, config) if manifest.root else None
        self._stores: dict[tuple[str, str], Store] = {}
        self._typical_size = 1 << 20
        self._is_pinned = True  # the replaced connectors read whichever version is there
        self._serial_reads = 0
        self._family = FamilyTie()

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
        """Save the table of objects for `from_manifest`. `config` defaults to the dataset's."""
        with storage.open(uri, "wb", config=config or self._config) as file:
            file.write(self._manifest.view)

    def split(self, *fractions: float, seed: int = 0) -> list[ObjectDataset]:
        """Deal the samples at random into disjoint datasets, the same way on every machine."""
        parts = []
        for rows in split_rows(len(self), fractions, seed):
            parts.append(part := copy.copy(self))
            part._manifest = self._manifest.take(rows)
        return parts

    def __len__(self) -> int:
        return len(self._manifest)

    def __repr__(self) -> str:
        place = self._manifest.root or "several buckets"
        return f"<{type(self).__name__} of {len(self):,} objects in {place}>"

    def __getitem__(self, index: int) -> Any:
        item = self._item(self._row(index))
        if self.transform is None:
            return item
        try:
            return self.transform(item)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise SampleError(f"{item.uri}: {type(error).__name__}: {error}") from error

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return read_together(self, indices)

    def __iter__(self) -> Iterator[Any]:
        batches = self._in_small_batches(Order(len(self), False, 0, 0), range(len(self)))
        return read_in_order(self, batches)

    def __add__(self, other: Dataset[Any]) -> ConcatDataset[Any]:
        return _Concatenation([self, other])

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching samples that will be asked for soon."""
        read_ahead = ReadAhead.current()
        for row in map(self._row, indices):
            store, info = self._locate(row)
            if not store.is_local and info.size <= _LARGEST_WHOLE:
                size = self._typical_size if info.size < 0 else info.size
                read_ahead.expect(
                    (self, row), Job(_fetch, store, info, self._is_pinned), size, store.budget
                )

    def sample_id(self, index: int) -> str:
        """A string that changes whenever the sample's object or label does."""
        row = self._row(index)
        store, info = self._locate(row)
        return f"{store.uri(info.key)} {info.etag} 0-{info.size} {self._label(row)}"

    def fingerprint(self) -> str:
        """A digest of keys, sizes and labels; a copy of the data elsewhere has the same."""
        text = json.dumps([self._manifest.fingerprint, self.classes])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _in_small_batches(self, order: Order, positions: range) -> Iterator[Batch]:
        """For streaming. A batch's upkeep costs as much as a GET, so small samples share it."""
        sizes, first = self._manifest.sizes, 0
        rows: list[int] = []
        weight = 0
        for count, row in enumerate(order.at(positions), start=1):
            rows.append(row)
            weight += self._typical_size if sizes[row] < 0 else sizes[row]
            if len(rows) == _SMALL_BATCH or weight >= _SMALL_BATCH_BYTES or count == len(positions):
                yield Batch(positions[first:count], rows, count)
                first, rows, weight = count, [], 0

    def _row(self, index: int) -> int:
        row, size = operator.index(index), len(self._manifest)
        if not -size <= row < size:
            raise IndexError(f"index {row} is outside a dataset of {size} samples")
        return row % size

    def _label(self, row: int) -> int | None:
        return self._labels[self._manifest.labels[row]]

    def _locate(self, row: int) -> tuple[Store, ObjectInfo]:
        manifest = self._manifest
        key = manifest.key(row)
        if self._root:
            store, key = self._root[0], self._root[1] + key
        else:
            uri = key
            scheme, bucket, key = storage.parse_uri(uri)
            if (scheme, bucket) not in self._stores:
                self._stores[scheme, bucket] = storage.connect(uri, self._config)[0]
            store = self._stores[scheme, bucket]
        return store, ObjectInfo(key, manifest.sizes[row], manifest.etag(row))

    def _item(self, row: int) -> Item:
        read_ahead = ReadAhead.current()
        if read_ahead.has((self, row)):
            self._serial_reads = 0
            store, info, data = read_ahead.take((self, row))
        else:
            store, info = self._locate(row)
            if not store.is_local and info.size <= _LARGEST_WHOLE:
                self._note_serial_read()
            store, info, data = storage.run(_fetch, store, info, self._is_pinned)
        label = self._label(row)
        if data is None:
            return LargeItem(store, info, label)
        self._typical_size += (info.size - self._typical_size) // 8
        return whole_item(data, store.bucket, info.key, store.uri(info.key), label)

    def _note_serial_read(self) -> None:
        self._serial_reads += 1
        if self._serial_reads == _SERIAL_READS_TO_WARN and is_first_notice("serial reads"):
            warnings.warn(
                f"{self!r} is being read one object at a time, which is many times slower. If "
                "your own class wraps it, add `def prefetch(self, indices): "
                "self.dataset.prefetch(indices)` and use tb.Loader, or forward `__getitems__` for "
                "torch's DataLoader. For ConcatDataset, use tb.Loader or write `a + b`",
                stacklevel=4,
            )


class _Concatenation(ConcatDataset[Any]):
    """torch's own has no `__getitems__`, so its DataLoader would read one object at a time."""

    __getitems__ = read_together

    def __add__(self, other: Dataset[Any]) -> ConcatDataset[Any]:
        return _Concatenation([self, other])


def _fetch(
    store: Store, info: ObjectInfo, is_pinned: bool
) -> storage.Op[tuple[Store, ObjectInfo, bytes | None]]:
    """Read an object whole; of a large one, only find the version."""
    if not is_pinned:
        largest = _LARGEST_OF_UNKNOWN_SIZE if info.size < 0 else _LARGEST_WHOLE
        return store, *(yield from store.get(info.key, largest))
    if info.size > _LARGEST_WHOLE:
        return store, info, None
    return store, info, (yield from store.read(info, 0, info.size))


def _label_table(manifest: Manifest, classes: list[str]) -> list[int | None]:
    """The label for each of the manifest's own, followed by None for its -1."""
    label_of = {name: label for label, name in enumerate(classes)}
    if len(label_of) != len(classes):
        raise ConfigError("classes names a class twice")
    if unknown := [name for name in manifest.classes if name not in label_of]:
        raise ConfigError(
            f"{manifest.root} has folders that are not among the classes: {unknown[:10]}. Add "
            "them to classes, or exclude them"
        )
    return [*(label_of[name] for name in manifest.classes), None]
