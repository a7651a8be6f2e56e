"""Which failures are a sample's own, and keeping count of them against the user's limit."""

from __future__ import annotations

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
from torchbucket.storage import Reader

# Faults of the sample itself. A store that is away would make the result depend on the moment.
BAD_SAMPLE = (SampleError, NotFoundError, ChangedError, DataError)


def sample_failure(error: Exception, name: str, sample: Any = None) -> BaseException:
    """Return what to raise after reading or transforming a sample has failed with `error`.

    Decoders and transforms often wrap a store's failure in an error of their own. It is found in
    the chain of causes, or else in the files of `sample`, which remember it.
    """
    files = sample.values() if isinstance(sample, dict) else [sample]
    suspects: list[Any] = [error, *(f._failure for f in files if isinstance(f, Reader))]
    for suspect in suspects:
        if isinstance(suspect, StoreError) and not isinstance(suspect, BAD_SAMPLE):
            return suspect
        if isinstance(suspect, BaseException):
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
