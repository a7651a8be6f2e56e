"""What a `Loader` hands to its workers, and how they serve it.

A ticket has one batch's indices, and those of that worker's later batches to start fetching.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from torchbucket._counters import FamilyTie
from torchbucket._util.preemption import pass_over_signals
from torchbucket.data.loading._samples import SampleReader
from torchbucket.data.order._plans import IndexBatch, Plan


class Ticket(NamedTuple):
    number: int  # of the pass
    epoch: int
    reading: tuple[bool, bool]
    batch: IndexBatch | None  # None if it passes this turn
    later: list[IndexBatch]  # that the same worker will get, and has not been told of


class Tickets:
    """The DataLoader's sampler. Should it ever stop dealing in turn, only speed would suffer."""

    def __init__(self, num_workers: int) -> None:
        self._workers = max(1, num_workers)

    def plan(
        self, number: int, plan: Plan, ahead: int, batches: Callable[[], Iterator[IndexBatch]]
    ) -> None:
        self._plan = number, plan, ahead, batches

    def __iter__(self) -> Iterator[Ticket]:
        (number, plan, ahead, make_batches), workers = self._plan, self._workers
        if (opening := next(own := make_batches(), None)) is None:
            return
        batches = plan.deal(chain([opening], own), workers)
        depth = max(1, ahead // len(opening.indices))
        window, step = deque(islice(batches, 1 + depth * workers)), 0
        while window:
            first = workers if step < workers else depth * workers
            later = [batch for at in range(first, len(window), workers) if (batch := window[at])]
            yield Ticket(number, plan.epoch, plan.reading, window.popleft(), later)
            window.extend(islice(batches, 1))
            step += 1


class TicketReader(Dataset[Any]):
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int, options: dict[str, bool]
    ) -> None:
        self.dataset = dataset
        self._collate, self._seed, self.options = collate, int(seed), options
        self._readers: dict[int, SampleReader] = {}
        self._family = FamilyTie()

    def __getitem__(self, ticket: Ticket) -> tuple[Any, list[str], int] | None:
        reader = self._readers.get(ticket.number)
        if reader is None:
            for abandoned in list(self._readers):
                self.end(abandoned)
            reader = SampleReader(
                self.dataset, self._seed, ticket.epoch, ticket.reading, **self.options
            )
            self._readers[ticket.number] = reader
        for batch in filter(None, (ticket.batch, *ticket.later)):
            reader.announce(batch)
        if ticket.batch is None:
            return None
        collated, bad = reader.read(ticket.batch, self._collate)
        return collated, list(bad.values()), ticket.batch.next_position

    def end(self, number: int) -> None:
        if reader := self._readers.pop(number, None):
            reader.close()


def start_worker(initialize: Callable[[int], None] | None, number: int) -> None:
    """Have `get_worker_info` show the user's dataset, as under torch's own DataLoader."""
    pass_over_signals()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialize:
        initialize(number)
