"""Walking nested dicts, lists, tuples and dataclasses, such as batches and states.

torch's own `tree_map` does not enter other mappings, such as a tokenizer's, or dataclasses.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def tree_map(function: Callable[[Any], Any], data: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Apply `function` to each leaf. Containers keep their types, where those can be made."""
    if is_leaf(data):
        return function(data)
    if isinstance(data, Mapping):
        found = {name: tree_map(function, value, is_leaf) for name, value in data.items()}
        with contextlib.suppress(TypeError):
            return type(data)(found)  # type: ignore[call-arg]
        return found
    if isinstance(data, list | tuple):
        values = [tree_map(function, value, is_leaf) for value in data]
        return type(data)(*values) if hasattr(data, "_fields") else type(data)(values)
    if is_dataclass(data) and not isinstance(data, type):
        data = copy.copy(data)
        for name in (field.name for field in fields(data)):
            object.__setattr__(data, name, tree_map(function, getattr(data, name), is_leaf))
    return data


def tree_leaves(data: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """All that is no mapping, list or tuple, or that `is_leaf` accepts."""
    if isinstance(data, Mapping | list | tuple) and not is_leaf(data):
        for value in data.values() if isinstance(data, Mapping) else data:
            yield from tree_leaves(value, is_leaf)
    else:
        yield data
