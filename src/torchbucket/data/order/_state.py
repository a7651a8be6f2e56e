"""The saved state of a loader or a stream. Its format is in docs/formats.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torchbucket._errors import DataError
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._position_splits import redraw_by_position, was_redrawn

VERSION = 1  # also stands for the permutation and the seeding


def make_state(
    cursor: Cursor, position_key: str, dataset: Any, identity: Mapping[str, Any]
) -> dict[str, Any]:
    """`identity` is what must be the same when it is loaded."""
    return {
        "version": VERSION,
        "epoch": cursor.epoch,
        position_key: cursor.position,
        "bad_samples": cursor.bad_samples,
        "samples": len(dataset),
        "by_position": int(was_redrawn(dataset)),
        **identity,
    }


def read_state(
    state: Mapping[str, Any],
    position_key: str,
    dataset: Any,
    identity_of: Callable[[int], Mapping[str, Any]],
) -> Cursor:
    """Refuse a state that is damaged, or that differs from the identity of its epoch."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("this is not the state of a torchbucket loader or stream")
    if state["version"] != VERSION:
        raise DataError(f"the state has version {state['version']!r}; upgrade torchbucket")
    keys = "epoch", position_key, "bad_samples"
    for key in keys:
        if type(state.get(key)) is not int or state[key] < 0:
            raise DataError(f"the state is damaged: {key} is {state.get(key)!r}")
    if state.get("by_position", True):  # version 0.1 does not say, and split in no other way
        redraw_by_position(dataset)
    for name, value in identity_of(state["epoch"]).items():
        if state.get(name) != value:
            what = f"{name}: {state.get(name)!r} then, {value!r} now"
            if name == "fingerprint":
                what = f"dataset: {_data_change(state.get('samples'), len(dataset))}"
            raise DataError(
                f"the state was saved with another {what}. Resuming would repeat some samples and "
                "skip others"
            )
    return Cursor(*(state[key] for key in keys))


def _data_change(saved_length: object, length: int) -> str:
    if type(saved_length) is int and saved_length != length:
        return f"it had {saved_length:,} samples, and has {length:,} now"
    return "its files, their sizes or their labels have changed"
