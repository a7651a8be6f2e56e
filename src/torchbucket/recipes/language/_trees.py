"""Dependency trees as lists of heads. Words count from 1, and 0 is the root's head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def word_in_cycle(heads: Sequence[int]) -> int | None:
    reached_from = [0] * (len(heads) + 1)
    for start in range(1, len(heads) + 1):
        word = start
        while word and not reached_from[word]:
            reached_from[word], word = start, heads[word - 1]
        if word and reached_from[word] == start:
            return word
    return None


def best_tree(scores: NDArray[Any]) -> list[int]:
    """The tree with one root and the highest sum. `scores` has a row a word and a column a head."""
    scores = np.nan_to_num(scores.astype(np.float32)).astype(np.float64)
    np.fill_diagonal(scores[:, 1:], -np.inf)
    heads: list[int] = scores.argmax(1).tolist()
    if heads.count(0) == 1 and word_in_cycle(heads) is None:
        return heads
    return _chu_liu_edmonds(scores)


def _chu_liu_edmonds(scores: NDArray[np.float64]) -> list[int]:
    """In quadratic time and without recursion, since a sentence may have thousands of words.

    A node is a word (here from 0) or a contracted cycle. Arcs from the root are considered only
    when one node is left, which is what leaves one root (Gabow and Tarjan, 1984).
    """
    size, columns = len(scores), np.arange(len(scores) + 1)
    # For each node and head: the best arc's score, and the word at which it enters the node.
    gains = dict(enumerate(scores))
    entries = {word: np.full(size + 1, word) for word in range(size)}
    chosen: dict[int, tuple[int, int]] = {}
    cycles: dict[int, list[int]] = {}
    inside: dict[int, int] = {}
    node_of, path = np.arange(size), [0]
    while len(outside := np.flatnonzero(node_of != path[-1]) + 1):
        node = path[-1]
        head = int(outside[gains[node][outside].argmax()])
        chosen[node] = int(entries[node][head]), head
        gains[node] = gains[node] - gains[node][head]
        if (above := int(node_of[head - 1])) not in path:
            path.append(above)
            continue
        new, first = size + len(cycles), path.index(above)
        cycle = cycles[new] = path[first:]
        path[first:] = [new]
        stacked = np.stack([gains.pop(part) for part in cycle])
        gains[new] = stacked.max(0)
        entries[new] = np.stack([entries.pop(part) for part in cycle])[stacked.argmax(0), columns]
        inside |= dict.fromkeys(cycle, new)
        node_of[np.isin(node_of, cycle)] = new

    chosen[path[0]] = int(entries[path[0]][0]), 0
    heads, waiting = [0] * size, [path[0]]
    while waiting:
        node = waiting.pop()
        part, head = chosen[node]
        heads[part] = head
        while part != node:  # each cycle on the way opens here; its other members keep their arcs
            waiting += [other for other in cycles[inside[part]] if other != part]
            part = inside[part]
    return heads
