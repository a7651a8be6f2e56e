"""A state whose tensors are made but not yet read, and reading them, also into other tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchbucket._errors import ConfigError, DataError
from torchbucket._util.tensor_bytes import bytes_of, memory_of
from torchbucket._util.trees import tree_leaves
from torchbucket.checkpoint.layouts._sharded_states import is_sharded
from torchbucket.storage import Reader, Target, scatter


@dataclass(eq=False)
class Stored:
    """Bytes in a file, which are to go into `data`, and the tensors that are views of them."""

    start: int
    data: Tensor
    users: list[Tensor] = field(default_factory=list)


@dataclass
class Unread:
    """`check` says afterwards whether the bytes lay where they were expected; it needs `extra`."""

    state: Any
    stored: list[Stored]
    extra: list[Target] = field(default_factory=list)
    check: Callable[[], bool] = lambda: True

    def read(self, reader: Reader, into: Any = None) -> bool:
        """Fill the state's tensors, or in their place those of `into`, which becomes the state."""
        pairs = [] if into is None else list(matching_tensors(self.state, into, reader.uri))
        for stored, own in _direct_targets(self, pairs) if pairs else ():
            own.as_strided([0], [1]).zero_()  # so that autograd knows of the change
            stored.data = bytes_of(own)
            for user in stored.users:
                user.data = own.view(user.shape)
        scatter(reader, [*map(_target_of, self.stored), *self.extra])
        if not self.check():
            return False
        if into is not None:
            for saved, own in pairs:
                if own.layout is not torch.strided or _place(saved) != _place(own):
                    own.detach().copy_(saved)
            self.state = merged(self.state, into)
        return True


def fill(into: Any, state: Any, uri: str) -> Any:
    """From a state that has been read already."""
    for saved, own in list(matching_tensors(state, into, uri)):
        own.detach().copy_(saved)
    return merged(state, into)


def matching_tensors(
    saved: Any, own: Any, uri: str, path: str = "into"
) -> Iterator[tuple[Tensor, Tensor]]:
    """Raises DataError for a tensor of `own` that `saved` does not have."""
    if isinstance(own, Tensor):
        if (
            not isinstance(saved, Tensor)
            or saved.shape != own.shape
            or is_sharded(own)
            or own.is_meta
        ):
            found = f"one of shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else "none"
            kind = "sharded " * is_sharded(own) + "meta " * own.is_meta
            raise DataError(
                f"{path} is a {kind}tensor of shape {tuple(own.shape)}, and {uri} has {found} there"
            )
        yield saved, own
    elif hasattr(own, "state_dict"):
        raise ConfigError(f"{path} is a {type(own).__name__}; give its state_dict() instead")
    for key in _keys(own):
        yield from matching_tensors(_member(saved, key), own[key], uri, f"{path}[{key!r}]")


def merged(saved: Any, own: Any) -> Any:
    """`saved` with the tensors of `own`. The dicts and lists of `own` are changed to match it."""
    if isinstance(own, Tensor):
        return own
    kind = Mapping if isinstance(own, Mapping) else list | tuple
    if not (isinstance(own, kind) and isinstance(saved, kind)):
        return saved
    values = {key: merged(saved[key], _member(own, key)) for key in _keys(saved)}
    if isinstance(own, MutableMapping):
        own.clear()
        own.update(values)
        if hasattr(own, "_metadata"):  # the versions of a module's parts, which are the file's
            own._metadata = getattr(saved, "_metadata", None)
    elif isinstance(own, list) and isinstance(saved, list):
        own[:] = values.values()
    else:
        sequence: Any = type(saved) if type(saved) in (list, tuple) else tuple
        return values if isinstance(saved, Mapping) else sequence(values.values())
    return own


def _keys(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return range(len(value))
    return list(value) if isinstance(value, Mapping) else ()


def _member(value: Any, key: Any) -> Any:
    if isinstance(value, Mapping):
        return value.get(key)
    return value[key] if isinstance(key, int) and key in _keys(value) else None


def _direct_targets(
    unread: Unread, pairs: list[tuple[Tensor, Tensor]]
) -> Iterator[tuple[Stored, Tensor]]:
    """Bytes go straight into a tensor if all their uses are that one, and no others go there."""
    unpaired = Counter(map(id, tree_leaves(unread.state)))
    unpaired.subtract(id(saved) for saved, _ in pairs)
    targets = {id(saved): own for saved, own in pairs}
    shared = _overlapping(pairs, unread.stored)
    for stored in unread.stored:
        places = [targets[id(user)] for user in stored.users if id(user) in targets]
        if not places or len(places) < len(stored.users) or id(stored) in shared:
            continue
        if all(
            not unpaired[id(user)]
            and _can_hold(own, user, stored)
            and _place(own) == _place(places[0])
            for user, own in zip(stored.users, places, strict=True)
        ):
            yield stored, places[0].detach()


def _can_hold(own: Tensor, saved: Tensor, stored: Stored) -> bool:
    if own.device.type not in ("cpu", "cuda") or own.layout is not torch.strided:
        return False
    is_whole = saved.is_contiguous() and saved.numel() * saved.element_size() == len(stored.data)
    is_alike = own.is_contiguous() and own.dtype == saved.dtype
    return is_whole and is_alike and not (own.is_conj() or own.is_neg())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.is_contiguous(), tensor.is_conj()


def _overlapping(pairs: list[tuple[Tensor, Tensor]], stored: list[Stored]) -> set[int]:
    """The ids of those that go to memory which another's bytes go to as well."""
    sources, spans = {id(user): id(each) for each in stored for user in each.users}, []
    for saved, own in pairs:
        if own.layout is torch.strided and own.numel():
            last = sum(
                (size - 1) * step for size, step in zip(own.shape, own.stride(), strict=True)
            )
            start = own.data_ptr()
            spans.append((start, start + (last + 1) * own.element_size(), sources[id(saved)]))
    found, group, end = set[int](), set[int](), 0
    for start, stop, source in sorted(spans):
        group, end = group | {source} if start < end else {source}, max(end, stop)
        found |= group if len(group) > 1 else set()
    return found


def _target_of(stored: Stored) -> Target:
    data = stored.data
    into: Any = memory_of(data) if data.device.type == "cpu" else partial(_copy_in, data)
    return Target(stored.start, stored.start + len(data) * (not data.is_meta), into)


def _copy_in(data: Tensor, at: int, piece: memoryview) -> None:
    data[at : at + len(piece)].copy_(torch.frombuffer(piece, dtype=torch.uint8))
