"""Checking a saved position against what it is being loaded into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchbucket._errors import DataError
from torchbucket.data._order import ORDER_VERSION


def check_state(state: Mapping[str, Any], expected: Mapping[str, Any], counts: list[str]) -> None:
    """Refuse a state that differs in any of `expected`, or whose `counts` are not counts."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("this is not the state of a torchbucket loader or stream")
    if state["version"] != ORDER_VERSION:
        raise DataError(f"the state has version {state['version']!r}; upgrade torchbucket")
    for name, value in expected.items():
        if state.get(name) != value:
            what = "dataset (fingerprint)" if name == "fingerprint" else name
            raise DataError(
                f"the state was saved with another {what}: {state.get(name)!r} then, {value!r} "
                "now. Resuming would repeat some samples and skip others"
            )
    for name in counts:
        if type(state.get(name)) is not int or state[name] < 0:
            raise DataError(f"the state is damaged: {name} is {state.get(name)!r}")
