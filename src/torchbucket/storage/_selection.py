"""Which objects under a folder are wanted."""

from __future__ import annotations

import fnmatch
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Sequence

from torchbucket._errors import ConfigError

Patterns = str | Iterable[str] | None

_JUNK = re.compile(r"/(?:\.|__MACOSX/|(?i:thumbs\.db|desktop\.ini)$)")
_GLOB_TOKEN = re.compile(r"(?<![^/])\*\*/|\*+|\[!?[^]*/]+]|.", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[]")
_OPEN_ENDED = re.compile(r".*(\*[^/]*\.[^/]+|[/*])")  # such as "a/*.jpg" or "a/"
_CHOICE = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MOST_ALTERNATIVES = 1000


class Selection:
    """Shell patterns over keys relative to the folder. Case is ignored, and `*` crosses `/`.

    A pattern that matches a folder takes all that is in it, and one that is a key as it stands
    takes that key, even if it has brackets. An `include` that ends in a wildcard name, such as
    "*.jpg", is for files only.
    """

    def __init__(self, include: Patterns = None, exclude: Patterns = None, hidden: bool = False):
        self._given = _listed("include", include), _listed("exclude", exclude), hidden
        self._include = _Patterns(self._given[0], is_exclude=False)
        self._exclude = _Patterns(self._given[1], is_exclude=True)
        self._hidden = hidden

    def __repr__(self) -> str:
        """Stored indexes are found by this. It marks patterns that version 0.1 read otherwise."""
        is_plain = all(map(_OPEN_ENDED.fullmatch, self._given[0] + self._given[1]))
        return f"Selection{'' if is_plain else 2}{self._given}"

    def accepts(self, key: str, *folders: str) -> bool:
        """`folders` are the folder's own key and URI, with which a pattern may start."""
        if not self._hidden and _JUNK.search(f"/{key}"):
            return False
        if self._exclude and self._exclude.match(key, folders):
            return False
        return not self._include or self._include.match(key, folders)

    @property
    def unmatched(self) -> list[str]:
        """The patterns of `exclude` that start at the folder, and have not matched so far."""
        return [p for p in self._given[1] if p not in self._exclude.used and p[0] != "*"]

    def require_effect(self, accepted: Iterable[str], place: str) -> None:
        """Call this once all keys were offered, with those that were accepted.

        Raises:
            ConfigError: An `exclude` has left nothing out, but would have at another depth.
        """
        folder = place.rstrip("/").rpartition("/")[2].lower()
        for pattern in (
            self.unmatched if place.startswith("/") else ()
        ):  # a relative path, not a key
            above, _, below = f"/{pattern.lower()}".partition(f"/{folder}/")
            meant = pattern[len(pattern) - len(below) :]
            is_own = place.lower().endswith(f"{above.removeprefix('/.')}/{folder}/")
            if below and is_own and not os.path.isabs(pattern):
                raise ConfigError(
                    f"exclude={pattern!r} matches nothing in {place}, since patterns start inside "
                    f"that folder; write {meant!r}"
                )
        deeper = _Patterns(self.unmatched, is_exclude=True)
        for key in accepted if deeper else ():
            for slash in re.finditer("/", key):
                if deeper.match(key[slash.end() :], ()):
                    pattern = min(deeper.used)
                    raise ConfigError(
                        f"exclude={pattern!r} matches nothing in {place}, since patterns start at "
                        f"that folder. To leave out {key!r} and its like, write '**/{pattern}'"
                    )

    def warn_of_unknown_names(self, place: str) -> None:
        if names := [pattern for pattern in self.unmatched if not _WILDCARD.search(pattern)]:
            warnings.warn(f"{place} has nothing to exclude by the names {names[:5]}", stacklevel=2)


class _Patterns:
    """`used` gathers those that have matched. Plain names are looked up, so many cost no more."""

    def __init__(self, patterns: list[str], *, is_exclude: bool) -> None:
        self.used: set[str] = set()
        self._names: dict[str, set[str]] = {}
        self._expressions: dict[str, re.Pattern[str]] = {}
        self._has_names = self._has_whole_keys = False
        for pattern in patterns:
            expressions = []
            # As it stands too, since a name may hold braces or a backslash, or be a whole path.
            plain = pattern.replace("\\", "/").lstrip("/") or pattern
            for choice in {pattern, *alternatives(pattern), *alternatives(plain)}:
                choice = choice.removeprefix("./")
                self._names.setdefault(choice.lower().rstrip("/"), set()).add(pattern)
                self._has_names |= "*" not in choice
                self._has_whole_keys |= "/" in choice.rstrip("/") and choice[0] != "*"
                if _WILDCARD.search(choice):
                    expressions += _expressions_of(choice, is_exclude)
            if expressions:
                self._expressions[pattern] = re.compile("|".join(expressions), re.IGNORECASE)
        self._any = re.compile(
            "|".join(each.pattern for each in self._expressions.values()) or "(?!)", re.IGNORECASE
        )

    def __bool__(self) -> bool:
        return bool(self._names)

    def match(self, key: str, folders: Sequence[str]) -> bool:
        if not (self._has_names or self._has_whole_keys or len(self._expressions) > 1):
            is_match = bool(self._any.match(key))  # the usual case, and a listing's inner loop
            if is_match and not self.used:
                self.used.update(self._expressions)
            return is_match
        found: set[str] = set()
        for folder in ("", *folders) if self._has_whole_keys else ("",):
            whole = folder + key
            if self._any.match(whole):
                # By its start, so that "*/cat/*" does not match a folder above ours.
                matching = (p for p, e in self._expressions.items() if e.match(whole))
                found.update(p for p in matching if p.lower().startswith(folder.lower()))
            name, above = whole.lower(), len(folder.lower())
            while len(name) > above:
                found.update(self._names.get(name, ()))
                name = name.rpartition("/")[0]
        self.used |= found
        return bool(found)


def _expressions_of(pattern: str, is_exclude: bool) -> list[str]:
    forms = [f"{pattern}*"] if pattern.endswith("/") else [pattern]
    if not pattern.endswith(("/", "*")) and (is_exclude or "*" not in pattern.rpartition("/")[2]):
        forms.append(f"{pattern}/*")
    # As in other tools, "**/" may also stand for no folder at all.
    return [fnmatch.translate(each) for form in forms for each in {form, form.replace("**/", "")}]


def is_folder_marker(key: str) -> bool:
    return not key or key.endswith(("/", "_$folder$"))


def has_choices(pattern: str) -> bool:
    return _CHOICE.search(pattern) is not None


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


def _listed(name: str, patterns: Patterns) -> list[str]:
    given = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns or ())
    listed = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    for pattern in listed:
        if not isinstance(pattern, str) or not pattern:
            raise ConfigError(f"{name} takes patterns such as '*.jpg', not {pattern!r}")
    return listed
