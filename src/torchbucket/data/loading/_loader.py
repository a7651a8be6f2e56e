"""`Loader`: a DataLoader whose order is arithmetic.

The main process works out every batch's indices. With each batch that it hands to a worker, it
also hands over that worker's later ones to start fetching. Workers hold no position, so the saved
state is only how far the consumer has come.
"""

from __future__ import annotations

import copy
import hashlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate

from torchbucket._counters import local as counts
from torchbucket._errors import ConfigError, DataError, require_at_least, require_one_of
from torchbucket._util.ranks import Ranks, find_ranks, given_ranks
from torchbucket._util.seeds import derive
from torchbucket.data._concatenation import clashing_classes
from torchbucket.data._stacks import has_lanes, is_mixture, readable
from torchbucket.data.lanes._pass import LanePass
from torchbucket.data.lanes._reader import BATCHES_AHEAD
from torchbucket.data.lanes._sources import known_length, passes_at
from torchbucket.data.loading._bad_samples import report_bad_samples
from torchbucket.data.loading._batch_buffers import give_back_buffers
from torchbucket.data.loading._batch_pickle import PickledBatch
from torchbucket.data.loading._device_copies import on_device, parse_device
from torchbucket.data.loading._frameworks import adapt_frameworks
from torchbucket.data.loading._read_ahead import samples_ahead
from torchbucket.data.loading._steering import (
    follow_order,
    order_of,
    place_cursor,
    position_after,
    state_at,
)
from torchbucket.data.loading._tickets import Pass, TicketReader, Tickets, start_worker
from torchbucket.data.loading._waiting import WaitWatch
from torchbucket.data.loading._workers import start_workers, stop_workers
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._fingerprint import digests_in, fingerprint, tokenizers_of
from torchbucket.data.order._loops import Loops
from torchbucket.data.order._mixed_order import MixedOrder
from torchbucket.data.order._planner import Planner
from torchbucket.data.order._plans import BatchOrder, IndexBatch, InOrder, Plan
from torchbucket.data.order._shards import TAILS, Tail
from torchbucket.data.order._state import read_cursor, require_same
from torchbucket.data.order._through_lanes import ThroughLanes


class Loader:
    """Batches of any map-style dataset: shuffled globally, read ahead, sharded and resumable.

    Each `for` loop over it is the next epoch, unless `set_epoch`, `seek` or `load_state_dict` has
    said where to start. A shuffled loop that is left early is continued by the next one, and a peek
    with `next(iter(loader))` takes nothing away. The CPU generators of torch, NumPy and `random`
    are seeded for each sample, so random transforms depend only on the seed, the epoch and the
    sample's position.

    Give exactly one of `batch_size`, `global_batch_size`, `batch_sampler` and `batch_order`, and at
    most one of `shuffle`, `sampler`, `batch_sampler` and `batch_order`.

    Args:
        dataset: Any map-style dataset, or what `mix` or `pack` returns. Those two take no sampler,
            `batch_order` or `block_size`.
        batch_size: The samples in a batch on this rank.
        global_batch_size: The samples in a batch over all ranks. The steps then stay the same when
            the number of ranks changes.
        sampler: A sampler as torch's DataLoader takes it, but for all ranks together; the loader
            divides its indices. A `DistributedSampler` works too. It is run once an epoch, and
            `seed` decides its random numbers.
        batch_sampler: A batch sampler, on the same terms. Its batches stay whole, and the ranks
            take them in turn.
        batch_order: A function of `(seed, epoch)` that returns the epoch's global batches as lists
            of indices, such as length buckets. Each batch is divided over the ranks, and `tail`
            applies to each.
        shuffle: Whether each epoch has a new random order.
        block_size: With `shuffle`, keep runs of this many neighbours together, so that in an
            archive or a file of lines each run is one request. 1 is a full shuffle. With None, data
            that is stored in chunks (lines, Parquet, compressed archives) gets a window shuffle,
            which mixes the rows of a few open chunks, and other data gets a full one.
        lanes: With `shuffle` and without `block_size`, how many open chunks each global batch of a
            window shuffle draws on, or how many streams of documents for a pack. With more ranks
            than this, some fetch the same data. None chooses by the data, usually 16.
        seed: Decides the order and the random transforms. It must be the same on all ranks.
        tail: What happens to a last, short batch. `"pad"` repeats fewer than `world_size` samples
            so that all ranks have equal parts, and `"drop"` leaves the batch out. `"exact"` is for
            evaluation: it has each sample once, but a rank may take one step fewer.
        max_bad_samples: How many samples may fail in an epoch on this rank. Each is replaced by
            another, with a warning. That covers failed transforms and damaged, changed or missing
            objects, but never a store that fails.
        device: The device on which batches arrive. For CUDA, each is pinned and is copied during
            the step before it. With None they stay on the CPU.
        rank: This process's rank. With None it comes from torch.distributed, or else from the
            variable `RANK`, or is 0.
        world_size: The number of ranks. Give it together with `rank`, or leave both None.
        num_workers: How many processes read and transform samples. With 0, this process does.
        collate_fn: A function that makes a batch of a list of samples. None is torch's default.
        pin_memory: Whether batches are put in pinned memory.
        persistent_workers: Whether workers live on from one loop to the next, until `close`.
        prefetch_factor: How many batches each worker prepares ahead. None means 2, or 6 for packed
            or unindexed data. Downloads run further ahead in any case.
        worker_init_fn: A function that each worker calls with its number when it starts, or None.
        multiprocessing_context: How workers are started, such as `"spawn"`. None is Python's
            default.

    Attributes:
        dataset: The dataset that it reads.
        num_workers: The number of its worker processes.

    Raises:
        ConfigError: The arguments do not go together, or `dataset` is an `IterableDataset`.
    """

    _restores_generators = _needs_device = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        batch_order: BatchOrder | None = None,
        shuffle: bool = False,
        block_size: int | None = None,
        lanes: int | None = None,
        seed: int = 0,
        tail: Tail = "pad",
        max_bad_samples: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        is_sized = hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not (is_sized or has_lanes(dataset)):
            raise ConfigError(
                "Loader takes a map-style dataset; give a stream to torch's DataLoader"
            )
        sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
        sizes = {name: size for name, size in sizes.items() if size is not None}
        if len(sizes) + (batch_order is not None) + (batch_sampler is not None) != 1:
            raise ConfigError(
                "give exactly one of batch_size, global_batch_size, batch_sampler and batch_order"
            )
        require_at_least(1, **sizes)
        self._planner = Planner(
            shuffle=shuffle,
            lanes=lanes,
            block_size=block_size,
            batch_order=batch_order,
            sampler=sampler,
            batch_sampler=batch_sampler,
        )
        self._has_lanes = self._planner.uses_lanes(dataset)
        require_at_least(0, seed=seed, max_bad_samples=max_bad_samples, num_workers=num_workers)
        require_one_of(TAILS, tail=tail)

        if clash := clashing_classes(dataset):
            warnings.warn(
                f"the parts of a ConcatDataset give the same labels to different classes "
                f"({clash[0][:5]} and {clash[1][:5]}). Write `a + b`, which joins them by name",
                stacklevel=2,
            )

        adapt_frameworks()
        self.dataset, self.num_workers = dataset, num_workers
        self._device = parse_device(device)
        self.collate_fn = collate_fn or default_collate
        self._batch_size = int(batch_size or 1)
        self._global_batch_size = int(global_batch_size or 0)
        self._seed, self._tail, self._max_bad_samples = int(seed), tail, max_bad_samples
        self._given_ranks = given_ranks(rank, world_size)
        self._last_plan: tuple[tuple[int, ...], Plan] | None = None
        self._has_given_batches = not sizes
        is_sequential = isinstance(getattr(batch_sampler, "sampler", sampler), SequentialSampler)
        self._is_in_order = is_sequential or not (shuffle or self._planner.maker)
        self._fingerprint = ""
        self._loops, self._passes = Loops(), 0  # a loop ends once `_passes` has moved on
        size = self._global_size(self._ranks)
        if tail == "drop" and not (self._planner.maker or self._has_lanes) and len(dataset) < size:
            warnings.warn(f"{len(dataset)} samples fill no batch of {size}", stacklevel=2)

        if prefetch_factor is None and self._has_lanes:
            prefetch_factor = BATCHES_AHEAD
        self._tickets = Tickets()
        self._watch = WaitWatch(num_workers, are_persistent=persistent_workers)
        options = {"replace_bad": max_bad_samples > 0, "restore": self._restores_generators}
        self._worker = TicketReader(readable(dataset), self.collate_fn, seed, options)
        self._generator = torch.Generator()  # or workers' seeds would be drawn from the caller's
        self._loader: DataLoader[Any] = DataLoader(
            self._worker,
            batch_size=None,
            sampler=self._tickets,
            collate_fn=PickledBatch if num_workers else _unchanged,
            generator=self._generator,
            num_workers=num_workers,
            pin_memory=pin_memory or getattr(self._device, "type", None) == "cuda",
            persistent_workers=persistent_workers and num_workers > 0,
            prefetch_factor=prefetch_factor if num_workers else None,
            worker_init_fn=partial(start_worker, worker_init_fn),
            multiprocessing_context=multiprocessing_context if num_workers else None,
        )

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._loops.epoch

    @property
    def step(self) -> int:
        """How many batches of the latest epoch this rank has had; `len(loader)` at its end."""
        (epoch, position, _), ranks = self._loops.cursor, self._ranks
        count = partial(self._plan(epoch).count_steps, self._global_size(ranks), ranks, self._tail)
        return count(0) - count(position)

    @property
    def global_batch_size(self) -> int:
        """The samples in a whole batch over all ranks.

        With `batch_sampler` or `batch_order`, whose batches have any size, it is the number of
        ranks.
        """
        return self._global_size(self._ranks)

    def seek(self, epoch: int, step: int) -> None:
        """Make the next loop start in the middle of an epoch, without reading the earlier batches.

        Args:
            epoch: The epoch, counted from 0.
            step: How many of its batches to pass over.
        """
        require_at_least(0, epoch=epoch, step=step)
        place_cursor(self, Cursor(int(epoch), position_after(self, int(epoch), int(step))))
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch, from its start.

        A position that has just been loaded for the same epoch is kept, so it is safe to call this
        at the top of every epoch.

        Args:
            epoch: The epoch, counted from 0.
        """
        require_at_least(0, epoch=epoch)
        self._restart(self._loops.choose(int(epoch)))

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch.

        Raises:
            TypeError: The data is a pack or unindexed files, and has not been counted.
        """
        ranks, plan = self._ranks, self._plan(self.epoch)
        if not plan.has_size:
            plan = InOrder(known_length(self.dataset))
        return plan.count_steps(self._global_size(ranks), ranks, self._tail)

    def __bool__(self) -> bool:
        return not self._plan(self.epoch).has_size or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        self._restart(self._loops.begin(is_in_order=self._is_in_order))
        cursor = self._loops.cursor
        self._tickets.of_pass = self._pass_from(cursor, self._passes, max(1, self.num_workers))
        return self._consume(self._passes)

    def passes(self) -> dict[str, float]:
        """Tell how often each source of a mixture has been gone through, over all ranks and epochs.

        Returns:
            The number of passes by the source's name, such as 1.5. For packed or unindexed sources
            it is an estimate.

        Raises:
            ConfigError: The dataset is not a mixture.
        """
        if not is_mixture(self.dataset):
            raise ConfigError("passes() is only for a loader over the sources of a tb.mix")
        cursor = self._loops.cursor
        if isinstance(plan := self._plan(cursor.epoch), MixedOrder):
            found = plan.passes(cursor.position)
        else:
            places = (mark[2] for mark in order_of(self, cursor)["marks"])
            nothing = np.zeros(len(self.dataset.weights))
            found = sum((passes_at(self.dataset, at) for at in places), nothing)
        return dict(zip(self.dataset.weights, found.tolist(), strict=True))

    def close(self) -> None:
        """Stop persistent workers now. Another loop starts new ones."""
        stop_workers(self._loader._iterator)
        self._loader._iterator = None

    def state_dict(self) -> dict[str, Any]:
        """Describe how far the loop has come, counting the batches that it has received.

        Returns:
            Plain data to save with the model. Ranks that are in step have the same position, so one
            rank's state serves them all.
        """
        # Of several ranks only one may be asked, and that must not put it out of step.
        if self._ranks.world_size == 1:
            self._loops = self._loops.save()
        state = state_at(self, self._loops.cursor)
        return state | {"peeking": 1} if self._loops.is_peeking else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, without fetching what comes before it.

        Args:
            state: What `state_dict` returned, with any number of workers and ranks.

        Raises:
            DataError: The state is damaged, or was saved with another dataset, seed, order or
                tokenizer, or with other weights of a mixture.
        """
        self._fingerprint = ""  # the state may draw a split again
        cursor, planner = read_cursor(state, "position"), copy.copy(self._planner)
        try:
            follow_order(self, state, cursor, getattr(self.dataset, "allow_new_weights", False))
            require_same(state, self.dataset, self._identity)
        except DataError:
            self._planner, self._last_plan = planner, None
            raise
        place_cursor(self, cursor, is_peeking=bool(state.get("peeking")))

    @property
    def _ranks(self) -> Ranks:
        return self._given_ranks or find_ranks()

    def _global_size(self, ranks: Ranks) -> int:
        size = self._global_batch_size or self._batch_size * ranks.world_size
        if size < ranks.world_size:
            raise ConfigError(f"a global batch of {size} is too small for {ranks.world_size} ranks")
        return size

    def _plan(self, epoch: int) -> Plan:
        size = self._global_batch_size or self._batch_size * self._ranks.world_size
        key = 0 if self._has_lanes else len(self.dataset), epoch, size
        if self._last_plan is None or self._last_plan[0] != key:  # `batch_order` may be slow
            plan = self._planner.plan(self.dataset, self._seed, epoch, batch_size=size)
            self._last_plan = key, plan
        return self._last_plan[1]

    def _batches(self, epoch: int) -> Callable[[int], Iterator[IndexBatch]]:
        # Nothing here may refer back to us, or workers would outlive the loader until a collection.
        ranks = self._ranks
        return partial(self._plan(epoch).batches, self._global_size(ranks), ranks, self._tail)

    def _pass_from(self, cursor: Cursor, number: int, workers: int) -> Pass | LanePass:
        plan, batches = self._plan(cursor.epoch), self._batches(cursor.epoch)
        if not isinstance(plan, ThroughLanes):
            ahead = samples_ahead(workers, plan, self._ranks.world_size)
            return Pass(number, plan, partial(batches, cursor.position), workers, ahead)
        return LanePass(
            number,
            plan,
            batches,
            cursor.position,
            dataset=self.dataset,
            key=self._key_of(plan),
            ranks=self._ranks,
            workers=workers,
            replace_bad=self._max_bad_samples > 0,
        )

    def _key_of(self, plan: ThroughLanes) -> str:
        """It differs whenever the lanes do."""
        data = self._identity(plan.epoch), digests_in(tokenizers_of(self.dataset)), plan.settings
        return hashlib.sha256(repr(data).encode()).hexdigest()[:32]

    def _identity(self, epoch: int) -> dict[str, Any]:
        self._fingerprint = self._fingerprint or fingerprint(self.dataset)
        return {
            "fingerprint": self._fingerprint,
            "seed": self._seed,
            "order": self._plan(epoch).name,
        }

    def _samples_in_last_batch(self) -> int:
        """Over all ranks and without the padding; 0 if that batch is a whole one."""
        is_whole = self._has_given_batches or self._tail == "drop"
        plan = self._plan(self._loops.cursor.epoch)
        return 0 if is_whole or not plan.has_size else plan.size % self.global_batch_size

    def _start(self) -> Iterator[Any]:
        """Only for the first batch, since frameworks make iterators that they never use."""
        if not (self.num_workers or self._loader.pin_memory):
            return map(self._worker.__getitem__, self._tickets)
        self._generator.manual_seed(derive(self._seed, self._loops.cursor.epoch, self._ranks.rank))
        return start_workers(self._loader)  # type: ignore[no-any-return]

    def _restart(self, loops: Loops) -> None:
        self._loops = loops
        self._passes += 1

    def _consume(self, number: int) -> Iterator[Any]:
        if number != self._passes and self._loops.before is None:
            yield from self  # a position was chosen between `iter` and the first `next`
            return
        asked_at, worked_s = time.perf_counter(), None  # starting workers is part of the wait
        served = self._start() if number == self._passes else iter(())
        try:
            plan, moved = self._plan(self._loops.cursor.epoch), served
            if self._device:
                moved = on_device(served, self._device, is_needed=self._needs_device)
            results = self._tickets.of_pass.results(moved)
            if isinstance(plan, ThroughLanes):
                self._watch.most_workers = plan.shape.groups
            while number == self._passes:
                self._loops = self._loops.ask()
                result = next(results, None)
                received_at = time.perf_counter()
                counts.loader_wait_s += received_at - asked_at
                self._watch.add(received_at - asked_at, worked_s)
                if result is None:
                    self._loops = self._loops.exhaust(plan.size)
                    return
                batch, bad, position = result
                cursor = self._loops.cursor
                bad_samples = report_bad_samples(bad, cursor.bad_samples, self._max_bad_samples)
                self._loops = self._loops.receive(cursor.moved_to(position, bad_samples), plan.size)
                yield batch
                asked_at = time.perf_counter()
                worked_s = asked_at - received_at
            if self._loops.before is not None and not self._loops.is_at_end:
                raise ConfigError("a Loader serves one loop at a time, and another has begun")
        finally:
            if number == self._passes:
                self._loops = self._loops.leave()
            self._worker.end(number)
            if not self._loader.persistent_workers:
                stop_workers(served)
            give_back_buffers()


def _unchanged(value: Any) -> Any:
    return value
