"""One rank's part of a step, in pieces that each fit the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from torchbucket._errors import ConfigError
from torchbucket._util.trees import tree_leaves, tree_map


class Piece(NamedTuple):
    data: Any
    size: int  # in samples


class Batch(NamedTuple):
    """`cut(size, start)` gives the samples from `start` on again, in pieces of at most `size`."""

    pieces: list[Piece]
    cut: Callable[[int, int], list[Piece]]


NO_BATCH = Batch([], lambda size, start: [])


@dataclass(frozen=True)
class InPieces:
    """A `collate_fn` that collates each piece by itself, so that any batch can be divided."""

    collate: Callable[[list[Any]], Any] | None
    size: int | None
    start: int = 0

    def __call__(self, samples: list[Any]) -> list[Piece]:
        collate = self.collate or default_collate
        spans = _even_spans(self.start, len(samples), self.size)
        return [Piece(collate(samples[first:stop]), stop - first) for first, stop in spans]


def ready_made(data: Any, size: int | None, known_count: int | None) -> Batch:
    """A batch from the user's own loader. Its samples are gone, so it can only be sliced."""
    count = known_count or next(
        (len(leaf) for leaf in tree_leaves(data, _is_rows) if _is_rows(leaf)), 1
    )
    cut = partial(_sliced, data, count)
    return Batch(cut(size or count, 0), cut)


def joined(batches: list[Batch]) -> Batch:
    """Several batches as one, whose pieces stay apart."""

    def cut(size: int, start: int) -> list[Piece]:
        pieces = []
        for batch in batches:
            count = sum(piece.size for piece in batch.pieces)
            pieces += batch.cut(size, max(0, start)) if start < count else []
            start -= count
        return pieces

    return Batch([piece for batch in batches for piece in batch.pieces], cut)


def _sliced(data: Any, count: int, size: int, start: int) -> list[Piece]:
    if size >= count and not start:
        return [Piece(data, count)]
    if any(not _is_rows(leaf) or len(leaf) != count for leaf in tree_leaves(data, _is_rows)):
        raise ConfigError(
            "a batch from your DataLoader cannot be divided, since not all its fields have "
            f"{count} rows. Give the task the dataset and collate_fn, or use smaller batches"
        )
    spans = _even_spans(start, count, size)
    return [Piece(tree_map(itemgetter(slice(a, b)), data, _is_rows), b - a) for a, b in spans]


def _even_spans(start: int, stop: int, size: int | None) -> list[tuple[int, int]]:
    """Even, because BatchNorm cannot train on a last piece of one sample."""
    length = stop - start
    count = math.ceil(length / size) if size else min(length, 1)
    return [(start + length * n // count, start + length * (n + 1) // count) for n in range(count)]


def _is_rows(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and all(isinstance(v, str | bytes) for v in value)
