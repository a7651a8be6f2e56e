"""Dividing the upload of rank 0's state among the ranks that hold the same.

Each rank that calls `save` copies a share of its own state. Rank 0 plans the file, and posts the
parts that lie in each share with their checksums. A rank sends those for which its bytes are the
same. Rank 0 sends all the rest, so the file is its state whatever the others hold, and whether or
not they call `save`.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Iterable, Sequence

from torchbucket._util.rank_store import look, rank_store, wait_until
from torchbucket._util.ranks import find_ranks
from torchbucket.storage import Helper, PlannedPart, Sent, Store, Upload

SMALLEST_SHARE = 64 << 20
_PLAN_PATIENCE_S, _SHORTEST_PATIENCE_S = 60, 30
_OPEN, _CLOSED = b"open", b"closed"


class Sharing:
    """The ranks' messages about one save. `subject` names it, and is the same on all ranks."""

    def __init__(self, subject: str) -> None:
        self._rank_store, self._key = rank_store(), f"torchbucket/save/{subject}"
        self._rank, self._world_size = find_ranks()

    @classmethod
    def find(cls, store: Store, subject: str) -> Sharing | None:
        is_useful = rank_store() is not None and find_ranks().world_size > 1 and not store.is_local
        return cls(subject) if is_useful else None

    def own_share(self, size: int) -> range:
        """The bytes that this rank uploads, of a copy of that size."""
        return self._shares(size).get(self._rank, range(0))

    def lead(
        self, helper: Helper, store: Store, upload: Upload, parts: Sequence[PlannedPart], size: int
    ) -> list[Sent]:
        """On rank 0: hand out the parts, and send all that no other rank does."""
        jobs = {r: [p for p in parts if _lies_in(p, s)] for r, s in self._shares(size).items() if r}
        given = {part.number for job in jobs.values() for part in job}
        started_at = time.monotonic()
        try:
            with _if_reachable():
                for rank, job in jobs.items():
                    self._rank_store.set(f"{self._key}/{rank}/job", pickle.dumps((upload, job)))
                self._rank_store.set(self._key, _OPEN)
            sent = helper.send(store, upload, [p for p in parts if p.number not in given])
            deadline = time.monotonic() + max(
                _SHORTEST_PATIENCE_S, 3 * (time.monotonic() - started_at)
            )
            with _if_reachable():
                for rank in jobs:
                    sent += self._sent_by(f"{self._key}/{rank}/{upload.upload_id}", deadline)
        finally:
            self.close(jobs)
        done = {each.part.number for each in sent}
        return sent + helper.send(store, upload, [p for p in parts if p.number not in done])

    def close(self, ranks: Iterable[int] = ()) -> None:
        """On rank 0: tell the others to wait no longer, also if there was nothing to share."""
        with _if_reachable():
            self._rank_store.set(self._key, _CLOSED)
            for rank in ranks:
                self._rank_store.set(f"{self._key}/{rank}/job", b"")

    def follow(self, helper: Helper, store: Store) -> bool:
        """On the other ranks: send what rank 0 hands out. False if it has said nothing in time."""
        with _if_reachable():
            if not wait_until(lambda: look(self._rank_store, self._key), _PLAN_PATIENCE_S):
                return False
            if not (job := look(self._rank_store, f"{self._key}/{self._rank}/job")):
                return True
            (upload, parts), sent = pickle.loads(job), []
            key = f"{self._key}/{self._rank}/{upload.upload_id}"
            if self._rank_store.add(f"{key}/claims", 1) == 1:
                with contextlib.suppress(Exception):  # rank 0 sends those parts instead
                    sent = helper.send(store, upload, parts, if_same=True)
                self._rank_store.set(key, pickle.dumps(sent))
        return True

    def _sent_by(self, key: str, deadline: float) -> list[Sent]:
        """Nothing if that rank has not begun, and then it no longer will."""
        if self._rank_store.add(f"{key}/claims", 1) == 1:
            return []
        wait_until(lambda: look(self._rank_store, key), deadline - time.monotonic())
        sent: list[Sent] = pickle.loads(found) if (found := look(self._rank_store, key)) else []
        self._rank_store.set(key, b"")
        return sent

    def _shares(self, size: int) -> dict[int, range]:
        """If not all ranks are needed, it takes some far apart, and so on different machines."""
        count = max(1, min(self._world_size, size // SMALLEST_SHARE))
        spans = (range(size * n // count, size * (n + 1) // count) for n in range(count))
        return {self._world_size * n // count: span for n, span in enumerate(spans)}


def _lies_in(part: PlannedPart, share: range) -> bool:
    spans = [each for each in part.data if isinstance(each, range)]
    return bool(spans) and all(share.start <= s.start and s.stop <= share.stop for s in spans)


def _if_reachable() -> contextlib.AbstractContextManager[None]:
    """The ranks' store ends with rank 0, or with their launcher."""
    return contextlib.suppress(RuntimeError)
