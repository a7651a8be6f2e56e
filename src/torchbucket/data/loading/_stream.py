"""`ObjectStream`: objects as an iterable dataset that shards itself."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket._util.ranks import Ranks, find_ranks, given_ranks
from torchbucket._util.shared_memory import SharedMemory, is_spawning
from torchbucket.data._dataset import ObjectDataset, Transform
from torchbucket.data.loading._bad_samples import report_bad_samples
from torchbucket.data.loading._read_ahead import samples_ahead
from torchbucket.data.loading._samples import SampleReader
from torchbucket.data.order._order import (
    ORDER_VERSION,
    TAILS,
    Hand,
    Order,
    Tail,
    in_arrays,
    padded_length,
)
from torchbucket.data.order._position_splits import redraw_by_position
from torchbucket.data.order._state import check_state, describe_data, is_of_a_split_by_position
from torchbucket.storage import Patterns, StoreConfig, Uri

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NEIGHBOURS = 64  # that one worker reads in a row from an archive or a file of lines


class ObjectStream(IterableDataset[Any]):
    """An `ObjectDataset` as a stream that reads ahead and splits itself over ranks and workers.

    The constructors take the arguments of `ObjectDataset`'s, and these. To stream archives, lines,
    pairs or a table, pass the dataset.

    Args:
        shuffle: In the same global order as `Loader`. Call `set_epoch` before each epoch.
        block_size: Shuffle runs of this many neighbours, and give each whole to one worker.
        tail: "pad" repeats a few samples so that all ranks have equally many, "drop" leaves a few
            out, and "exact" has each sample once.
        max_bad_samples: How many samples an epoch may fail in one worker and be replaced.
        rank: With `world_size`, overrides what torch.distributed or torchrun says.
    """

    def __init__(
        self,
        dataset: ObjectDataset,
        *,
        shuffle: bool = False,
        block_size: int = 1,
        seed: int = 0,
        tail: Tail = "pad",
        max_bad_samples: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, ObjectDataset):
            raise ConfigError("ObjectStream takes an ObjectDataset; for a URI, use from_prefix")
        require_at_least(0, seed=seed, max_bad_samples=max_bad_samples)
        require_at_least(1, block_size=block_size)
        if block_size > 1 and not shuffle:
            raise ConfigError("block_size is a way to shuffle; pass shuffle=True too")
        if dataset._files.are_ranges and not shuffle:
            block_size = _NEIGHBOURS
        require_one_of(TAILS, tail=tail)
        self.dataset = dataset
        self._shuffle, self._seed, self._tail = bool(shuffle), int(seed), tail
        self._max_bad_samples, self._block_size = max_bad_samples, int(block_size)
        self._given_ranks = given_ranks(rank, world_size)
        self._parent_ranks: Ranks | None = None
        self._received_in: int | None = None
        self._next_epoch = SharedMemory.allocate(8)  # so that persistent workers see set_epoch
        self._place = {"epoch": 0, "consumed": 0, "bad_samples": 0}
        self._resuming_in: int | None = None  # the process that has loaded a state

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
        **options: Any,
    ) -> ObjectStream:
        dataset = ObjectDataset.from_prefix(
            uri,
            transform=transform,
            include=include,
            exclude=exclude,
            hidden=hidden,
            classes=classes,
            config=config,
            group=group,
        )
        return cls(dataset, **options)

    @classmethod
    def from_objects(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
        **options: Any,
    ) -> ObjectStream:
        dataset = ObjectDataset.from_objects(uris, transform=transform, config=config, group=group)
        return cls(dataset, **options)

    @classmethod
    def from_manifest(
        cls,
        uri: Uri,
        *,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        **options: Any,
    ) -> ObjectStream:
        dataset = ObjectDataset.from_manifest(
            uri, transform=transform, classes=classes, config=config
        )
        return cls(dataset, **options)

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, in workers that are already running too."""
        require_at_least(0, epoch=epoch)
        self._next_epoch.view.cast("q")[0] = int(epoch)

    def __len__(self) -> int:
        """This rank's samples, over all of its workers."""
        return self._rank_hand().size

    def __iter__(self) -> Iterator[Any]:
        if self._resuming_in not in (None, os.getpid()):
            raise ConfigError(
                "a state was loaded into this stream outside its workers, which each need their "
                "own. Resume through torchdata's StatefulDataLoader, or use tb.Loader"
            )
        if self._resuming_in is None:
            epoch = self._next_epoch.view.cast("q")[0]
            self._place = {"epoch": epoch, "consumed": 0, "bad_samples": 0}
        self._resuming_in = None
        return self._samples(self._place)

    def state_dict(self) -> dict[str, Any]:
        """This worker's position, as torchdata's StatefulDataLoader collects it."""
        return {
            "version": ORDER_VERSION,
            **describe_data(self.dataset),
            **self._place,
            **self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. The numbers of ranks and workers must match."""
        check_state(state, {}, [])
        if is_of_a_split_by_position(state):
            redraw_by_position(self.dataset)
        check_state(state, self._identity(), list(self._place), len(self.dataset))
        self._place, self._resuming_in = {name: state[name] for name in self._place}, os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return self.__dict__ | {"_parent_ranks": self._ranks if is_spawning() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _received_in=os.getpid())

    @property
    def _ranks(self) -> Ranks:
        # Not for a spawned rank or its forked workers: their launcher had no rank.
        is_spawned_worker = get_worker_info() and self._received_in == os.getpid()
        inherited = self._parent_ranks if is_spawned_worker else None
        return self._given_ranks or inherited or find_ranks()

    def _rank_hand(self) -> Hand:
        rank, world_size = self._ranks
        length = padded_length(len(self.dataset), world_size, self._tail)
        return Hand(length, self._block_size, rank, world_size)

    def _order(self, epoch: int) -> Order:
        return Order(len(self.dataset), self._shuffle, self._seed, epoch, self._block_size)

    def _identity(self) -> dict[str, Any]:
        return {
            "fingerprint": self.dataset.fingerprint(),
            "seed": self._seed,
            "order": self._order(0).name,
            "world_size": self._ranks.world_size,
            "num_workers": _workers()[1],
        }

    def _samples(self, place: dict[str, int]) -> Iterator[Any]:
        worker, num_workers = _workers()
        of_rank, order = self._rank_hand(), self._order(place["epoch"])
        of_worker = Hand(of_rank.size, self._block_size, worker, num_workers)
        places = in_arrays(range(place["consumed"], of_worker.size))
        positions = (of_rank.cards(of_worker.cards(some)) for some in places)
        replace_bad = self._max_bad_samples > 0
        seed = self._seed if self.dataset.transform or replace_bad else None
        reader = SampleReader(self.dataset, seed, order.epoch, replace_bad=replace_bad)
        batches = self.dataset._in_small_batches(order, positions)
        for samples, bad in reader.read_all(batches, samples_ahead(num_workers, order.block_size)):
            for at, sample in enumerate(samples):
                if at in bad:
                    earlier = place["bad_samples"]
                    place["bad_samples"] = report_bad_samples(
                        [bad[at]], earlier, self._max_bad_samples
                    )
                place["consumed"] += 1
                yield sample


def _workers() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
