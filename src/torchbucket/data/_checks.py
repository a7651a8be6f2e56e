"""Checks of arguments that several kinds of dataset share."""

from __future__ import annotations

import operator

from torchbucket._errors import ConfigError


def checked_index(index: int, size: int) -> int:
    """From 0 up. A negative one counts from the end, as for a list."""
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"index {index} is outside a dataset of {size} samples")
    return index % size


def require_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise ConfigError(f"transform must be callable, not {type(transform).__name__}")
