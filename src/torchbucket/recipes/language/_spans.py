"""Spans, and the tags that spell them. Any scheme is read; ours is BIOES."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_POSITIONS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


class Span(NamedTuple):
    start: int
    end: int  # exclusive
    label: str = ""


def is_span_tag(tag: str) -> bool:
    return tag == "O" or (tag[0] in _POSITIONS and (len(tag) == 1 or tag[1] in "-_"))


def spans_of(tags: Sequence[str]) -> list[Span]:
    """As conlleval reads them: a tag that cannot go on with a span begins one."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        position, label = _POSITIONS.get(tag[0]), tag[2:]
        if is_open and position in ("I", "E") and spans[-1].label == label:
            spans[-1] = Span(spans[-1].start, index + 1, label)
        elif position:
            spans.append(Span(index, index + 1, label))
        is_open = position in ("B", "I")
    return spans


def tags_of(spans: Iterable[Span], length: int) -> list[str]:
    tags = ["O"] * length
    for start, end, label in spans:
        positions = "S" if end - start == 1 else f"B{'I' * (end - start - 2)}E"
        tags[start:end] = [_tag(position, label) for position in positions]
    return tags


def all_tags(labels: Iterable[str]) -> list[str]:
    return [_tag(position, label) for label in sorted(labels) for position in "BIES"]


def best_tags(scores: NDArray[Any], lengths: Sequence[int], tags: Sequence[str]) -> list[list[int]]:
    """The best well-formed sequence for each sentence, by Viterbi's algorithm.

    Args:
        scores: Of shape (sentences, tokens, tags), padded at the end.
    """
    continues = np.array([tag[0] in "IE" for tag in tags])
    is_open = np.array([tag[0] in "BI" for tag in tags])
    labels = np.array([tag[2:] for tag in tags])
    may_follow = np.where(is_open[:, None], continues & (labels[:, None] == labels), ~continues)
    moves = np.where(may_follow, 0, -np.inf)
    totals = np.nan_to_num(scores.astype(np.float32)).astype(np.float64)
    totals[:, 0, continues] = -np.inf
    before = np.zeros(scores.shape, np.int64)
    for index in range(1, scores.shape[1]):
        paths = totals[:, index - 1, :, None] + moves
        before[:, index] = paths.argmax(1)
        totals[:, index] += paths.max(1)
    found = []
    for row, length in enumerate(lengths):
        path = [int(np.where(is_open, -np.inf, totals[row, length - 1]).argmax())]
        for choices in before[row, length - 1 : 0 : -1].tolist():
            path.append(choices[path[-1]])
        found.append(path[::-1])
    return found


def _tag(position: str, label: str) -> str:
    return f"{position}-{label}" if label else position
