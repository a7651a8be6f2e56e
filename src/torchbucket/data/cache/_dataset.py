"""`CachedDataset`: a dataset's samples, kept on local disk."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import lmdb
from torch.utils.data import Dataset, IterableDataset

from torchbucket._counters import is_first_notice
from torchbucket._errors import ConfigError, DataError, NotFoundError, require_at_least
from torchbucket._util.digest import short_digest
from torchbucket._util.progress import Progress
from torchbucket.data._checks import checked_index, require_transform
from torchbucket.data._concatenation import Concatenation, concatenate
from torchbucket.data._stacks import offers, resolve
from torchbucket.data.cache._database import MISSING, WITHOUT_SOURCE, Database, View
from torchbucket.data.cache._file_choice import choose_file
from torchbucket.data.cache._filler import Filler, is_full, why_unwritable
from torchbucket.data.cache._folder import (
    find_complete,
    local_folder,
    network_file_system,
)
from torchbucket.data.cache._keys import Keys
from torchbucket.data.cache._randomness import content_of, generator_states
from torchbucket.data.cache._reclaiming import KnownSources, reclaim
from torchbucket.data.cache._records import decode, encode
from torchbucket.data.cache._sources import Source, leaves_of
from torchbucket.data.loading._bad_samples import sample_failure
from torchbucket.data.loading._loader import Loader
from torchbucket.data.loading._read_ahead import ReadAhead, prefetch
from torchbucket.data.loading._samples import read_in_order
from torchbucket.data.loading._torch_batches import ReadTogether
from torchbucket.data.loading._workers import usable_cores
from torchbucket.data.order._fingerprint import fingerprint, is_image_folder
from torchbucket.data.order._position_splits import follow
from torchbucket.storage import Uri

_REREADS = 8


class CachedDataset(Dataset[Any]):
    """Keeps the samples of any map-style dataset on local disk, and fills up as it is read.

    A sample is served only while its data and the code that made it are unchanged. Workers, ranks
    and other jobs on one machine can share a cache. Samples that are not tensors, arrays, images,
    bytes or items are pickled, so open only caches that you trust.

    Attributes that this class lacks, such as `classes`, come from `dataset`. Call `split`, `filter`
    and `select` on the dataset before you cache it.

    Args:
        dataset: The dataset whose samples are kept, after its own transform. One that draws random
            numbers is not cached, since every epoch would get the same draws. None opens a complete
            cache without its source.
        root: A folder on a local disk, which several datasets may share.
        transform: A function that runs on every read and is not cached, such as augmentation. With
            None, samples are returned as they were stored.
        version: Any text or number; another one starts a new cache. Change it after a change that
            cannot be noticed, as to an environment variable, a database, or a file that the code
            finds by itself. It must be None without a dataset.
        name: The name that `torchbucket cache` shows, and that chooses among a folder's caches when
            `dataset` is None. With None, the cache is named after the dataset's place and length.
        max_bytes: The most bytes that all caches in `root` may take. At this limit, unused caches
            that can be filled again are deleted, and then the rest is read from the source. None
            sets no limit.
        min_free_bytes: The bytes to leave free on the disk, with the same effect. None means a
            tenth of the disk, up to 10 GiB.
        freeze_random: Whether to cache a dataset that draws random numbers, and keep each sample's
            first result.

    Attributes:
        dataset: The source, or None.
        transform: The function that runs on every read, or None.

    Raises:
        ConfigError: `root` is no local folder, or `dataset` is not map-style. Or there is no
            dataset, the folder has several caches, and `name` is None.
        NotFoundError: There is no dataset, and the folder has no cache of that name.
        DataError: The cache cannot be opened, or there is no dataset and it is not complete.
    """

    def __init__(
        self,
        dataset: Any,
        root: Uri,
        *,
        transform: Callable[[Any], Any] | None = None,
        version: str | int | None = None,
        name: str | None = None,
        max_bytes: int | None = None,
        min_free_bytes: int | None = None,
        freeze_random: bool = False,
    ) -> None:
        limits = {"max_bytes": max_bytes, "min_free_bytes": min_free_bytes}
        require_at_least(0, **{key: value for key, value in limits.items() if value is not None})
        require_transform(transform)
        self.dataset, self.transform = dataset, transform
        self._options: dict[str, Any] = {
            **limits, "root": root, "version": version, "name": name, "freeze_random": freeze_random
        }  # fmt: skip
        self._sources: list[Source] = []
        self._generators: list[Any] = []
        folder = local_folder(root)
        if dataset is not None:
            known = self._attach(folder, version, name)
            follow(self)
        elif version is None:
            known = self._open_alone(folder, name)
        else:
            raise ConfigError("without a dataset, a cache is chosen by name, not by version")
        self._rereads_left = _REREADS * any(source.may_be_random for source in self._sources)
        self._filler = Filler(self._database, known, max_bytes, min_free_bytes)
        self._keys = Keys(dataset, self._sources, self._database, self._filler)

    def __len__(self) -> int:
        return self._view.length

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, self._view.length)
        sample = self._sample(index)
        if self.transform is None:
            return sample
        handled = sys.exc_info()[1]
        try:
            return self.transform(sample)
        except Exception as error:
            raise sample_failure(error, self._name(index), handled)  # noqa: B904 - it sets the cause

    __getitems__ = ReadTogether()

    def __iter__(self) -> Iterator[Any]:
        return read_in_order(self)

    def __add__(self, other: Dataset[Any]) -> Concatenation:
        return concatenate(self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "sample_id"):
            raise AttributeError(name)
        # What these return would be neither cached nor transformed.
        if name == "split":
            raise AttributeError("split the dataset first and cache each part, or use random_split")
        if name in ("filter", "select") and offers(self.dataset, name):
            raise AttributeError(f"call {name} on the dataset and cache the result, or use Subset")
        if self.dataset is not None:
            return getattr(self.dataset, name)
        if name == "classes" and self._view.classes is not None:
            return self._view.classes
        raise AttributeError(f"a cache that is opened without its source has no {name!r}")

    @property
    def is_complete(self) -> bool:
        """Whether every sample has been stored, so that the cache opens without its source."""
        return self._database.count(self._view) == len(self)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Have the source start fetching those of these samples that are not cached.

        A `Loader` calls this by itself.

        Args:
            indices: The indices of the samples.

        Raises:
            IndexError: An index is outside the dataset.
        """
        if not any(offers(s.leaf, "prefetch") or s.listings for s in self._sources):
            return
        indices = [checked_index(index, self._view.length) for index in indices]
        try:
            present = self._database.has(list(map(self._keys.of_record, indices)))
        except NotFoundError:
            return  # a local file is gone, which reading its sample will report
        prefetch(
            self.dataset, [i for i, is_there in zip(indices, present, strict=True) if not is_there]
        )

    def fingerprint(self) -> str:
        """Identify the data, so that a state which was saved with other data can be refused.

        Returns:
            The source's fingerprint, so a position that was saved without the cache resumes with
            it.
        """
        return self._view.fingerprint

    def build(self, *, num_workers: int | None = None, progress: bool = True) -> None:
        """Fill the cache now, as far as it has room. With several ranks, call it on one a machine.

        Args:
            num_workers: How many processes read the source. With 0, this process does. None means
                one for each core and each 256 samples, and at most 8.
            progress: Whether to show a progress bar.
        """
        self._build(num_workers, f"Caching {self._view.name}" if progress else "")

    def _with_source(self, dataset: Any) -> CachedDataset:
        other = copy.copy(self)
        other.dataset = dataset
        other._redraw()
        return other

    def _redraw(self) -> None:
        CachedDataset.__init__(self, self.dataset, transform=self.transform, **self._options)

    def _build(self, num_workers: int | None, title: str) -> None:
        if num_workers is None:
            num_workers = min(8, usable_cores(), len(self) // 256)
        loader = Loader(
            _Filling(self), 64, rank=0, world_size=1, num_workers=num_workers, collate_fn=list
        )
        loader._watch.is_on = False  # this loop does nothing but wait
        with Progress(title, total=len(self), show=bool(title)) as bar:
            for has_room in loader:
                bar.advance(len(has_room))
                if not all(has_room):
                    break

    def _open_alone(self, folder: str, name: str | None) -> KnownSources:
        path, self._view, _ = find_complete(folder, name)
        self._database = Database(path)
        if self._database.is_writable and not self._database.get(WITHOUT_SOURCE):
            with contextlib.suppress(lmdb.Error):
                self._database.write({WITHOUT_SOURCE: b"1"})  # so that it is never reclaimed
        return KnownSources(self._view, [], {})

    def _attach(self, folder: str, version: object, name: str | None) -> KnownSources:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__getitem__"):
            raise ConfigError(
                f"only a map-style dataset can be cached, not {type(dataset).__name__}"
            )
        leaves = {id(leaf): leaf for leaf in leaves_of(dataset)}
        self._sources = list(map(Source.of, leaves.values()))
        for source in self._sources:
            folder = _outside_class_folders(folder, source.leaf)
        with contextlib.suppress(OSError):  # it then counts as read-only
            os.makedirs(folder, exist_ok=True)
        if kind := network_file_system(folder):
            warnings.warn(
                f"{folder} is on a network file system ({kind}), where a cache is slow and two "
                "machines can damage it. Use a local disk",
                stacklevel=3,
            )

        unseen = sorted(set().union(*(source.unseen for source in self._sources)))
        if unseen and version is None:
            warnings.warn(
                f"the cache cannot notice a change in: {', '.join(unseen)}. Pass a version= that "
                "is this dataset's alone, and change it when they change",
                stacklevel=3,
            )
        places = list(dict.fromkeys(source.place for source in self._sources))
        identity, classes = fingerprint(dataset), getattr(dataset, "classes", None)
        view_id = short_digest(
            name, places, identity, [(s.recipe, s.listings) for s in self._sources]
        ).hex()[:16]
        is_names = isinstance(classes, list) and all(isinstance(c, str) for c in classes)
        name = name or f"{' + '.join(places[:3])} ({len(dataset):,} samples)"
        self._view = View(view_id, name, len(dataset), identity, classes if is_names else None)
        self._generators = [each for source in self._sources for each in source.generators]
        configs = {scheme: c for source in self._sources for scheme, c in source.configs.items()}
        known = KnownSources(self._view, places, configs)

        choose = partial(
            choose_file, folder, self._sources, version, self._options["freeze_random"]
        )
        self._database = choose()
        if self._database.environment is None and is_full(folder):
            reclaim(folder, self._database.path, known, partial(is_full, folder))
            self._database = choose()
        if self._database.is_writable:
            origins = [uri for source in self._sources for uri in source.origins]
            with contextlib.suppress(lmdb.Error):  # a full disk, which the first write reports
                self._database.register(self._view, origins)
        elif not self.is_complete:
            reason = why_unwritable(self._database.path) or "it is read-only"
            warnings.warn(
                f"cannot write to {folder}, as {reason}; what it lacks is read from the source",
                stacklevel=3,
            )
        return known

    def _sample(self, index: int) -> Any:
        link = self._view.link(index)
        shortcut = self._keys.shortcut(index, link)
        sample = self._database.read(shortcut, is_link=True) if shortcut else MISSING
        if sample is not MISSING:
            return sample
        if self.dataset is None:
            raise DataError(
                f"sample {index} in {self._database.path} is damaged or gone. Open the cache with "
                "its source, which reads that sample again"
            )
        return self._find_or_store(index, link, shortcut)

    def _find_or_store(self, index: int, link: bytes, shortcut: bytes) -> Any:
        sample = self._database.read(key := self._keys.of_record(index))
        is_new = sample is MISSING
        if is_new:
            sample = self._read_source(index)
            if self._filler.is_stopped:
                return sample
            handled = sys.exc_info()[1]
            try:
                record = encode(key, sample)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise ConfigError(f"{self._name(index)} cannot be cached: {error}") from error
            except OSError as error:  # from an image that was opened, and is only now decoded
                raise sample_failure(error, self._name(index), handled)  # noqa: B904
            self._filler.add(key, record)
            sample = decode(memoryview(record))  # so that it is what a later read will give
        if shortcut not in (b"", link):
            self._filler.add_spare(shortcut, key)
        if not self._filler.is_stopped and (is_new or self._database.get(link) != key):
            self._filler.add(link, key)
            ReadAhead.current().after_batch(self._filler.flush)
        return sample

    def _read_source(self, index: int) -> Any:
        if self._filler.is_stopped or self._options["freeze_random"]:
            return self.dataset[index]
        before = generator_states(self._generators)
        sample = self.dataset[index]
        if generator_states(self._generators) != before or self._differs_again(index, sample):
            self._filler.is_stopped = True
            if is_first_notice(f"randomness of {self._database.path}"):
                warnings.warn(
                    f"{self._view.name} draws random numbers, so it is not cached: every epoch "
                    "would get the same draws. Leave only the decoding in the dataset, and move "
                    "the random steps to CachedDataset(dataset, root, transform=...). If the draws "
                    "change nothing, pass freeze_random=True",
                    stacklevel=4,
                )
        return sample

    def _differs_again(self, index: int, sample: Any) -> bool:
        """Only a second read shows a generator that is made for each sample, so a few get one."""
        if not self._rereads_left:
            return False
        self._rereads_left -= 1
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, OSError):
            return content_of(sample) != content_of(self.dataset[index])
        return False  # storing it says what is wrong

    def _name(self, index: int) -> str:
        if self.dataset is not None:
            leaf, inner = resolve(self.dataset, index)
            if offers(leaf, "sample_id"):
                return f"sample {leaf.sample_id(inner)}"
        return f"sample {index} of {self._view.name}"


class _Filling(Dataset[bool]):
    """Reads each sample into the cache, and tells only whether there is still room."""

    def __init__(self, cache: CachedDataset) -> None:
        self._cache = cache

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: int) -> bool:
        cache = self._cache
        if cache.dataset is not None:
            link = cache._view.link(index)
            shortcut = cache._keys.shortcut(index, link)
            if cache._database.get(link) != cache._keys.of_record(index):
                cache._find_or_store(index, link, shortcut)
        return not cache._filler.is_stopped

    def prefetch(self, indices: Iterable[int]) -> None:
        self._cache.prefetch(indices)


def _outside_class_folders(folder: str, leaf: Any) -> str:
    """An ImageFolder takes any subfolder for a class, so a cache inside one goes to its top."""
    if is_image_folder(leaf):
        top: str = os.path.realpath(leaf.root)
        if os.path.realpath(folder).startswith(f"{top}/"):
            warnings.warn(f"{folder} would be a class; the cache goes to {top}", stacklevel=4)
            return top
    return folder
