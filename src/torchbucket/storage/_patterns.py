"""Patterns in the key of a URI: `*`, `**/`, `{a,b}` and `{000..127}`. Nothing else is special."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator

from torchbucket._errors import ConfigError, NotFoundError, StoreError, UnavailableError
from torchbucket.storage._selection import alternatives, glob_expression, has_choices
from torchbucket.storage._store import Details, Page, Store
from torchbucket.storage._trees import file_at
from torchbucket.storage.http._futures import Future, run_all
from torchbucket.storage.http._messages import Op

_NUMBERS = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MOST_NUMBERED = 1_000_000
_MOST_WITH_STARS = 10_000  # each key is tried against all of them
_MOST_LISTINGS = 100  # they run in turn, so beyond this one listing of all is likely quicker
_ASKED_AHEAD = 32


def expanded(key: str) -> list[str]:
    """In a shell's order. Beside a `*`, choices stay in the pattern, so not each has to match."""
    choose = (lambda text: [text]) if "*" in key else alternatives
    start, *rest = _NUMBERS.split(key)
    parts = [choose(start)]
    for first, last, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        numbers = range(int(first), int(last) + 1)
        count = math.prod(map(len, parts)) * len(numbers) * len(choose(text))
        if not 0 < count <= _MOST_NUMBERED:
            raise ConfigError(
                f"{{{first}..{last}}} must count upwards, to at most {_MOST_NUMBERED:,} objects"
            )
        parts += [str(number).zfill(len(first)) for number in numbers], choose(text)
    return list(map("".join, itertools.product(*parts)))


def is_pattern(store: Store, key: str) -> bool:
    """Whether it reads as one, and no file or folder has that very name."""
    if "*" not in key and not _NUMBERS.search(key) and not has_choices(key):
        return False
    try:
        file_at(store, key)
    except UnavailableError:
        raise
    except StoreError:  # not only "not found": a store may refuse such a name, or its length
        return True
    return False


class Glob:
    """The files and folders that a pattern matches. One that ends in a slash matches only folders.

    Attributes:
        folder: The deepest folder that holds every possible match.
    """

    def __init__(self, pattern: str) -> None:
        choices = expanded(pattern)
        if "*" in pattern:
            every = itertools.chain.from_iterable(map(alternatives, choices))
            choices = list(itertools.islice(every, _MOST_WITH_STARS + 1))
            if len(choices) > _MOST_WITH_STARS:
                raise ConfigError(
                    f"{pattern!r} has more than {_MOST_WITH_STARS:,} alternatives; write * in "
                    "place of some braces"
                )
        self._pattern, self._choices = pattern, sorted(set(choices), key=_literal_start)
        self._is_match = _matcher(each for each in choices if not each.endswith("/"))
        self._is_folder_match = _matcher(each for each in choices if each.endswith("/"))
        self.folder = _folder_of(_shared_start(self._choices))

    def scan(self, store: Store, *, recursive: bool = False) -> Iterator[Page]:
        """The files that match, in pages of no particular order, and last the folders that do.

        Args:
            recursive: In place of a folder that matches, give all the files in it.
        """
        if not store.can_list and "*" not in self._pattern:
            yield from self._ask_for_each(store)
            return
        folders: set[str] = set()
        for prefix, is_deep in self._listings():
            for page in store.scan(prefix, recursive=is_deep or recursive):
                matches = {
                    parent: self._matching_folders(parent)
                    for parent in {*map(_folder_of, page.keys), *page.folders}
                }
                if not recursive:
                    folders.update(*matches.values())
                whole = {parent for parent, found in matches.items() if found and recursive}
                yield self._files_in(page, whole)
        yield Page(folders=sorted(folders))

    def _files_in(self, page: Page, whole_folders: set[str]) -> Page:
        def is_wanted(key: str) -> bool:
            if whole_folders and _folder_of(key) in whole_folders:
                return True
            return not key.endswith("/") and self._is_match(key)

        return page.only(is_wanted)

    def _matching_folders(self, folder: str) -> list[str]:
        """Of it and those above it, since a recursive listing names no folders."""
        found = []
        while len(folder) > len(self.folder):
            if self._is_match(folder[:-1]) or self._is_folder_match(folder):
                found.append(folder)
            folder = _folder_of(folder[:-1])
        return found

    def _listings(self) -> Iterator[tuple[str, bool]]:
        """Prefixes that do not overlap, and whether matches can lie in folders below each.

        `{train,test}/a*` takes "test/a" and "train/a", and `a-{0..9}.tar` only "a-".
        """
        groups: list[tuple[str, list[str]]] = []
        for choice in self._choices:
            folder, group = _folder_of(_literal_start(choice)), [choice]
            while groups and groups[-1][0].startswith(folder) and groups[-1][0] != folder:
                group += groups.pop()[1]
            if groups and folder.startswith(groups[-1][0]):
                groups[-1][1].extend(group)
            else:
                groups.append((folder, group))
        for group in [self._choices] if len(groups) > _MOST_LISTINGS else [g for _, g in groups]:
            prefix = _shared_start(group)
            rests = (each[len(_folder_of(prefix)) :] for each in group)
            yield prefix, any("/" in rest[:-1] or "**/" in rest for rest in rests)

    def _ask_for_each(self, store: Store) -> Iterator[Page]:
        def ask(key: str) -> Op[Details | None]:
            try:
                return (yield from store.inspect(key))
            except NotFoundError:
                return None

        for file in run_all((Future(ask, key) for key in self._choices), ahead=_ASKED_AHEAD):
            if file:
                yield Page.of(file)


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Plain names are looked up, since there may be a million."""
    names = set(patterns)
    expressions = [glob_expression(each, "*").pattern for each in names if "*" in each]
    match = re.compile("|".join(expressions) or "(?!)", re.DOTALL).match
    return lambda key: key in names or match(key) is not None


def _literal_start(pattern: str) -> str:
    """Without a slash at the end, since a folder is found in the listing of the one above."""
    return pattern.removesuffix("/").partition("*")[0]


def _shared_start(patterns: list[str]) -> str:
    starts = list(map(_literal_start, patterns))
    return os.path.commonprefix(starts)  # noqa: RUF071 - these are keys, not paths


def _folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]
