"""`ObjectStream`: objects as an iterable dataset that shards itself."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchbucket._counters import publish
from torchbucket._errors import ConfigError, DataError, require_at_least, require_one_of
from torchbucket._util.ranks import Ranks, find_ranks, given_ranks
from torchbucket._util.shared_memory import is_spawning
from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._stacks import has_lanes, is_mixture, readable
from torchbucket.data.lanes._reader import SampleMaker
from torchbucket.data.lanes._sources import known_length
from torchbucket.data.lanes._streamed import stream_rounds, stream_settings
from torchbucket.data.loading._bad_samples import report_bad_samples
from torchbucket.data.loading._frameworks import adapt_frameworks
from torchbucket.data.loading._loader import Loader
from torchbucket.data.loading._read_ahead import samples_ahead
from torchbucket.data.loading._samples import SampleReader, in_small_batches
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._planner import Planner
from torchbucket.data.order._plans import InOrder, Plan
from torchbucket.data.order._shards import TAILS, Shard, Tail, turns_taken
from torchbucket.data.order._state import make_state, read_cursor, require_same
from torchbucket.data.order._stream_epochs import StreamEpochs
from torchbucket.data.order._through_lanes import Settings
from torchbucket.storage import Uri

_NEIGHBOURS = 64  # that one worker reads in a row from an archive or a file of lines


class ObjectStream(IterableDataset[Any]):
    """An iterable dataset that reads ahead, and divides itself over ranks and workers.

    It is for a loop or a framework that wants its own DataLoader; otherwise use `Loader`. Each pass
    over it is the next epoch. It resumes only under torchdata's `StatefulDataLoader` or Lightning,
    and only with the same numbers of ranks and workers. Its length is the number of samples that
    this rank gets in an epoch.

    Args:
        dataset: An `ObjectDataset`, or what `mix` or `pack` returns.
        shuffle: Whether each epoch has a new random order. For data that is stored in chunks
            (lines, Parquet, compressed archives), that order also depends on the numbers of ranks
            and workers.
        block_size: With `shuffle`, keep runs of this many neighbours together, and give each run to
            one worker. 1 is a full shuffle. With None, data in chunks is shuffled within a few open
            chunks, and other data fully.
        seed: Decides the order and the random transforms. It must be the same on all ranks.
        tail: `"pad"` repeats a few samples so that all ranks have equally many, `"drop"` leaves a
            few out for that, and `"exact"` has each sample once.
        max_bad_samples: How many samples may fail in an epoch in each worker. Each is replaced by
            another, with a warning.
        rank: This process's rank. With None it comes from torch.distributed, or else from the
            variable `RANK`, or is 0.
        world_size: The number of ranks. Give it together with `rank`, or leave both None.

    Attributes:
        dataset: The dataset that it reads.

    Raises:
        ConfigError: `dataset` is of another kind. Or it is a pack outside a mixture, there are
            several ranks, and `tail` is not `"exact"`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = False,
        block_size: int | None = None,
        seed: int = 0,
        tail: Tail = "pad",
        max_bad_samples: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not (isinstance(dataset, ObjectDataset) or is_mixture(dataset) or has_lanes(dataset)):
            raise ConfigError("ObjectStream takes an ObjectDataset; for a URI, use from_prefix")
        require_at_least(0, seed=seed, max_bad_samples=max_bad_samples)
        require_one_of(TAILS, tail=tail)
        are_runs = has_lanes(dataset) or is_mixture(dataset) or dataset._fetcher.are_ranges
        run = _NEIGHBOURS if are_runs else 1
        self._planner = Planner(shuffle=shuffle, block_size=block_size, run=run)
        adapt_frameworks()
        self.dataset, self._shuffle, self._block_size = dataset, shuffle, block_size
        self._sought: tuple[int, list[int], int] | None = None  # an epoch, and its `turns_taken`
        self._seed, self._tail, self._max_bad_samples = int(seed), tail, max_bad_samples
        self._given_ranks = given_ranks(rank, world_size)
        self._parent_ranks: Ranks | None = None
        self._last_plan: tuple[tuple[int, ...], Plan] | None = None
        self._last_settings: tuple[tuple[int, ...], Settings] | None = None
        self._received_in: int | None = None
        self._epochs, self._pass = StreamEpochs(), _Pass(Cursor())
        self._resuming_in: int | None = None  # the process that has loaded a state
        self._uses_lanes()

    @classmethod
    def from_prefix(cls, uri: Uri, **options: Any) -> ObjectStream:
        """Make a stream of all objects under a folder.

        Args:
            uri: The folder, as a URI or a local path.
            **options: The keyword arguments of `ObjectDataset.from_prefix`, and those of this
                class.

        Returns:
            The stream.
        """
        return cls._made_by(ObjectDataset.from_prefix, uri, options)

    @classmethod
    def from_objects(cls, uris: Uri | Iterable[Uri], **options: Any) -> ObjectStream:
        """Make a stream of these objects.

        Args:
            uris: One or more URIs or local paths.
            **options: The keyword arguments of `ObjectDataset.from_objects`, and those of this
                class.

        Returns:
            The stream.
        """
        return cls._made_by(ObjectDataset.from_objects, uris, options)

    @classmethod
    def from_manifest(cls, uri: Uri, **options: Any) -> ObjectStream:
        """Make a stream of the samples of a saved manifest.

        Args:
            uri: The manifest, or the folder in which `torchbucket index` has left it.
            **options: The keyword arguments of `ObjectDataset.from_manifest`, and those of this
                class.

        Returns:
            The stream.
        """
        return cls._made_by(ObjectDataset.from_manifest, uri, options)

    @classmethod
    def _made_by(
        cls, make: Callable[..., Any], source: Any, options: dict[str, Any]
    ) -> ObjectStream:
        taken = {name: options.pop(name) for name in signature(make).parameters.keys() & options}
        return cls(make(source, **taken), **options)

    @property
    def classes(self) -> list[str]:
        """The names of the dataset's classes. The list is empty if it has none."""
        return getattr(self.dataset, "classes", [])

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, also in workers that are running already.

        Call it before each epoch where passes cannot be counted: if only some ranks take a peek,
        after a restart without the stream's state, or if the stream is inside a wrapper and the
        workers are persistent.

        Args:
            epoch: The epoch, counted from 0.
        """
        require_at_least(0, epoch=epoch)
        self._epochs.choose(self._ranks.rank, int(epoch))
        self._sought = None

    def __len__(self) -> int:
        """This rank's samples, over all of its workers."""
        plan = InOrder(known_length(self.dataset)) if self._uses_lanes() else self._plan(0)
        return plan.shard(self._ranks, self._tail).size

    def __iter__(self) -> Iterator[Any]:
        if self._resuming_in not in (None, os.getpid()):
            raise ConfigError(
                "a state was loaded into this stream outside its workers, which each need their "
                "own. Resume through torchdata's StatefulDataLoader, or use tb.Loader"
            )
        resumed = None if self._resuming_in is None else self._pass.cursor
        epoch = self._epochs.begin(self, self._ranks.rank, resumed.epoch if resumed else None)
        self._pass = _Pass(resumed, self._pass.marks) if resumed else _Pass(Cursor(epoch))
        self._resuming_in = None
        (worker, num_workers), (sought, self._sought) = _workers(), (self._sought, None)
        if sought and sought[0] == epoch and not resumed:
            # A DataLoader begins with its first worker, so that one takes the part of the next.
            worker = (worker + sought[2]) % num_workers
            self._pass.cursor = Cursor(epoch, sought[1][worker])
        samples = self._through_lanes if self._uses_lanes() else self._samples
        return samples(self._pass, worker, num_workers)

    def state_dict(self) -> dict[str, Any]:
        """Describe how far this worker has come. `StatefulDataLoader` calls this in each worker.

        Returns:
            Plain data for `load_state_dict`.
        """
        cursor = self._pass.cursor.moved_to(self._pass.cursor.position + self._pass.taken)
        state = make_state(cursor, "consumed", self.dataset, self._identity(cursor.epoch))
        return state | {"marks": list(map(list, self._pass.marks))} if self._pass.marks else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make this worker's next pass go on from a saved position.

        Args:
            state: What `state_dict` returned in the same worker of the same rank.

        Raises:
            DataError: The state is damaged, or was saved with another dataset, seed or order, or
                with other numbers of ranks or workers.
        """
        cursor = read_cursor(state, "consumed")
        self._follow(state.get("order"))
        require_same(state, self.dataset, self._identity)
        self._pass, self._resuming_in = _Pass(cursor, state.get("marks", ())), os.getpid()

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

    def _uses_lanes(self) -> bool:
        """Ranks that must have equally many samples need a count of them, and cannot talk."""
        if not self._planner.uses_lanes(self.dataset):
            return False
        if is_mixture(self.dataset) or self._tail == "exact" or self._ranks.world_size == 1:
            return True
        if not isinstance(self.dataset, ObjectDataset):
            raise ConfigError(
                "a stream of a pack would give the ranks unequal numbers of samples. Use "
                'tb.Loader, or tb.mix({"all": pack}) for epochs of a fixed length, or tail="exact"'
            )
        return False

    def _lane_settings(self, epoch: int) -> Settings:
        key = self._ranks.world_size * _workers()[1], self._seed, epoch
        if self._last_settings is None or self._last_settings[0] != key:  # each state names it
            self._last_settings = key, stream_settings(self.dataset, *key, self._shuffle)
        return self._last_settings[1]

    def _plan(self, epoch: int) -> Plan:
        key = len(self.dataset), epoch, self._ranks.world_size * _workers()[1]
        if self._last_plan is None or self._last_plan[0] != key:  # each state names it
            plan = self._planner.plan(self.dataset, self._seed, epoch, readers=key[2])
            self._last_plan = key, plan
        return self._last_plan[1]

    def _follow(self, order: object) -> None:
        self._planner.follow(self.dataset, {"order": order}, Cursor(), False)
        self._last_plan = None

    def _identity(self, epoch: int) -> dict[str, Any]:
        if self._uses_lanes():
            lanes = self._lane_settings(epoch).shape.lanes
            order = f"{'shuffled' if self._shuffle else 'sequential'} in a stream of {lanes} lanes"
        else:
            order = self._plan(epoch).name
        weights = {"weights": self.dataset.weights} if is_mixture(self.dataset) else {}
        return weights | {
            "fingerprint": self.dataset.fingerprint(),
            "seed": self._seed,
            "order": order,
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
        if self._uses_lanes() and not is_mixture(self.dataset):
            raise DataError("here a stream of uncounted data cannot resume; use a tb.Loader")
        count = layout["num_workers"]
        sizes = [Shard(len(self), 1, n, count).size for n in range(count)]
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
        is_mixed = is_mixture(self.dataset)
        seed = self._seed if is_mixed or self.dataset.transform or replace_bad else None
        reader = SampleReader(
            readable(self.dataset), seed, plan.epoch, plan.reading, replace_bad=replace_bad
        )
        size_of = (lambda _: 0) if is_mixed else self.dataset._fetcher.size_of
        batches = in_small_batches(size_of, plan, positions)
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

    def _through_lanes(self, own: _Pass, worker: int, num_workers: int) -> Iterator[Any]:
        settings, (rank, world_size) = self._lane_settings(own.cursor.epoch), self._ranks
        count = settings.shape.lanes // (world_size * num_workers)
        lanes = range(first := (rank * num_workers + worker) * count, first + count)
        size = Shard(len(self), 1, worker, num_workers).size if settings.is_endless else math.inf
        most, done = self._max_bad_samples, own.cursor.position
        maker = SampleMaker(self._seed, own.cursor.epoch, {"replace_bad": most > 0})
        rounds = stream_rounds(self.dataset, settings, lanes, list(own.marks), maker, most > 0)
        with contextlib.ExitStack() as stack:
            stack.callback(publish)
            for own.marks, samples, notes in stack.enter_context(contextlib.closing(rounds)):
                for at in range(done - sum(mark.done for mark in own.marks), len(samples)):
                    if done >= size:
                        return
                    if each := notes[at]:
                        each.count()
                        bad = report_bad_samples(each.bad, own.cursor.bad_samples, most)
                        own.cursor = own.cursor.moved_to(own.cursor.position, bad)
                    own.taken, done = own.taken + 1, done + 1
                    yield samples[at]


@dataclass(slots=True)
class _Pass:
    """The cursor moves by whole batches, since a new one for each sample would slow small ones."""

    cursor: Cursor
    marks: Sequence[Any] = ()  # of its lanes, if it reads such
    taken: int = 0  # of the batch at the cursor


def loader_like(batches: Any) -> Loader:
    """A `Loader` with the order of a DataLoader's stream, and that DataLoader's settings."""
    stream: ObjectStream = batches.dataset
    if type(stream).__iter__ is not ObjectStream.__iter__ or batches.batch_size is None:
        raise ConfigError("this takes a DataLoader with a batch_size over a plain ObjectStream")
    names = ["collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context"]
    names += ["num_workers", "persistent_workers", "prefetch_factor"]
    options: dict[str, Any] = {name: getattr(batches, name) for name in names}
    options |= {"shuffle": stream._shuffle, "block_size": stream._block_size}
    options |= stream._given_ranks._asdict() if stream._given_ranks else {}
    options |= {"seed": stream._seed, "max_bad_samples": stream._max_bad_samples}
    options["tail"] = "drop" if batches.drop_last or stream._tail == "drop" else "pad"
    return Loader(stream.dataset, batches.batch_size, **options)


def _workers() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
