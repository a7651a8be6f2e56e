"""Which objects under a folder are wanted."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from torchbucket._errors import ConfigError

Patterns = str | Iterable[str] | None

_JUNK = re.compile(r"/(?:\.|__MACOSX/|(?i:thumbs\.db|desktop\.ini)$)")


class Selection:
    """Shell patterns over keys relative to the folder. Case is ignored, and `*` crosses `/`."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None, hidden: bool = False):
        self._include, self._exclude = _compile("include", include), _compile("exclude", exclude)
        self._hidden = hidden

    def __repr__(self) -> str:
        patterns = [each and each.pattern for each in (self._include, self._exclude)]
        return f"Selection({patterns}, hidden={self._hidden})"

    def accepts(self, key: str) -> bool:
        if not self._hidden and _JUNK.search(f"/{key}"):
            return False
        if self._include and not self._include.match(key):
            return False
        return not (self._exclude and self._exclude.match(key))


def is_folder_marker(key: str) -> bool:
    return not key or key.endswith(("/", "_$folder$"))


def _compile(name: str, patterns: Patterns) -> re.Pattern[str] | None:
    expressions: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        if not isinstance(pattern, str) or not pattern:
            raise ConfigError(f"{name} takes patterns such as '*.jpg', not {pattern!r}")
        pattern = pattern.removeprefix("./") + "*" * pattern.endswith("/")
        # As in other tools, "**/" may also stand for no folder at all.
        expressions += map(fnmatch.translate, sorted({pattern, pattern.replace("**/", "")}))
    return re.compile("|".join(expressions), re.IGNORECASE) if expressions else None
