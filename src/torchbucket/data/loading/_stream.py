"""`ObjectStream`: objects as an iterable dataset that shards itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchbucket._errors import ConfigError, DataError, require_at_least, require_one_of
from torchbucket._util.ranks import Ranks, find_ranks, given_ranks
from torchbucket._util.shared_memory import is_spawning
from torchbucket.data._dataset import ObjectDataset
from torchbucket.data.loading._bad_samples import report_bad_samples
from torchbucket.data.loading._frameworks import adapt_frameworks
from torchbucket.data.loading._loader import Loader
from torchbucket.data.loading._read_ahead import samples_ahead
from torchbucket.data.loading._samples import SampleReader, in_small_batches
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._planner import Planner
from torchbucket.data.order._plans import Plan
from torchbucket.data.order._shards import TAILS, Shard, Tail, turns_taken
from torchbucket.data.order._state import make_state, read_state
from torchbucket.data.order._stream_epochs import StreamEpochs
from torchbucket.storage import Uri

_NEIGHBOURS = 64  # that one worker reads in a row from an archive or a file of lines


class ObjectStream(IterableDataset[Any]):
    """An `ObjectDataset` as a stream that reads ahead and splits itself over ranks and workers.

    The constructors take the arguments of `ObjectDataset`'s, and these. To stream any other kind,
    such as Parquet or an archive, pass the dataset. Each pass over the stream is the next epoch.

    Args:
        shuffle: In the same global order as `Loader`. A window shuffle has its own for each
            number of ranks and workers.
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
        block_size: int | None = None,
        seed: int = 0,
        tail: Tail = "pad",
        max_bad_samples: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, ObjectDataset):
            raise ConfigError("ObjectStream takes an ObjectDataset; for a URI, use from_prefix")
        require_at_least(0, seed=seed, max_bad_samples=max_bad_samples)
        require_one_of(TAILS, tail=tail)
        run = _NEIGHBOURS if dataset._fetcher.are_ranges else 1
        self._planner = Planner(shuffle=shuffle, block_size=block_size, run=run)
        adapt_frameworks()
        self.dataset, self._order = dataset, {"shuffle": shuffle, "block_size": block_size}
        self._sought: tuple[int, list[int], int] | None = None  # an epoch, and its `turns_taken`
        self._seed, self._tail, self._max_bad_samples = int(seed), tail, max_bad_samples
        self._given_ranks = given_ranks(rank, world_size)
        self._parent_ranks: Ranks | None = None
        self._last_plan: tuple[tuple[int, ...], Plan] | None = None
        self._received_in: int | None = None
        self._epochs, self._pass = StreamEpochs(), _Pass(Cursor())
        self._resuming_in: int | None = None  # the process that has loaded a state

    @classmethod
    def from_prefix(cls, uri: Uri, **options: Any) -> ObjectStream:
        """With the arguments of `ObjectDataset.from_prefix`, and those of this class."""
        return cls._made_by(ObjectDataset.from_prefix, uri, options)

    @classmethod
    def from_objects(cls, uris: Uri | Iterable[Uri], **options: Any) -> ObjectStream:
        """With the arguments of `ObjectDataset.from_objects`, and those of this class."""
        return cls._made_by(ObjectDataset.from_objects, uris, options)

    @classmethod
    def from_manifest(cls, uri: Uri, **options: Any) -> ObjectStream:
        """With the arguments of `ObjectDataset.from_manifest`, and those of this class."""
        return cls._made_by(ObjectDataset.from_manifest, uri, options)

    @classmethod
    def _made_by(
        cls, make: Callable[..., Any], source: Any, options: dict[str, Any]
    ) -> ObjectStream:
        taken = {name: options.pop(name) for name in signature(make).parameters.keys() & options}
        return cls(make(source, **taken), **options)

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, in workers that are already running too."""
        require_at_least(0, epoch=epoch)
        self._epochs.choose(self._ranks.rank, int(epoch))
        self._sought = None

    def __len__(self) -> int:
        """This rank's samples, over all of its workers."""
        return self._plan(0).shard(self._ranks, self._tail).size

    def __iter__(self) -> Iterator[Any]:
        if self._resuming_in not in (None, os.getpid()):
            raise ConfigError(
                "a state was loaded into this stream outside its workers, which each need their "
                "own. Resume through torchdata's StatefulDataLoader, or use tb.Loader"
            )
        resumed = None if self._resuming_in is None else self._pass.cursor
        epoch = self._epochs.begin(self, self._ranks.rank, resumed.epoch if resumed else None)
        self._pass, self._resuming_in = _Pass(resumed or Cursor(epoch)), None
        (worker, num_workers), (sought, self._sought) = _workers(), (self._sought, None)
        if sought and sought[0] == epoch and not resumed:
            # A DataLoader begins with its first worker, so that one takes the part of the next.
            worker = (worker + sought[2]) % num_workers
            self._pass.cursor = Cursor(epoch, sought[1][worker])
        return self._samples(self._pass, worker, num_workers)

    def state_dict(self) -> dict[str, Any]:
        """This worker's position, as torchdata's StatefulDataLoader collects it."""
        cursor = self._pass.cursor.moved_to(self._pass.cursor.position + self._pass.taken)
        return make_state(cursor, "consumed", self.dataset, self._identity(cursor.epoch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. The numbers of ranks and workers must match."""
        self._follow(state.get("order") if isinstance(state, Mapping) else None)
        cursor = read_state(state, "consumed", self.dataset, self._identity)
        self._pass, self._resuming_in = _Pass(cursor), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        ranks = self._ranks if is_spawning() else None
        return self.__dict__ | {"_parent_ranks": ranks, "_last_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _received_in=os.getpid())

    @property
    def _ranks(self) -> Ranks:
        # Not for a spawned rank or its forked workers: their launcher had no rank.
        is_spawned_worker = get_worker_info() and self._received_in == os.getpid()
        inherited = self._parent_ranks if is_spawned_worker else None
        return self._given_ranks or inherited or find_ranks()

    def _plan(self, epoch: int) -> Plan:
        key = len(self.dataset), epoch, self._ranks.world_size * _workers()[1]
        if self._last_plan is None or self._last_plan[0] != key:  # each state names it
            plan = self._planner.plan(self.dataset, self._seed, epoch, readers=key[2])
            self._last_plan = key, plan
        return self._last_plan[1]

    def _follow(self, order: object) -> None:
        self._planner.follow(order)
        self._last_plan = None

    def _identity(self, epoch: int) -> dict[str, Any]:
        return {
            "fingerprint": self.dataset.fingerprint(),
            "seed": self._seed,
            "order": self._plan(epoch).name,
            "world_size": self._ranks.world_size,
            "num_workers": _workers()[1],
        }

    def _layout(self, loader: Any) -> dict[str, Any]:
        """All that decides the batches of `loader`, which is a DataLoader or this stream itself."""
        return self._identity(0) | {
            "num_workers": getattr(loader, "num_workers", 0) or 1,
            "batch_size": getattr(loader, "batch_size", None) or 1,
        }

    def _seek(self, loader: Any, layout: Mapping[str, Any], epoch: int, batches: int) -> None:
        """Have the next pass of `loader` go on after that many batches, without reading them."""
        self._follow(layout["order"])
        if changed := [
            name for name, value in self._layout(loader).items() if layout[name] != value
        ]:
            raise DataError(
                f"a stream cannot resume in the middle of an epoch with another {changed[0]}. Undo "
                "that change. A tb.Loader resumes with any number of ranks and workers"
            )
        plan, count = self._plan(epoch), layout["num_workers"]
        sizes = [Shard(len(self), plan.block_size, n, count).size for n in range(count)]
        turns = partial(
            turns_taken, sizes, layout["batch_size"], getattr(loader, "drop_last", False)
        )
        # A loader that is shorter than another beside it has started its next epochs.
        while batches > (length := turns(0)[2]) > 0:
            epoch, batches = epoch + 1, batches - length
        self.set_epoch(epoch)
        self._sought, self._resuming_in = (epoch, *turns(batches)[:2]), None

    def _samples(self, own: _Pass, worker: int, num_workers: int) -> Iterator[Any]:
        plan = self._plan(own.cursor.epoch)
        positions = plan.stream(self._ranks, self._tail, worker, num_workers, own.cursor.position)
        replace_bad = self._max_bad_samples > 0
        seed = self._seed if self.dataset.transform or replace_bad else None
        reader = SampleReader(self.dataset, seed, plan.epoch, plan.reading, replace_bad=replace_bad)
        batches = in_small_batches(self.dataset._fetcher, plan, positions)
        for samples, bad in reader.read_all(
            batches, samples_ahead(num_workers, plan, self._ranks.world_size * num_workers)
        ):
            for sample in samples:
                if own.taken in bad:
                    earlier, most = own.cursor.bad_samples, self._max_bad_samples
                    count = report_bad_samples([bad[own.taken]], earlier, most)
                    own.cursor = own.cursor.moved_to(own.cursor.position, count)
                own.taken += 1
                yield sample
            own.cursor, own.taken = own.cursor.moved_to(own.cursor.position + own.taken), 0


@dataclass(slots=True)
class _Pass:
    """The cursor moves by whole batches, since a new one for each sample would slow small ones."""

    cursor: Cursor
    taken: int = 0  # of the batch at the cursor


def loader_like(batches: Any) -> Loader:
    """A `Loader` with the order of a DataLoader's stream, and that DataLoader's settings."""
    stream: ObjectStream = batches.dataset
    if type(stream).__iter__ is not ObjectStream.__iter__ or batches.batch_size is None:
        raise ConfigError("this takes a DataLoader with a batch_size over a plain ObjectStream")
    names = ["collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context"]
    names += ["num_workers", "persistent_workers", "prefetch_factor"]
    options: dict[str, Any] = {name: getattr(batches, name) for name in names} | stream._order
    options |= stream._given_ranks._asdict() if stream._given_ranks else {}
    options |= {"seed": stream._seed, "max_bad_samples": stream._max_bad_samples}
    options["tail"] = "drop" if batches.drop_last or stream._tail == "drop" else "pad"
    return Loader(stream.dataset, batches.batch_size, **options)


def _workers() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
