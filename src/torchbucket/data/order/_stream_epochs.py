"""Which epoch each pass over a stream is, as agreed by workers that never talk to each other.

Workers get copies of the stream, and may live for only one pass, so the count is in shared memory.
The workers of one DataLoader know each other by its base seed. The first of them to begin its nth
pass takes the next epoch, and notes it for the others. Ranks count apart, since those that were
forked from one parent share this memory too.

Behind a wrapper such as `ChainDataset`, a pass may be left before some workers have reached the
stream, so that their counts differ. There they keep their first epoch until `set_epoch` is called.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.utils.data import get_worker_info

from torchbucket._util.shared_memory import SharedMemory

_BYTES = 1 << 16  # for about 300 ranks on one machine
_MOST_LOADERS = 4  # whose workers are remembered, on each rank


@dataclass
class _Workers:
    first_epoch: int = 0  # their nth pass is this epoch plus n
    passes: int = 0  # that the fastest has begun
    arrived: int = 0
    is_outdated: bool = False  # an epoch has been chosen since


@dataclass
class _Rank:
    next_epoch: int
    is_chosen: bool
    loaders: dict[tuple[int, int], _Workers] = field(default_factory=dict)

    def take(self) -> int:
        self.next_epoch, self.is_chosen = self.next_epoch + 1, False
        return self.next_epoch - 1

    def follow(self, epoch: int) -> int:
        """Go on with a resumed epoch. A later one that the user has chosen still comes next."""
        if not self.is_chosen or self.next_epoch <= epoch:
            self.next_epoch, self.is_chosen = epoch + 1, False
        return epoch


class StreamEpochs:
    def __init__(self) -> None:
        self._memory = SharedMemory.allocate(_BYTES)
        self._passes: dict[int, int] = {}  # by process id, so that a worker starts from 0
        self._write({})

    def choose(self, rank: int, epoch: int) -> None:
        with self._locked() as ranks:
            for key in (rank, None):  # None: for ranks that have not been heard of yet
                own = ranks.setdefault(key, _Rank(epoch, True))
                own.next_epoch, own.is_chosen = epoch, True
                for workers in own.loaders.values():
                    workers.is_outdated = True

    def begin(self, stream: object, rank: int, resumed: int | None) -> int:
        """Return the epoch of a pass that begins now in this process."""
        with self._locked() as ranks:
            default = ranks.get(None, _Rank(0, False))
            own = ranks.setdefault(rank, _Rank(default.next_epoch, default.is_chosen))
            if (info := get_worker_info()) is None:
                return own.take() if resumed is None else own.follow(resumed)
            loader = info.seed - info.id, info.num_workers
            workers = own.loaders.pop(loader, _Workers())
            if info.dataset is stream:
                number = self._passes[os.getpid()] = self._passes.get(os.getpid(), -1) + 1
                if number == 0 and workers.arrived == info.num_workers:
                    workers = _Workers()  # those of an earlier loader had the same seed
                workers.arrived += number == 0
            else:
                number, workers = 0, _Workers() if workers.is_outdated else workers
            if number >= workers.passes:
                epoch = own.take() if resumed is None else own.follow(resumed)
                workers.first_epoch, workers.passes = epoch - number, number + 1
            own.loaders = dict([*own.loaders.items(), (loader, workers)][-_MOST_LOADERS:])
            return workers.first_epoch + number if resumed is None else resumed

    @contextlib.contextmanager
    def _locked(self) -> Iterator[dict[int | None, _Rank]]:
        fcntl.lockf(self._memory.descriptor, fcntl.LOCK_EX)
        try:
            ranks = pickle.loads(self._memory.view)
            yield ranks
            self._write(ranks)
        finally:
            fcntl.lockf(self._memory.descriptor, fcntl.LOCK_UN)

    def _write(self, ranks: dict[int | None, _Rank]) -> None:
        data = pickle.dumps(ranks)
        self._memory.view[: len(data)] = data
