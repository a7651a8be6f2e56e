"""Keeping count of replaced samples against the user's limit."""

from __future__ import annotations

import warnings

from torchbucket._errors import SampleError


def report_bad_samples(reasons: list[str], earlier: int, limit: int) -> int:
    """Warn of each, or raise at the first beyond the limit. Returns the new count."""
    for count, reason in enumerate(reasons, start=earlier + 1):
        if count > limit:
            raise SampleError(f"more than max_bad_samples={limit} in one epoch; the last: {reason}")
        warnings.warn(f"replaced a bad sample: {reason}", stacklevel=3)
    return earlier + len(reasons)
