"""A user's loader, changed for scoring so that no sample is read by two ranks.

Loaders for training repeat samples to give every rank equally many. Scoring does not need that,
and a repeated sample would count twice. The user's own loader is never changed.
"""

from __future__ import annotations

import copy
import hashlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from torchbucket._util.collectives import RankGroup
from torchbucket._util.ranks import Ranks
from torchbucket._util.seeds import generators_restored, seed_generators
from torchbucket.data import Loader, ObjectStream


def each_sample_once(loader: Any, ranks: RankGroup) -> Any:
    """A copy of `loader` without the samples that another rank reads. Every rank must call this."""
    if ranks.size == 1:
        return loader
    if isinstance(loader, Loader):
        return _unpadded(loader, ranks)
    result = copy.copy(loader)
    result._iterator = None
    # Through `vars`, because a DataLoader refuses to have these set.
    if isinstance(loader.dataset, ObjectStream):
        vars(result)["dataset"] = _unpadded(loader.dataset, ranks)
    elif not isinstance(loader.dataset, IterableDataset) and _is_shared(loader, ranks):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(result)[name] = own_batches(ranks.each(lambda: _indices(loader, name)), ranks.rank)
    return result


def own_batches(batches_by_rank: Sequence[Sequence[Any]], rank: int) -> list[Any]:
    """The batches of `rank`, where each index stays with the first rank that comes to it.

    Ranks take turns at being first, so equal batches are spread: of [0, 1], [2, 3] on both of two
    ranks, rank 0 keeps the first and rank 1 the second. A batch is a list, or else one index.
    """
    size, readers, kept = len(batches_by_rank), dict[str, int](), []
    for step in range(max(map(len, batches_by_rank))):
        for reader in ((step + turn) % size for turn in range(size)):
            for batch in batches_by_rank[reader][step : step + 1]:
                indices = batch if isinstance(batch, list) else [batch]
                own = [n for n in indices if readers.setdefault(repr(n), reader) == reader]
                if own and reader == rank:
                    kept.append(own if isinstance(batch, list) else batch)
    return kept


def _unpadded(source: Any, ranks: RankGroup) -> Any:
    """A `Loader` or a stream."""
    result = copy.copy(source)
    is_whole = all(ranks.each(lambda: source._ranks.world_size == 1))
    if is_whole and _has_same_samples(source.dataset, ranks):
        result._given_ranks = Ranks(ranks.rank, ranks.size)
        if getattr(source, "_global_batch_size", 0):
            result._global_batch_size *= ranks.size
    if source._tail == "pad":
        result._tail = "exact"
    return result


def _indices(loader: Any, name: str) -> list[Any]:
    for sampler in (loader.sampler, loader.batch_sampler):
        getattr(sampler, "set_epoch", int)(0)
    with generators_restored():
        seed_generators(0)  # the same on every rank, so that equal loaders have equal batches
        if name == "sampler":
            return list(loader.sampler)
        return [list(batch) for batch in loader.batch_sampler]


def _is_shared(loader: Any, ranks: RankGroup) -> bool:
    """Whether an index means the same sample on every rank; each may have a dataset of its own."""
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if all(ranks.each(lambda: any(isinstance(s, DistributedSampler) for s in samplers))):
        return True
    return _has_same_samples(loader.dataset, ranks)


def _has_same_samples(dataset: Any, ranks: RankGroup) -> bool:
    digests = ranks.each(lambda: _digest(dataset))
    return None not in digests and len(set(digests)) == 1


def _digest(dataset: Any) -> bytes | None:
    """Of the length and of a few samples. None if they cannot be compared."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):  # whose own pickle holds its address
                return None
            data = value.detach().cpu().to_dense().contiguous().reshape(-1)
            return data.view(torch.uint8).numpy().tobytes()

    try:
        with generators_restored():
            seed_generators(0)
            places = sorted({(len(dataset) - 1) * n // 7 for n in range(8)})
            samples = [dataset[place] for place in places]
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((len(dataset), samples))
    except (TypeError, LookupError, AttributeError, RuntimeError, pickle.PicklingError):
        return None
    return hashlib.sha256(file.getvalue()).digest()
