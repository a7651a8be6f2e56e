"""Guessing which samples a wrapper without `prefetch` will read from the datasets in it.

The wrapper is never called to find out, since it may count, log or draw random numbers. Instead a
likely mapping is tried on one batch, and kept for as long as the downloads that it starts are
used. A wrong guess costs time and some requests, and never changes a sample.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchbucket.data._stacks import holds_objects, inner_datasets, offers

IndexMap = Callable[[int], Any]

_FREE_TRIES = 4
_ENTRIES_COMPARED = 64


class Guess:
    """How one wrapper's indices map to those of `dataset`, which it holds."""

    def __init__(self, dataset: Any, maps: list[IndexMap]) -> None:
        self.dataset, self._maps = dataset, maps
        self.is_confirmed = False
        self._failures = self._pause = 0

    def indices(self, outer: Iterable[int]) -> list[int]:
        """None at all while it pauses after failures."""
        if self._pause:
            self._pause -= 1
            return []
        index_map, size = self._maps[self._failures % len(self._maps)], len(self.dataset)
        with contextlib.suppress(LookupError, TypeError):
            return [i for i in map(operator.index, map(index_map, outer)) if 0 <= i < size]
        return []

    def judge(self, were_used: list[bool]) -> None:
        """Take the next mapping if most downloads were in vain. The pauses between tries grow."""
        self.is_confirmed = 2 * sum(were_used) > len(were_used)
        if not self.is_confirmed:
            self._failures += 1
            self._pause = (1 << self._failures) >> max(_FREE_TRIES + 1, len(self._maps))


def guesses_for(wrapper: Any) -> list[Guess]:
    ours = [inner for inner in inner_datasets(wrapper) if holds_objects(inner)]
    if not ours or not offers(wrapper, "__len__"):
        return []
    guesses, sizes = [], [len(inner) for inner in ours]
    for number, inner in enumerate(ours):
        maps = list(_likely_maps(wrapper, sizes[number]))
        if len(ours) > 1 and sum(sizes) == len(wrapper):  # one after the other
            maps.insert(0, (-sum(sizes[:number])).__add__)
        guesses.append(Guess(inner, maps))
    return guesses


def _likely_maps(wrapper: Any, size: int) -> Iterator[IndexMap]:
    """The likeliest first: the same index, a list of indices, repeats, and a slice."""
    length, values = len(wrapper), list(vars(wrapper).values())
    if length == size:
        yield int
    tables = [value for value in values if _is_table(value, length)]
    # Labels are whole numbers too, but they repeat more.
    tables.sort(key=lambda table: -len(set(map(int, table[:_ENTRIES_COMPARED]))))
    yield from (table.__getitem__ for table in tables)
    if length > size > 0:
        yield from (size.__rmod__, (length // size).__rfloordiv__)
    elif length != size:
        yield from (n.__add__ for n in values if type(n) is int and 0 < n <= size - length)
        yield int


def _is_table(value: Any, length: int) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape) == (length,) and "int" in str(value.dtype)
    is_list = isinstance(value, list | tuple | range) and len(value) == length
    return is_list and all(isinstance(n, int | np.integer) for n in value[:_ENTRIES_COMPARED])
