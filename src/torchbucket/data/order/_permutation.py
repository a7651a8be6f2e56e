"""A shuffle in which any position is found in constant time and memory.

Saved positions and splits depend on it, so the tests pin it with golden vectors.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from torchbucket._util.seeds import derive

ROUNDS = 8


def permute(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Map positions below `size` to a shuffled order, in constant memory.

    A Feistel network permutes a square just larger than `size`; values that land outside are sent
    through it again.
    """
    side = np.uint64(max(4, math.isqrt(max(size - 1, 0)) + 1))
    keys = [np.uint64(derive(seed, epoch, round_)) for round_ in range(ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for key in keys:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, (left + (mixed >> np.uint64(32))) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
