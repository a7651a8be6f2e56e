"""Dividing samples into parts, such as for training and validation.

A sample's part follows from its name and the seed alone. Each name is hashed to a number from 0 to
1; with the fractions 0.9 and 0.1, those below 0.9 are in the first part. So no sample moves when
others come or go. Stored runs depend on these hashes; the tests pin them.
"""

from __future__ import annotations

import hashlib
import math
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket.data.order._permutation import permute
from torchbucket.data.order._windows import Rows
from torchbucket.storage import Uri

Digests = NDArray[np.uint64]
Draws = NDArray[np.float64]

_SPLIT_EPOCH = -1  # so that a split by position is unrelated to any epoch's shuffle


def name_digests(names: Iterable[str], prefix: str = "") -> Digests:
    """64 bits for each name. A Mac's way of storing accents makes no difference."""
    texts = (unicodedata.normalize("NFC", prefix + name) for name in names)
    hashes = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8) for text in texts)
    return np.fromiter((int.from_bytes(each.digest(), "little") for each in hashes), np.uint64)


def draws_of(names: Iterable[str], seed: int) -> Draws:
    """For each name, a number from 0 up to but not including 1."""
    return np.asarray((name_digests(names, f"{int(seed)} ") >> np.uint64(11)) / (1 << 53))


def rows_by_name(names: Iterable[str], sizes: Sequence[float], seed: int) -> list[Rows]:
    """`sizes` are fractions, which are met approximately, or counts, which are met exactly."""
    return _cut_at(draws_of(names, seed), sizes)


def rows_in_groups(
    names: Sequence[str],
    strata: Sequence[str] | None,
    sizes: Sequence[float],
    seed: int,
    *,
    are_groups: bool,
) -> list[Rows]:
    """Samples of one name stay together."""
    are_counts = _are_counts(sizes, len(names))
    if are_counts and are_groups:
        raise ConfigError("groups cannot be divided into exact counts; give fractions")
    shares = np.asarray(sizes) / sum(sizes)
    draws = draws_of(names, seed) if strata is None else even_draws(names, strata, shares, seed)
    return _cut_at(draws, sizes)


def even_draws(
    names: Sequence[str], strata: Sequence[str], shares: Sequence[float] | Draws, seed: int
) -> Draws:
    """Draws that are spread evenly within each stratum, in the order of the ordinary ones.

    The 4 samples of a stratum get, say, 0.1, 0.35, 0.6 and 0.85. Where they start is drawn for each
    stratum, so that many small ones are not all rounded the same way. Samples of one name count
    as one large sample of their commonest stratum. Every stratum is in the largest of the `shares`.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, stratum in zip(names, strata, strict=True):
        counts[name][stratum] += 1
    members: dict[str, list[str]] = defaultdict(list)
    for name, own in counts.items():
        members[max(sorted(own), key=own.__getitem__)].append(name)
    largest = int(np.argmax(shares))
    high = float(np.cumsum(shares)[largest])
    low, draw_of = high - shares[largest], dict[str, float]()
    for own_names, start in zip(members.values(), draws_of(members, seed), strict=True):
        ordered = [own_names[at] for at in np.argsort(draws_of(own_names, seed), kind="stable")]
        weights = np.array([counts[name].total() for name in ordered])
        draws = (np.cumsum(weights) - (1 - start) * weights) / weights.sum()
        if not ((low <= draws) & (draws < high)).any():
            draws[np.abs(draws - (low + high) / 2).argmin()] = (low + high) / 2
        draw_of.update(zip(ordered, draws.tolist(), strict=True))
    return np.array([draw_of[name] for name in names])


def rows_by_position(length: int, sizes: Sequence[float], seed: int) -> list[Rows]:
    """Fractions are met to a sample, but one sample more redraws all parts."""
    ends = np.cumsum(sizes[:-1]) * (1 if _are_counts(sizes, length) else length)
    return _cut(permute(np.arange(length), length, seed, _SPLIT_EPOCH), np.rint(ends), sizes)


def folders_below(uris: Iterable[Uri], root: str) -> str:
    """The part of `root` that lies below what the user named.

    A manifest's root is the deepest folder with all of its files, so one new file can change it.
    Names start from what the user named instead: for "d/t.csv" and the root "d/img/", at "img/".
    """
    named = [f"{storage.parse_uri(uri)}/" for uri in uris]
    shared = os.path.commonprefix([root, *named])  # noqa: RUF071 - cut at "/" below
    return root[shared.rfind("/") + 1 :]


def _are_counts(sizes: Sequence[float], length: int) -> bool:
    if not all(isinstance(size, Real) for size in sizes):
        raise ConfigError("give each fraction as an argument of its own, as in split(0.9, 0.1)")
    are_counts = len(sizes) > 1 and all(isinstance(size, Integral) for size in sizes)
    adds_up = sum(sizes) == length if are_counts else math.isclose(sum(sizes), 1)
    if not adds_up or min(sizes) <= 0:
        raise ConfigError(
            f"expected positive fractions that add up to 1, or counts that add up to {length}, not "
            f"{tuple(sizes)}"
        )
    return are_counts


def _cut_at(draws: Draws, sizes: Sequence[float]) -> list[Rows]:
    order = np.argsort(draws, kind="stable")
    if _are_counts(sizes, len(draws)):
        return _cut(order, np.cumsum(sizes[:-1]), sizes)
    return _cut(order, np.searchsorted(draws[order], np.cumsum(sizes[:-1])), sizes)


def _cut(order: Rows, ends: NDArray[np.generic], sizes: Sequence[float]) -> list[Rows]:
    parts = np.split(order, ends.astype(int))
    if not all(map(len, parts)):
        raise ConfigError(
            f"splitting {len(order):,} samples by {tuple(sizes)} leaves a part empty. Give counts "
            "for exact sizes, or another seed"
        )
    return [np.sort(part) for part in parts]
