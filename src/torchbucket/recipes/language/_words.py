"""Raw text as characters, or as words where spaces separate those."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

_CLITIC = re.compile(r"n?['’]\w+")
_LONGEST_CLITIC = 4


def characters(text: str, with_spaces: bool = False) -> list[str]:
    """`with_spaces` keeps the plain ones, for a model that was trained on them as tokens."""
    return [c for c in text.strip() if not c.isspace() or (with_spaces and c == " ")]


def offsets(text: str, tokens: Sequence[str]) -> list[tuple[int, int]]:
    """Where each token starts and ends in the text that it came from."""
    found, end = [], 0
    for token in tokens:
        start = text.index(token, end)
        found.append((start, end := start + len(token)))
    return found


def punctuated(words: Iterable[str]) -> list[str]:
    """Those words that `split_words` would get wrong unless told, such as "Mr." and "n't"."""
    forms = {word.lower() for word in words}
    return sorted(form for form in forms if _CLITIC.fullmatch(form) or _peel(form, ()) != [form])


def split_words(text: str, known: Collection[str]) -> list[str]:
    """Split at spaces, and around punctuation except inside `known` words."""
    return [word for chunk in text.split() for word in _peel(chunk, known)]


def _peel(chunk: str, known: Collection[str]) -> list[str]:
    start, end = 0, len(chunk)
    while start < end and chunk[start:end].lower() not in known:
        if _is_punctuation(chunk[end - 1]) and not _opens(chunk[start]):
            end -= 1
        elif _is_punctuation(chunk[start]):
            start += 1
        else:
            break
    middle = [chunk[start:end]]
    for cut in range(max(start + 1, end - _LONGEST_CLITIC), end):
        if _CLITIC.fullmatch(ending := chunk[cut:end].lower()) and ending in known:
            middle = [chunk[start:cut], chunk[cut:end]]
            break
    return [*_runs(chunk[:start]), *filter(None, middle), *_runs(chunk[end:])]


def _runs(marks: str) -> list[str]:
    return ["".join(run) for _, run in groupby(marks)]


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith(("P", "Sc"))


def _opens(character: str) -> bool:
    return character == '"' or unicodedata.category(character) in ("Ps", "Pi")
