"""A `Loader`'s pass over lanes: its tickets, and what it does with their results.

| Stage | The workers | Before a batch is handed out |
|---|---|---|
| The ends are not known | Read as if there were none | All ranks' lanes must have had enough |
| A lane has run out | Count their lanes | The ranks exchange the counts |
| The ends are known, or there are none | Read the batches | Nothing |

Each stage is a series of tickets, and what an earlier series still returns is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from torchbucket._util.rank_store import wait_until
from torchbucket._util.ranks import Ranks
from torchbucket.data.lanes._board import Board
from torchbucket.data.lanes._lane import Notes
from torchbucket.data.lanes._reader import Lanes, SampleMaker, runs_in
from torchbucket.data.order._marks import Mark, Marks
from torchbucket.data.order._plans import IndexBatch, part_of
from torchbucket.data.order._through_lanes import Settings, ThroughLanes

_FIRST_PATIENCE_S, _PATIENCE_S = 10, 1800  # the first batch may be one rank's peek
_STEPS_A_POST = 4

# The last samples of lanes, which they give away: the lane, the number of the first, the samples.
Tails = list[tuple[int, int, list[Any]]]


@dataclass
class _Report:
    """What a worker sends with a batch. It is no tuple, which pinning memory would go through."""

    series: int
    position: int = 0
    is_short: bool = False
    notes: Notes = field(default_factory=Notes)
    marks: list[tuple[int, Mark]] = field(default_factory=list)
    counted: dict[int, tuple[int, list[Mark]]] | None = None
    tails: dict[int, list[Any]] = field(default_factory=dict)


class _Server:
    def __init__(self, worker: Any, ticket: LaneTicket) -> None:
        assert ticket.opening
        settings, marks, _ = ticket.opening
        self.lanes = Lanes(worker.dataset, settings, marks, worker.options["replace_bad"])
        self.maker = SampleMaker(settings.seed, ticket.epoch, worker.options)
        self.close = self.lanes.close


class LaneTicket(NamedTuple):
    number: int  # of the pass
    epoch: int
    series: int
    opening: tuple[Settings, Marks, Tails] | None = None  # with each worker's first of a series
    batch: IndexBatch | None = None
    to_count: list[int] | None = None

    def open(self, worker: Any) -> _Server:
        return _Server(worker, self)

    def serve(self, server: _Server, collate: Callable[..., Any]) -> tuple[Any, _Report] | None:
        lanes = server.lanes
        if self.opening:
            _, lanes.marks, tails = self.opening
            for tail in tails:
                lanes.add_tail(*tail)
        if self.to_count is not None:
            counted = {lane: lanes.count(lane) for lane in self.to_count}
            ends = {n: lanes.tail(n, end, len(counted)) for n, (end, _) in counted.items()}
            return None, _Report(self.series, counted=counted, tails=ends)
        if self.batch is None:
            return None
        positions, indices, position = self.batch
        report, samples = _Report(self.series, position), []
        lanes.prepare(runs := list(runs_in(indices)))
        for run in runs:
            more, mark = lanes.read(run)
            samples += more
            report.marks.append((positions[run.at], mark))
        if len(samples) < len(indices):
            report.is_short = True
            return None, report
        collated, notes = server.maker.make(samples, positions, collate)
        report.notes = Notes.joined(notes)
        return collated, report


class LanePass:
    """`batches` gives this rank's from a position, and `key` names the data and its order."""

    def __init__(
        self,
        number: int,
        plan: ThroughLanes,
        batches: Callable[[int], Iterator[IndexBatch]],
        position: int,
        *,
        dataset: Any,
        key: str,
        ranks: Ranks,
        workers: int,
        replace_bad: bool,
    ) -> None:
        self._plan, self._batches, self._position = plan, batches, position
        self._ticket = LaneTicket(number, plan.epoch, 0)
        self._ranks, self._workers, self._board = ranks, workers, Board.find(key, ranks)
        self._is_counting, self._patience_s = False, float(_FIRST_PATIENCE_S)
        self._tails: Tails = []
        # For the lanes of ranks that cannot be asked.
        self._others = Lanes(dataset, plan.settings, plan.marks, replace_bad)

    def tickets(self) -> Iterator[LaneTicket]:
        turn, plan = 0, self._plan
        while True:
            ticket, first = self._ticket, turn
            opening = plan.settings, Marks(plan.marks.all()), self._tails
            for task in self._counts() if self._is_counting else self._reads():
                is_first = turn < first + self._workers
                yield ticket._replace(opening=opening if is_first else None, **task)
                turn += 1
                if self._ticket is not ticket:
                    break
            else:
                return
            while turn % self._workers:
                yield ticket._replace(opening=opening)
                turn += 1

    def results(self, served: Iterator[Any]) -> Iterator[tuple[Any, list[str], int]]:
        plan, counted, steps = self._plan, list[Any](), 0
        try:
            for batch, report in filter(None, served):
                if report.series != self._ticket.series:
                    continue
                if report.counted is not None:
                    counted.append(report)
                    if len(counted) == self._workers:
                        self._end_lanes(counted)
                        self._begin_series(is_counting=False)
                elif plan.has_size or self._have_all_enough(report):
                    self._receive(report)
                    if self._board and not steps % _STEPS_A_POST:
                        self._board.post("marks", plan.marks.recent())
                    steps += 1
                    yield batch, report.notes.bad, report.position
                else:
                    self._begin_series(is_counting=True)
        finally:
            self._others.close()

    def _reads(self) -> Iterator[dict[str, Any]]:
        for batch in self._plan.in_turns(self._batches(self._position), self._workers):
            yield {"batch": batch}

    def _counts(self) -> Iterator[dict[str, Any]]:
        """Each lane is counted by the worker that has its run's first sample."""
        shape, lanes = self._plan.shape, [list[int]() for _ in range(self._workers)]
        own = part_of(range(shape.batch_size), self._ranks)
        for column, start in enumerate(shape.run_starts[:-1].tolist()):
            for group in range(shape.groups * (start in own)):
                lanes[group % self._workers].append(
                    column * shape.groups + int(shape.group_order[group])
                )
        return chain(({"to_count": each} for each in lanes), repeat({}))

    def _begin_series(self, *, is_counting: bool) -> None:
        self._ticket = self._ticket._replace(series=self._ticket.series + 1)
        self._is_counting = is_counting

    def _receive(self, report: _Report) -> None:
        assert not report.is_short, "a lane is shorter than it was counted"
        self._position = report.position
        for position, mark in report.marks:
            self._plan.marks.note((self._plan.start + position) % self._plan.round_size, mark)
        report.notes.count()

    def _have_all_enough(self, report: _Report) -> bool:
        """Whether every rank's lanes have had enough samples for this step."""
        board, position = self._board, report.position
        if self._ranks.world_size == 1:
            return not report.is_short
        if report.is_short:
            return board is not None and not board.flag("short", raised=True)
        if board:
            board.reach("read", position)
            if self._wait(lambda: board.flag("short") or board.have_reached("read", position)):
                return board.have_reached("read", position)  # the flag may be of the next step
        positions = np.arange(self._position, position)
        self._others.prepare(runs := list(runs_in(self._plan.indices(positions).tolist())))
        for run in runs:
            samples, mark = self._others.read(run)
            if len(samples) < run.stop - run.start:
                return board is not None and not board.flag("short", raised=True)
            self._plan.marks.note(int(positions[run.at]) % self._plan.round_size, mark)
        return True

    def _end_lanes(self, reports: list[_Report]) -> None:
        own = [item for each in reports for item in (each.counted or {}).items()]
        board, plan, counted = self._board, self._plan, dict(own)
        if board:
            board.post("ends", own)
            board.reach("counted", 1)
            self._wait(lambda: board.have_reached("counted", 1))
            counted |= dict(chain.from_iterable(board.read("ends")))
        ends = []
        for lane in range(plan.shape.lanes):
            end, marks = counted.get(lane) or self._others.count(lane)
            ends.append(end)
            plan.marks.add(marks)
        plan.end_with(ends)
        for lane, tail in (item for each in reports for item in each.tails.items()):
            if count := min(len(tail), plan.spare_of(lane)):
                self._tails.append((lane, ends[lane] - count, tail[-count:]))

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        """A rank that has waited in vain goes on alone, until the others are there again."""
        have_come = wait_until(is_done, self._patience_s)
        self._patience_s = _PATIENCE_S * have_come
        return have_come


def marks_for(plan: ThroughLanes, position: int, key: str, ranks: Ranks) -> list[Mark]:
    """Those with which all ranks go on from this position."""
    board = Board.find(key, ranks)
    posted = chain.from_iterable(board.read("marks") if board else ())
    return plan.marks.nearest(plan.wanted(position), posted)
