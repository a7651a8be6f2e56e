"""Fetching a batch concurrently under torch's own DataLoader.

Of a wrapper or a `ConcatDataset`, torch asks for one sample at a time, and has no hook that shows
the batch. So its fetcher is wrapped here. It works as before, but where a dataset holds one of
ours, the batch is announced first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import wraps
from numbers import Integral
from types import MethodType
from typing import Any

from torch.utils.data._utils.fetch import _MapDatasetFetcher

from torchbucket.data._stacks import holds_objects, offers, stack_of
from torchbucket.data.loading._read_ahead import ReadAhead

_is_hidden = ContextVar("getitems_is_hidden", default=False)
_plain_fetch: Callable[[Any, Any], Any] = _MapDatasetFetcher.fetch


class ReadTogether:
    """The `__getitems__` of our datasets.

    If a wrapper's `__getattr__` forwards it, torch takes it for the wrapper's own and silently
    skips the wrapper's transform. So it is hidden while such a wrapper is read.
    """

    def __get__(self, dataset: Any, owner: type | None = None) -> Callable[..., list[Any]]:
        if dataset is not None and _is_hidden.get():
            raise AttributeError("__getitems__")
        return read_together if dataset is None else MethodType(read_together, dataset)


def read_together(dataset: Any, indices: Sequence[int]) -> list[Any]:
    with ReadAhead.current().announce(dataset, indices):
        whole = dataset._read_batch(indices) if offers(dataset, "_read_batch") else None
        return whole or [dataset[index] for index in indices]


def forwards_getitems(dataset: Any) -> bool:
    for each in stack_of(dataset):
        if offers(each, "__getattr__") and not offers(each, "__getitems__"):
            with contextlib.suppress(Exception):  # a `__getattr__` may fail in any way
                if each.__getitems__.__func__ is read_together:
                    return True
    return False


@contextlib.contextmanager
def getitems_hidden(is_hidden: bool) -> Iterator[None]:
    token = _is_hidden.set(is_hidden)
    try:
        yield
    finally:
        _is_hidden.reset(token)


@wraps(_plain_fetch)
def _fetch(fetcher: Any, indices: Any) -> Any:
    if "_torchbucket" not in vars(fetcher):
        reader = ReadAhead() if fetcher.auto_collation and holds_objects(fetcher.dataset) else None
        fetcher._torchbucket = reader, forwards_getitems(fetcher.dataset)
    reader, forwards = fetcher._torchbucket
    if not (reader or forwards):
        return _plain_fetch(fetcher, indices)
    with contextlib.ExitStack() as stack:
        stack.enter_context(getitems_hidden(forwards))
        if reader and type(indices) is list and all(isinstance(i, Integral) for i in indices):
            stack.enter_context(reader.announce(fetcher.dataset, indices))
        return _plain_fetch(fetcher, indices)


_MapDatasetFetcher.fetch = _fetch  # type: ignore[method-assign]
