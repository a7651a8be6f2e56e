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
from torchbucket.data.loading._batch_buffers import stack_in_buffers
from torchbucket.data.loading._samples import SampleReader
from torchbucket.data.order._plans import IndexBatch, Plan

Result = tuple[Any, list[str], int]  # a batch, its bad samples, and the position after it


class Ticket(NamedTuple):
    number: int  # of the pass
    epoch: int
    reading: tuple[bool, bool]
    batch: IndexBatch | None  # None if it passes this turn
    later: list[IndexBatch]  # that the same worker will get, and has not been told of

    def open(self, worker: TicketReader) -> SampleReader:
        return SampleReader(worker.dataset, worker.seed, self.epoch, self.reading, **worker.options)

    def serve(self, reader: SampleReader, collate: Callable[..., Any]) -> Result | None:
        for batch in filter(None, (self.batch, *self.later)):
            reader.announce(batch)
        if self.batch is None:
            return None
        collated, bad = reader.read(self.batch, collate)
        return collated, list(bad.values()), self.batch.next_position


class Pass(NamedTuple):
    """One loop over a plan of indices. `data/lanes/_pass.py` has the other kind."""

    number: int
    plan: Plan
    batches: Callable[[], Iterator[IndexBatch]]
    workers: int
    ahead: int  # samples, for each worker

    def tickets(self) -> Iterator[Ticket]:
        """The DataLoader gives them to its workers in turn. If not, only speed would suffer."""
        number, plan, make_batches, workers, ahead = self
        if (opening := next(own := make_batches(), None)) is None:
            return
        batches = plan.in_turns(chain([opening], own), workers)
        depth = max(1, ahead // len(opening.indices))
        window, step = deque(islice(batches, 1 + depth * workers)), 0
        while window:
            first = workers if step < workers else depth * workers
            later = [batch for at in range(first, len(window), workers) if (batch := window[at])]
            yield Ticket(number, plan.epoch, plan.reading, window.popleft(), later)
            window.extend(islice(batches, 1))
            step += 1

    def results(self, served: Iterator[Result | None]) -> Iterator[Result]:
        return filter(None, served)


class Tickets:
    """The DataLoader's sampler."""

    of_pass: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self.of_pass.tickets()


class TicketReader(Dataset[Any]):
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int, options: dict[str, bool]
    ) -> None:
        self.dataset = dataset
        self._collate, self.seed, self.options = collate, int(seed), options
        self._readers: dict[int, Any] = {}
        self._family = FamilyTie()

    def __getitem__(self, ticket: Any) -> Any:
        if ticket.number not in self._readers:
            for abandoned in list(self._readers):
                self.end(abandoned)
            self._readers[ticket.number] = ticket.open(self)
        return ticket.serve(self._readers[ticket.number], self._collate)

    def end(self, number: int) -> None:
        if reader := self._readers.pop(number, None):
            reader.close()


def start_worker(initialize: Callable[[int], None] | None, number: int) -> None:
    """Have `get_worker_info` show the user's dataset, as under torch's own DataLoader."""
    pass_over_signals()
    stack_in_buffers()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialize:
        initialize(number)
