"""Which source of a mixture stands at each position.

The sources are the leaves of a tree. A node sends a fixed fraction of its positions to the left: of
its first n, that is n times the fraction, rounded. So every stretch has each source in its share,
within a sample or two, and any position is found without going through the earlier ones.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from torchbucket.data.order._windows import Rows

# Sets of weights, each after the position from which it holds.
Changes = Sequence[tuple[int, Sequence[float]]]

# Each lane rounds at another point, by these steps for each depth, so that their errors cancel.
_STEPS = (np.sqrt([5, 2, 3, 7, 11, 13, 19, 23]) * (0.5, 1, 1, 1, 1, 1, 1, 1) % 1 * 2**20).astype(
    int
)


class Shares:
    def __init__(self, weights: Sequence[float], lane: int = 0) -> None:
        self._count = count = len(weights)
        heap = sorted((Fraction(weight), n) for n, weight in enumerate(weights) if weight)
        nodes = [(n, n, 1, 1) for n in range(count)]  # left, right, numerator, denominator
        while len(heap) > 1:  # as in a Huffman code, which keeps large sources near the root
            (first, left), (second, right) = heapq.heappop(heap), heapq.heappop(heap)
            part = (first / (first + second)).limit_denominator(1 << 30)
            heapq.heappush(heap, (first + second, len(nodes)))
            nodes.append((left, right, part.numerator, part.denominator))
        self._root = heap[0][1]
        self._left, self._right, self._above, self._below = np.array(nodes).T
        depths = np.zeros(len(nodes), int)
        for node in reversed(range(count, len(nodes))):
            depths[[self._left[node], self._right[node]]] = depths[node] + 1
        points = ((1 << 19) + lane * _STEPS[depths % len(_STEPS)]) % (1 << 20)
        self._rounding = self._below * points >> 20

    def at(self, positions: Rows) -> tuple[Rows, Rows]:
        """Each position's source, and how many positions that has had before."""
        nodes = np.full(len(positions), self._root)
        while (nodes >= self._count).any():
            before = self._to_left(nodes, positions)
            is_left = self._to_left(nodes, positions + 1) > before
            positions = np.where(is_left, before, positions - before)
            nodes = np.where(is_left, self._left[nodes], self._right[nodes])
        return nodes, positions

    def counts(self, position: int) -> Rows:
        """How many of the positions before this one each source has."""
        counts = np.zeros(len(self._left), np.int64)
        counts[self._root] = position
        for node in reversed(range(self._count, len(counts))):
            counts[self._left[node]] = left = self._to_left(node, counts[node])
            counts[self._right[node]] = counts[node] - left
        return counts[: self._count]

    def _to_left(self, nodes: Rows | int, positions: Rows) -> Rows:
        above, below = self._above[nodes], self._below[nodes]
        whole, rest = np.divmod(positions, below)  # or the product would overflow
        return np.asarray(whole * above + (rest * above + self._rounding[nodes]) // below)
