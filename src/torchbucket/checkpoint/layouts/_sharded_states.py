"""States with DTensors in them: telling them from others, and readying their dicts for torch."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor

from torchbucket._errors import ConfigError
from torchbucket._util.trees import tree_leaves

_MARK = "torchbucket.whole"


class ShardsLike(NamedTuple):
    """The Executor's `into`, for a state whose keys, like an optimizer's, are not known beforehand.

    A saved tensor whose path starts with one of these, and which has that DTensor's shape, is
    loaded as shards like it. All else is loaded whole, but for what is under the key `skip`.
    """

    tensors: Mapping[tuple[str, str], Tensor]
    skip: str = ""


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def has_shards(state: Any) -> bool:
    return any(map(is_sharded, tree_leaves(state)))


def wrap_dicts(state: Any, path: str = "state") -> Any:
    """torch would drop an empty dict and make keys text, so wrap such dicts in place, in tuples."""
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
