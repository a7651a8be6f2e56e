"""Stands in for the `LMDataset` module, with a `tb.CachedDataset` underneath."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Dataset

from torchbucket._errors import DataError, NotFoundError
from torchbucket.data import ReadTogether, prefetch
from torchbucket.data.cache import CachedDataset, Environment, content_of, open_environment
from torchbucket.storage import Uri

__all__ = ["LMDataset"]

_SAMPLES_COMPARED = 16


def identity(sample: Any) -> Any:
    return sample


class LMDataset(Dataset[Any]):
    """Stands in for `LMDataset`: caches all of `dataset` under `root`, and transforms each read."""

    def __init__(
        self,
        dataset: Any,
        root: Uri,
        split: str,
        transform: Callable[[Any], Any] = identity,
        desc: str | None = "Caching Dataset",
    ) -> None:
        self.dataset, self.transform = dataset, transform
        self._samples: CachedDataset | _OldCache
        old_path = os.path.abspath(os.path.expanduser(os.path.join(root, ".LMDB", f"{split}.mdb")))
        if dataset is None:
            try:
                self._samples = CachedDataset(None, root, name=split)
            except NotFoundError:
                if not os.path.isfile(old_path):
                    raise
                self._samples = _OldCache(old_path)
        elif old := _old_cache_of(dataset, old_path):
            self._samples = old
        else:
            self._samples = CachedDataset(dataset, root, name=split)
            if not self._samples.is_complete:
                self._samples._build(None, desc or "")

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self._samples[index])

    __getitems__ = ReadTogether()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self._samples if self.dataset is None else self.dataset, name)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching those of these samples that are not cached."""
        prefetch(self._samples, indices)


class _OldCache:
    """A file that the original wrote: pickles under their indices. It is only ever read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._environment: Environment | None = None
        self._length = self._open().lmdb.stat()["entries"]
        with self._open().lmdb.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            is_whole = all(len(k) == 4 and int.from_bytes(k, "little") < self._length for k in keys)
        if not (is_whole and self._length):
            raise DataError(f"{path} was not built to its end")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_environment": None}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        key = range(self._length)[index].to_bytes(4, "little")
        with self._open().lmdb.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(key) or b"")

    def _open(self) -> Environment:
        if self._environment is None or self._environment.is_closed:
            self._environment = open_environment(self._path, read_only=True)
        if self._environment is None:
            raise NotFoundError(f"{self._path} is gone")
        return self._environment


def _old_cache_of(dataset: Any, path: str) -> _OldCache | None:
    """It says nothing of its source, so the best that we can do is compare some samples."""
    if not os.path.isfile(path):
        return None
    try:
        old = _OldCache(path)
        if len(old) != len(dataset):
            raise DataError(f"{path} has {len(old):,} samples, not {len(dataset):,}")
        for index in {
            n * (len(old) - 1) // _SAMPLES_COMPARED for n in range(_SAMPLES_COMPARED + 1)
        }:
            if content_of(old[index]) != content_of(dataset[index]):
                raise DataError(f"sample {index} in {path} is not the dataset's")
    except DataError as error:
        warnings.warn(f"{error}; using a new cache instead. You can delete the old", stacklevel=3)
        return None
    return old
