"""A shuffle in which any position is found in constant time and memory.

Saved positions and splits depend on it, so the tests pin it with golden vectors.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbucket._util.seeds import derive

ROUNDS = 8


def permute(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Map positions below `size` to a shuffled order, in constant memory.

    A Feistel network permutes a square just larger than `size`; values that land outside are sent
    through it again.
    """
    keys = [np.uint64(derive(seed, epoch, round_)) for round_ in range(ROUNDS)]
    side = np.uint64(max(4, math.isqrt(max(size - 1, 0)) + 1))
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], side, keys)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permute_each(
    places: NDArray[np.int64], sizes: NDArray[np.int64], numbers: NDArray[np.int64], seed: int
) -> NDArray[np.int64]:
    """Each place within its own size, by a permutation that follows from its number."""
    sides = np.maximum(4, np.ceil(np.sqrt(sizes))).astype(np.uint64)
    salts = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = [np.uint64(derive(seed, round_)) for round_ in range(ROUNDS)]
    values, limits = places.astype(np.uint64), sizes.astype(np.uint64)
    outside = np.flatnonzero(sizes > 1)
    while len(outside):
        own = salts[outside]
        values[outside] = _feistel(values[outside], sides[outside], [own ^ key for key in keys])
        outside = outside[values[outside] >= limits[outside]]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], side: Any, keys: list[Any]) -> Any:
    left, right = np.divmod(values, side)
    for key in keys:
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
        left, right = right, (left + (mixed >> np.uint64(32))) % side
    return left * side + right
