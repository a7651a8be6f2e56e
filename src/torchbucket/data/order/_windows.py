"""Windows: the stretches of a dataset that are fetched, held and shuffled as wholes."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from torchbucket.data._stacks import inner_datasets, offers

Rows = NDArray[np.int64]

# Stored positions depend on these, so no setting changes them.
OPEN_BYTES = 320 << 20  # of all open windows in a job
SPARE_BYTES = 32 << 20  # that a reader keeps of windows which it may want again
SMALLEST_WINDOW, LARGEST_WINDOW = 2 << 20, 64 << 20
_MOST_LANES, _FEWEST_FOR_MIXING = 512, 32
_DEEPEST = 8


class Windows(NamedTuple):
    """A strand is windows that can be read only one after another, such as a compressed file's.

    Attributes:
        ends: Where each window's samples end.
        are_first: Whether each begins a strand.
        lanes: How many strands can be open at once; a power of two.
        held_bytes: The memory that all of them would take.
        members: The samples in the order of the windows, if that is not their own.
    """

    ends: Rows
    are_first: NDArray[np.bool_]
    lanes: int
    held_bytes: int
    members: Rows | None = None

    def of_part(self, chosen: Rows) -> Windows:
        """Those of a dataset that has only the samples `chosen`, in that order."""
        if self.members is not None:
            chosen = np.argsort(self.members)[chosen]
        order = None if (chosen[1:] >= chosen[:-1]).all() else np.argsort(chosen, kind="stable")
        ends = (chosen if order is None else chosen[order]).searchsorted(self.ends)
        return self._replace(ends=ends, members=order)

    def strand_starts(self, most: int) -> Rows:
        """The first sample of each strand, or of every so many, to give at most `most`."""
        step = -(-int(np.count_nonzero(self.are_first)) // most)
        if self.are_first.all():
            return np.append(0, self.ends[step - 1 : -1 : step])
        return np.append(0, self.ends[np.flatnonzero(self.are_first)[step::step] - 1])

    def digest(self) -> str:
        value = 0
        for array in (np.ascontiguousarray(self.ends, "<i8"), np.ascontiguousarray(self.are_first)):
            value = zlib.crc32(array.data, value)
        return f"{value:08x}"


def power_of_two(most: float) -> int:
    """The largest that is at most `most`, and at least 1."""
    return 1 << max(1, int(most)).bit_length() - 1


def count_lanes(strand_sizes: Rows, held_bytes: float, *, are_long: bool) -> int:
    """`held_bytes` is the memory that an open strand takes. Long ones have several windows.

    About one strand for each lane is read twice in an epoch, where lanes are evened out. Of a long
    one that is only its start.
    """
    most = min(_MOST_LANES, OPEN_BYTES / max(held_bytes, 1))
    if are_long:
        most = min(most, 1.25 * strand_sizes.sum() / strand_sizes.max())
    else:
        most = min(most, max(_FEWEST_FOR_MIXING, len(strand_sizes) / 4))
    return power_of_two(most)


def window_bytes(lanes: int, held_bytes: float) -> int:
    """Few strands are mixed over more of their length."""
    return int(min(max(OPEN_BYTES / lanes / 1.5 - held_bytes, SMALLEST_WINDOW), LARGEST_WINDOW))


def windows_of(dataset: Any, depth: int = _DEEPEST) -> Windows | None:
    """None if its samples are fetched singly. A wrong guess about a wrapper costs only speed."""
    if offers(dataset, "_windows"):
        return dataset._windows()  # type: ignore[no-any-return]
    if not depth:
        return None
    if isinstance(dataset, ConcatDataset):
        return _joined(dataset.datasets, [windows_of(d, depth - 1) for d in dataset.datasets])
    if isinstance(dataset, Subset):
        whole = windows_of(dataset.dataset, depth - 1)
        return whole and whole.of_part(np.asarray(dataset.indices, np.int64) % whole.ends[-1])
    for inner in inner_datasets(dataset):
        if (found := windows_of(inner, depth - 1)) and len(inner) == len(dataset):
            return found
    return None


def _joined(parts: list[Any], found: list[Windows | None]) -> Windows | None:
    if not any(found):
        return None
    sizes = list(map(len, parts))
    starts = np.cumsum([0, *sizes])
    each = [
        windows or Windows(np.arange(1, size + 1), np.ones(size, bool), _MOST_LANES, 0)
        for windows, size in zip(found, sizes, strict=True)
    ]
    members = None
    if any(windows.members is not None for windows in each):
        own = [np.arange(n) if w.members is None else w.members for w, n in zip(each, sizes)]  # noqa: B905
        members = np.concatenate(own) + np.repeat(starts[:-1], sizes)
    ends = np.concatenate([w.ends + start for w, start in zip(each, starts, strict=False)])
    are_first = np.concatenate([windows.are_first for windows in each])
    # A small part with few strands must not keep a large one from being mixed.
    lanes = min(w.lanes * starts[-1] // max(1, n) for w, n in zip(each, sizes, strict=True))
    lanes = min(int(lanes), sum(windows.lanes for windows in filter(None, found)), _MOST_LANES)
    held_bytes = sum(windows.held_bytes for windows in each)
    return Windows(ends, are_first, power_of_two(lanes), held_bytes, members)
