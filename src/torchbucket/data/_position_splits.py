"""Going on from a state that was saved with a split by position, as version 0.1 made them.

The script has by then split its data by name. The parts are therefore changed in place, all
together: the validation part must follow the training part, or it would hold trained samples.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchbucket._progress import say
from torchbucket.data._manifest import Manifest
from torchbucket.data._splits import rows_by_position


@dataclass
class Lineage:
    """What a part knows of its split.

    Attributes:
        by_position: Makes the manifest that the part has in a split by position.
        relatives: All parts of the same dataset, and the caches of those, oldest first. Each has a
            method `_redraw`.
    """

    by_position: Callable[[], Manifest]
    relatives: list[weakref.ref[Any]]


def note_lineage(whole: Any, parts: Sequence[Any], sizes: Sequence[float], seed: int) -> None:
    manifest = whole._manifest
    above: Lineage = whole._lineage or Lineage(lambda: manifest, [])

    def by_position(number: int) -> Manifest:
        parent = above.by_position()
        return parent.take(rows_by_position(len(parent), sizes, seed)[number])

    for number, part in enumerate(parts):
        part._lineage = Lineage(partial(by_position, number), above.relatives)
        above.relatives.append(weakref.ref(part))


def part_in(dataset: Any) -> Any:
    """The part of a split by name that `dataset` is, or wraps as a whole; else None."""
    for _ in range(16):  # a wrapper may well answer to any name
        own = getattr(dataset, "__dict__", {})
        if own.get("_lineage"):
            return dataset
        if "dataset" not in own or "indices" in own:
            break
        dataset = own["dataset"]
    return None


def fingerprint_by_position(dataset: Any) -> str | None:
    if (part := part_in(dataset)) is None:
        return None
    try:
        return str(part._with_manifest(part._lineage.by_position()).fingerprint())
    except ValueError:  # too few samples, so that no state can come from it
        return None


def redraw_by_position(dataset: Any) -> None:
    say("This run was started with a split by position, and goes on with it")
    relatives = [relative() for relative in part_in(dataset)._lineage.relatives]
    for relative in relatives:
        if relative is not None:
            relative._redraw()
