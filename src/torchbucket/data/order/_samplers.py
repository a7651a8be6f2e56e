"""torch's samplers as plans.

A sampler is run once for each epoch, under generators that are seeded from the seed and the epoch.
So every rank gets the same order, a resumed run gets it again, and the ranks can divide it.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import operator
import random
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from torchbucket._errors import ConfigError
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import derive, generators_restored, seed_generators
from torchbucket.data.order._plans import GivenBatches, IndexBatch, Plan
from torchbucket.data.order._shards import Tail

_GENERATORS: dict[type, Any] = {
    torch.Generator: lambda seed: torch.Generator().manual_seed(seed),
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


def for_all_ranks(sampler: Any, argument: str) -> Any:
    """The sampler, or a copy without the division over ranks that a `DistributedSampler` makes."""
    if isinstance(sampler, str) or not isinstance(sampler, Iterable):
        raise ConfigError(f"{argument} must be a sampler or a list, not {type(sampler).__name__}")
    if isinstance(sampler, Iterator):
        raise ConfigError(f"{argument} must serve every epoch; make a list of this iterator")
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        whole: Any = copy.copy(sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        return whole
    if any(getattr(sampler, name, 1) != 1 for name in ("num_replicas", "world_size")):
        raise ConfigError(
            f"{type(sampler).__name__} gives one rank's samples. Make it for a single rank, since "
            "its samples are divided over the ranks for you"
        )
    inner = getattr(sampler, "__dict__", {}).get("sampler")
    if isinstance(inner, Iterable) and (whole := for_all_ranks(inner, argument)) is not inner:
        sampler = copy.copy(sampler)
        vars(sampler)["sampler"] = whole
    return sampler


def drawn_from(sampler: Any, seed: int, epoch: int) -> Iterator[Any]:
    """What it gives in that epoch. All generators are left as they were."""
    with generators_restored(), contextlib.ExitStack() as stack:
        seed_generators(derive(seed, epoch))
        part, number = sampler, 0
        while isinstance(part, Iterable):
            getattr(part, "set_epoch", int)(epoch)
            own = getattr(part, "__dict__", {})
            for name, value in list(own.items()):
                if make := _GENERATORS.get(type(value)):
                    own[name] = make(derive(seed, epoch, number := number + 1) >> 32)
                    stack.callback(own.__setitem__, name, value)
            part = own.get("sampler")
        yield from sampler


class Sampled(Plan):
    """The indices that a sampler gave, which may repeat some samples and leave out others."""

    def __init__(self, sampler: Any, dataset_size: int, seed: int, epoch: int) -> None:
        try:
            drawn = map(operator.index, drawn_from(sampler, seed, epoch))
            self._indices = indices = np.fromiter(drawn, np.int64)
        except TypeError as error:
            raise ConfigError(
                f"sampler must give indices ({error}); one that gives lists is a batch_sampler"
            ) from error
        if not len(indices) or indices.min() < 0 or indices.max() >= dataset_size:
            raise ConfigError(f"sampler must give one or more indices from 0 to {dataset_size - 1}")
        self._digest = hashlib.sha256(indices.astype("<i8").data).hexdigest()[:16]
        super().__init__(len(indices), seed, epoch)

    @property
    def name(self) -> str:
        return f"sampler {self._digest}"

    def indices(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._indices[positions]


class WholeBatches(GivenBatches):
    """A batch sampler's batches, which stay whole. With 2 ranks, rank 1 takes batches 1, 3, 5."""

    argument = "batch_sampler"

    def count_steps(self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0) -> int:
        left = len(self._batches) - bisect_left(self.starts, position)
        steps, extra = divmod(left, ranks.world_size)
        return steps + {"pad": extra > 0, "drop": False, "exact": extra > ranks.rank}[tail]

    def batches(
        self, global_size: int, ranks: Ranks, tail: Tail, position: int = 0
    ) -> Iterator[IndexBatch]:
        first = bisect_left(self.starts, position)
        steps = self.count_steps(0, ranks, tail, position)
        for step in range(steps):
            rounds, number = divmod(
                first + step * ranks.world_size + ranks.rank, len(self._batches)
            )
            start, batch = rounds * self.size + self.starts[number], self._batches[number]
            after = -1 if step == steps - 1 else first + (step + 1) * ranks.world_size
            yield IndexBatch(range(start, start + len(batch)), batch.tolist(), self.starts[after])
