"""Going on from a state that was saved with a split by position, as version 0.1 made them.

The script has by then split its data by name, so its parts are changed in place. That holds for
every part of the same files in this process, also for copies and for parts that are made later:
validation data that did not follow the training data would hold trained samples.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from torchbucket._errors import DataError
from torchbucket._util.progress import say
from torchbucket.data._stacks import offers
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._splits import rows_by_position

_DEEPEST = 8  # wrappers around a part

_lineages: weakref.WeakValueDictionary[str, Lineage] = weakref.WeakValueDictionary()
# Parts, and caches of them. Each has a method `_redraw`, and the oldest come first.
_followers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Lineage:
    """What a part of a split by name knows of that split. It stays behind in this process.

    Attributes:
        whole: The root and the fingerprint of what was first split.
        by_position: Makes the manifest that the part has in a split by position.
    """

    whole: tuple[str, str]
    by_position: Callable[[], Manifest]
    is_redrawn: bool = False
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def __reduce__(self) -> tuple[Any, ...]:
        _lineages[self.token] = self
        return _lineage_of, (self.token,)


def note_lineage(whole: Any, parts: Sequence[Any], sizes: Sequence[float], seed: int) -> None:
    manifest = whole._manifest
    above = whole._lineage or Lineage((manifest.root, manifest.fingerprint), lambda: manifest)

    def by_position(number: int) -> Manifest:
        parent = above.by_position()
        return parent.take(rows_by_position(len(parent), sizes, seed)[number])

    is_redrawn = any(
        p._lineage.is_redrawn for _, p in _following() if p._lineage.whole == above.whole
    )
    for number, part in enumerate(parts):
        part._lineage = Lineage(above.whole, partial(by_position, number))
        follow(part)
        if is_redrawn:
            part._redraw()


def follow(dataset: Any) -> None:
    """Have a part, or a cache that has one in it, take part in a later `redraw_by_position`."""
    if parts_in(dataset):
        _followers[id(dataset)] = dataset


def parts_in(dataset: Any) -> list[Any]:
    return [part for part, _ in _walk(dataset, _DEEPEST)]


def was_redrawn(dataset: Any) -> bool:
    return any(part._lineage.is_redrawn for part in parts_in(dataset))


def redraw_by_position(dataset: Any) -> None:
    """Do nothing if `dataset` has no part of a split by name in it.

    Raises:
        DataError: Something that holds a part has kept its length or its indices.
    """
    found = list(_walk(dataset, _DEEPEST))
    if all(part._lineage.is_redrawn for part, _ in found):
        return
    (part, is_whole), *others = found
    if is_whole and not others and get_worker_info() is None:
        for follower, its_part in _following():
            if its_part._lineage.whole == part._lineage.whole:
                follower._redraw()
        if len(dataset) == len(part):
            return say("This run was started with a split by position, and goes on with it")
    raise DataError(
        'this run was started with a split by position. To go on with it, pass by="position" to '
        "every split of its data"
    )


def _lineage_of(token: str) -> Lineage | None:
    return _lineages.get(token)


def _following() -> list[tuple[Any, Any]]:
    return [(each, part) for each in list(_followers.values()) for part in parts_in(each)[:1]]


def _walk(dataset: Any, depth: int) -> Iterator[tuple[Any, bool]]:
    """Each part, and whether `dataset` only passes its samples on."""
    own = getattr(dataset, "__dict__", {})
    if "_lineage" in own:
        if own["_lineage"]:
            yield dataset, True
        return
    is_selection = isinstance(dataset, Subset | ConcatDataset)
    for inner in dataset.datasets if isinstance(dataset, ConcatDataset) else own.values():
        if depth and offers(inner, "__getitem__") and offers(inner, "__len__"):
            for part, is_whole in _walk(inner, depth - 1):
                yield part, is_whole and not is_selection
