"""Which of a run's scores are shown in a one-line summary."""

from __future__ import annotations

from collections.abc import Mapping

OF_EACH_CLASS = ("precision", "recall")


def headline(scores: Mapping[str, float]) -> dict[str, float]:
    """Without those of single classes, such as "flowers/recall/daisy"."""
    parts = ((name, name.removeprefix("test/").split("/", 2)) for name in scores)
    return {
        name: scores[name] for name, own in parts if own[2:] == [] or own[1] not in OF_EACH_CLASS
    }
