"""Which objects under a folder are wanted."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable

from torchbucket._errors import ConfigError

Patterns = str | Iterable[str] | None

_JUNK = re.compile(r"/(?:\.|__MACOSX/|(?i:thumbs\.db|desktop\.ini)$)")
_GLOB_TOKEN = re.compile(r"(?<![^/])\*\*/|\*+|\[!?[^]*/]+]|.", re.DOTALL)
_CHOICE = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MOST_ALTERNATIVES = 1000


class Selection:
    """Shell patterns over keys relative to the folder. Case is ignored, and `*` crosses `/`."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None, hidden: bool = False):
        self._given = _listed(include), _listed(exclude), hidden
        self._include = _compile("include", self._given[0])
        self._exclude = _compile("exclude", self._given[1])
        self._hidden = hidden

    def __repr__(self) -> str:
        return f"Selection{self._given}"

    def accepts(self, key: str) -> bool:
        if not self._hidden and _JUNK.search(f"/{key}"):
            return False
        if self._include and not self._include.match(key):
            return False
        return not (self._exclude and self._exclude.match(key))


def is_folder_marker(key: str) -> bool:
    return not key or key.endswith(("/", "_$folder$"))


def alternatives(pattern: str) -> list[str]:
    """What a shell makes of each `{a,b}`."""
    pieces = _CHOICE.split(pattern)
    choices = [piece.split(",") if at % 2 else [piece] for at, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MOST_ALTERNATIVES:
        raise ConfigError(f"{pattern!r} has more than {_MOST_ALTERNATIVES:,} alternatives")
    return list(map("".join, itertools.product(*choices)))


def glob_expression(pattern: str, wildcards: str = "*?[") -> re.Pattern[str]:
    """For a whole path, as in a shell: `*` stays within a folder, and `**/` is any or none."""

    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] not in wildcards or token == "[":
            return re.escape(token)
        if token[0] == "[":
            inside = re.sub(r"[\\[&~|^]", r"\\\g<0>", token[1:-1])
            return f"[^/{inside[1:]}]" if inside[0] == "!" else f"[{inside}]"
        return {"**/": "(?:.*/)?", "?": "[^/]"}.get(token, "[^/]*")

    try:
        return re.compile(_GLOB_TOKEN.sub(translate, pattern) + r"\Z", re.DOTALL)
    except re.error as error:
        raise ConfigError(f"{pattern!r} is no pattern: {error.msg}") from None


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def _compile(name: str, patterns: list[str]) -> re.Pattern[str] | None:
    expressions: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise ConfigError(f"{name} takes patterns such as '*.jpg', not {pattern!r}")
        for choice in {pattern, *alternatives(pattern)}:  # a name may hold the braces itself
            choice = choice.removeprefix("./") + "*" * choice.endswith("/")
            # As in other tools, "**/" may also stand for no folder at all.
            expressions += map(fnmatch.translate, {choice, choice.replace("**/", "")})
    return re.compile("|".join(expressions), re.IGNORECASE) if expressions else None
