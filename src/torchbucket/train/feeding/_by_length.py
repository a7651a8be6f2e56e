"""Shuffled batches of samples of about one length, so that little of a batch is padding.

Saved positions depend on this order; the tests pin it.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from torchbucket._util.seeds import derive
from torchbucket.data import permute

_POOL = 32  # batches that are sorted together; more would give the same batches every epoch


def batches_by_length(
    lengths: NDArray[np.int64], batch_size: int, drop_last: bool, seed: int, epoch: int
) -> list[NDArray[np.int64]]:
    """A short batch comes last, so that every batch starts at a multiple of `batch_size`."""
    count = len(lengths) // batch_size
    order = permute(np.arange(len(lengths)), len(lengths), seed, epoch)
    whole, rest = np.split(order, [count * batch_size])
    pools = np.arange(len(whole)) // (_POOL * batch_size)
    batches = whole[np.lexsort((lengths[whole], pools))].reshape(count, batch_size)
    shuffled = list(batches[permute(np.arange(count), count, derive(seed), epoch)])
    return shuffled if drop_last or not len(rest) else [*shuffled, rest]
