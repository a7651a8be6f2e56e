"""`ObjectDataset`: objects as a map-style dataset."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchbucket._counters import FamilyTie
from torchbucket._errors import ConfigError
from torchbucket.data._checks import checked_index, require_transform
from torchbucket.data._choosing import Choosing
from torchbucket.data._classes import label_table, look_alikes
from torchbucket.data._concatenation import Concatenation, concatenate
from torchbucket.data._constructors import Constructors, Transform
from torchbucket.data._unindexed import Unindexed
from torchbucket.data.formats._format import Format
from torchbucket.data.formats._registry import format_of
from torchbucket.data.loading._assembly import names_of, notes_of, read_samples
from torchbucket.data.loading._fetch import Fetcher
from torchbucket.data.loading._samples import in_small_batches, read_in_order
from torchbucket.data.loading._torch_batches import ReadTogether
from torchbucket.data.manifest._indexing import save_manifest
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._fingerprint import fingerprint_of_values
from torchbucket.data.order._plans import InOrder
from torchbucket.data.order._position_splits import Lineage, follow
from torchbucket.data.order._shards import in_arrays
from torchbucket.data.order._windows import Windows
from torchbucket.storage import StoreConfig, Uri

_NEIGHBOURS = 256  # that `__iter__` announces together, so that they share requests


class ObjectDataset(Constructors, Choosing, Dataset[Any]):
    """A map-style dataset of samples in a bucket or a folder, which are read where they lie.

    Make one with `from_prefix` or another of the `from_` methods, and not by calling the class.
    Every read is of the version that was listed: an object that has changed or gone since raises
    `ChangedError` or `NotFoundError`. A transform that fails raises `SampleError`, which names the
    sample.

    Iterating over the dataset gives its samples in order, and reads ahead. `a + b` is one dataset
    after the other, with their classes joined by name.

    Attributes:
        classes: The names of the classes. A label is an index into them.
        skipped: How many files were left out because they are hidden, have no partner, or are ruled
            out by the patterns.
        transform: The function that makes each sample, or None.
    """

    def __init__(
        self,
        manifest: Manifest,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        classes: Sequence[str] | None = None,
        format: Format | None = None,
    ) -> None:
        if not isinstance(manifest, Manifest):
            raise ConfigError("make a dataset with from_prefix, or another of the from_ methods")
        require_transform(transform)
        self.transform = transform
        self.classes = list(manifest.classes if classes is None else classes)
        self.skipped = manifest.skipped
        self._manifest = manifest
        self._fetcher = Fetcher(manifest, format_of(manifest, format), config)
        if format is not None:
            self._format = format  # here the cache sees it, and notices a change to its code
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

    def save_manifest(self, uri: Uri, *, config: StoreConfig | None = None) -> None:
        """Save the list of this dataset's samples, so that `from_manifest` can open it at once.

        The classes are saved with it. The transform and the samples' bytes are not.

        Args:
            uri: The file to write, as a URI or a local path.
            config: The settings for the store of `uri`. With None they are the dataset's own.
        """
        notes = {"name_prefix": self._name_prefix} if self._name_prefix else {}
        manifest = self._manifest.relabelled(self.classes, notes)
        save_manifest(manifest, uri, config or self._fetcher.config)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        follow(self)

    def __len__(self) -> int:
        return len(self._manifest)

    def __repr__(self) -> str:
        place = self._manifest.root or "several buckets"
        return f"<{type(self).__name__} of {len(self):,} samples in {place}>"

    def __getitem__(self, index: int) -> Any:
        return read_samples(self._fetcher, self._labels, self.transform, [self._checked(index)])[0]

    __getitems__ = ReadTogether()

    def __iter__(self) -> Iterator[Any]:
        plan = InOrder(len(self), block_size=_NEIGHBOURS if self._fetcher.are_ranges else 1)
        return read_in_order(
            self, in_small_batches(self._fetcher.size_of, plan, in_arrays(range(len(self))))
        )

    def __add__(self, other: Dataset[Any]) -> Concatenation:
        return concatenate(self, other)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching samples that will be read soon, and return at once.

        A `Loader` calls this by itself. In a wrapper of your own, call `tb.prefetch`.

        Args:
            indices: The indices of the samples.

        Raises:
            IndexError: An index is outside the dataset.
        """
        self._fetcher.prefetch(self._manifest.all_rows(self._all_checked(indices)))

    def sample_id(self, index: int) -> str:
        """Identify a sample's data without fetching it. A cache uses this to notice changes.

        Args:
            index: The sample's index.

        Returns:
            A text that changes whenever the sample's files, fields or label do. It does not cover
            the transform.
        """
        rows = self._manifest.rows_of(index := self._checked(index))
        notes = notes_of(self._manifest, self._labels, index)
        return " ".join([*map(self._fetcher.identity, rows), *notes])

    def fingerprint(self) -> str:
        """Identify the dataset, so that a state which was saved with other data can be refused.

        Returns:
            A digest of the samples' relative keys, sizes and labels. A copy of the data in another
            place has the same.
        """
        return fingerprint_of_values([self._manifest.fingerprint, self.classes])

    @property
    def _root(self) -> str:
        return self._manifest.root

    def _sample_names(self, indices: Sequence[int]) -> Iterator[str]:
        """Rows of a table that share their files are told apart by their other cells."""
        names = names_of(self._fetcher, indices)
        if "values" not in self._manifest.columns:
            return names
        return map(str.__add__, names, map(partial(self._manifest.text, "values"), indices))

    def _windows(self) -> Windows | None:
        if self._fetcher.windows is None:
            return None
        windows, columns = self._fetcher.windows[0], self._manifest.columns
        if "file_ends" in columns:
            return windows._replace(
                ends=np.searchsorted(columns["file_ends"], windows.ends, "right")
            )
        return windows.of_part(np.asarray(columns["rows"])) if "rows" in columns else windows

    @classmethod
    def _unindexed_class(cls) -> Any:
        return _UnindexedLines if cls is ObjectDataset else None

    def _take(self, rows: NDArray[np.int64]) -> ObjectDataset:
        other = copy.copy(self)
        other._use(self._manifest.take(rows))
        other._lineage = None
        return other

    def _redraw(self) -> None:
        assert self._lineage
        self._use(self._lineage.by_position())
        self._lineage.is_redrawn = True

    def _use(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._fetcher = Fetcher(manifest, self._fetcher.format, self._fetcher.config)

    def _with_classes(self, classes: Sequence[str]) -> ObjectDataset:
        other = copy.copy(self)
        other.classes = list(classes)
        other._labels = label_table(self._manifest.classes, classes, self._manifest.root)
        return other

    def _checked(self, index: int) -> int:
        return checked_index(index, self._manifest.length)

    def _all_checked(self, indices: Iterable[int]) -> list[int]:
        found = list(map(operator.index, indices))
        are_plain = not found or 0 <= min(found) <= max(found) < self._manifest.length
        return found if are_plain else list(map(self._checked, found))

    def _read_batch(self, indices: Iterable[int]) -> list[Any] | None:
        """None for a subclass that has a `__getitem__` of its own."""
        is_plain = type(self).__getitem__ is ObjectDataset.__getitem__
        found = self._all_checked(indices)
        return (
            read_samples(self._fetcher, self._labels, self.transform, found) if is_plain else None
        )


class _UnindexedLines(Unindexed, ObjectDataset):
    pass
