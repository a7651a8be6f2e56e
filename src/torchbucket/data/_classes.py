"""The names of classes: numbering, comparing and joining them."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

from torchbucket._errors import ConfigError


def label_table(found: Sequence[str], classes: Sequence[str], place: str) -> list[int | None]:
    """The index in `classes` of each of `found`, followed by None for a manifest's -1."""
    label_of = {name: label for label, name in enumerate(classes)}
    if len(label_of) != len(classes):
        raise ConfigError("classes names a class twice")
    if unknown := [name for name in found if name not in label_of]:
        known = {_folded(str(name)): name for name in classes}
        for name in unknown:
            if _folded(name) in known:
                raise ConfigError(
                    f"{place} has the class {name!r} where {known[_folded(name)]!r} is expected. "
                    "They differ only in case or spaces; spell them alike"
                )
        raise ConfigError(
            f"{place} has classes that are not among those given: {unknown[:10]}. Add them to "
            "classes, or exclude them"
        )
    return [*(label_of[name] for name in found), None]


def look_alikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in case or spaces. Single letters may, as in handwriting."""
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(_folded(name), name)
        if other != name and len(other + name) > 2:
            return other, name
    return None


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
