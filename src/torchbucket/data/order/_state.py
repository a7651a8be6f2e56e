"""Checking a saved position against what it is being loaded into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchbucket._errors import DataError
from torchbucket.data.order._order import ORDER_VERSION
from torchbucket.data.order._position_splits import was_redrawn


def describe_data(dataset: Any) -> dict[str, int]:
    """What a state notes of its data, beside the fingerprint."""
    return {"samples": len(dataset), "by_position": int(was_redrawn(dataset))}


def is_of_a_split_by_position(state: Mapping[str, Any]) -> bool:
    """If its data was split at all. States of version 0.1 do not say, and always were."""
    return bool(state.get("by_position", True))


def check_state(
    state: Mapping[str, Any], expected: Mapping[str, Any], counts: list[str], length: int = 0
) -> None:
    """Refuse a state that differs in any of `expected`, or whose `counts` are not counts.

    `length` is that of the dataset, for the message.
    """
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("this is not the state of a torchbucket loader or stream")
    if state["version"] != ORDER_VERSION:
        raise DataError(f"the state has version {state['version']!r}; upgrade torchbucket")
    for name, value in expected.items():
        if state.get(name) != value:
            what = f"{name}: {state.get(name)!r} then, {value!r} now"
            if name == "fingerprint":
                what = f"dataset: {_data_change(state.get('samples'), length)}"
            raise DataError(
                f"the state was saved with another {what}. Resuming would repeat some samples and "
                "skip others"
            )
    for name in counts:
        if type(state.get(name)) is not int or state[name] < 0:
            raise DataError(f"the state is damaged: {name} is {state.get(name)!r}")


def _data_change(saved_length: object, length: int) -> str:
    if type(saved_length) is int and saved_length != length:
        return f"it had {saved_length:,} samples, and has {length:,} now"
    return "its files, their sizes or their labels have changed"
