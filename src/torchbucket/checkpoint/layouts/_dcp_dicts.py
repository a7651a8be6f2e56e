"""Dicts that a sharded save keeps whole. torch would drop an empty one, and make keys text."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket.checkpoint._snapshot import has_shards

_MARK = "torchbucket.whole"


def wrap_dicts(state: Any, path: str = "state") -> Any:
    """Put each such dict into a tuple, which torch pickles as it is. This changes `state`."""
    if isinstance(state, Mapping) and not (state and all(isinstance(key, str) for key in state)):
        if has_shards(state):
            raise ConfigError(
                f"{path} holds shards under keys that are not text. For an optimizer, use "
                "torch.distributed.checkpoint.state_dict.get_state_dict"
            )
        return _MARK, state
    for key in _keys(state):
        state[key] = wrap_dicts(state[key], f"{path}[{key!r}]")
    return state


def unwrap_dicts(state: Any) -> Any:
    if type(state) is tuple and state and isinstance(state[0], str) and state[0] == _MARK:
        return state[1]
    for key in _keys(state):
        state[key] = unwrap_dicts(state[key])
    return state


def _keys(state: Any) -> list[Any]:
    if isinstance(state, MutableMapping):
        return list(state)
    return list(range(len(state))) if isinstance(state, list) else []
