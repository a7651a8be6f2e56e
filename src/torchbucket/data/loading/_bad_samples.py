"""Which failures are a sample's own, and keeping count of them against the user's limit."""

from __future__ import annotations

import threading
import warnings
from typing import Any

from torchbucket._errors import (
    ChangedError,
    DataError,
    Error,
    NotFoundError,
    SampleError,
    StoreError,
)

# Faults of the sample itself. A store that is away would make the result depend on the moment.
BAD_SAMPLE = (SampleError, NotFoundError, ChangedError, DataError)


class _Noted(threading.local):
    """The last failure of a read of one of our items, which its reader may have swallowed."""

    failure: StoreError | None = None


noted = _Noted()


def sample_failure(
    error: Exception, name: str, handled: BaseException | None, swallowed: Exception | None = None
) -> BaseException:
    """Return what to raise after reading or transforming a sample has failed with `error`.

    Decoders and transforms often wrap a store's failure in an error of their own, so it is looked
    for among the causes. `handled`, which a caller of ours was handling already, is no cause.
    """
    suspects: list[Any] = [error, swallowed]
    for suspect in suspects:
        if suspect is None or suspect is handled:
            continue
        if isinstance(suspect, StoreError) and not isinstance(suspect, BAD_SAMPLE):
            return suspect
        inner = suspect.__cause__, suspect.__context__, *getattr(suspect, "exceptions", ())
        suspects += [each for each in inner if not any(each is known for known in suspects)]
    if isinstance(error, Error | MemoryError):
        return error
    failure = SampleError(f"{name}: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


def report_bad_samples(reasons: list[str], earlier: int, limit: int) -> int:
    """Warn of each, or raise at the first beyond the limit. Returns the new count."""
    for count, reason in enumerate(reasons, start=earlier + 1):
        if count > limit:
            raise SampleError(f"more than max_bad_samples={limit} in one epoch; the last: {reason}")
        warnings.warn(f"replaced a bad sample: {reason}", stacklevel=3)
    return earlier + len(reasons)
