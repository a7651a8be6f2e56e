"""From the cells of a table's label column to classes and their numbers."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torchbucket._errors import DataError
from torchbucket.data._classes import look_alikes

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MOST_CLASSES = 10**9
_USUAL_GAPS = {"na", "n/a", "#n/a", "nan", "none", "null"}


class Labels:
    """A row is without a label only if its cell is empty, or is one of `missing`."""

    def __init__(
        self,
        column: str | None,
        classes: Sequence[str] | None,
        missing: str | int | Sequence[str | int],
    ) -> None:
        self.column, self._given = column, classes
        is_list = isinstance(missing, Iterable) and not isinstance(missing, str)
        listed: Any = missing if is_list else [] if missing is None else [missing]
        self._missing = {"", *(_value(str(label).strip()) for label in listed)}
        self._cells: list[str] = []
        self._first_with: dict[str, str] = {}  # where each label first occurs

    def add(self, cell: object, where: str) -> None:
        if isinstance(cell, list | dict):
            raise DataError(
                f"{where}: a label is one name or number; leave label= out to get {cell!r}"
            )
        is_empty = cell is None or (isinstance(cell, float) and math.isnan(cell))
        text = "" if is_empty else str(int(cell) if isinstance(cell, bool) else cell).strip()
        self._cells.append(text)
        self._first_with.setdefault(text, where)

    def numbered(self) -> tuple[list[str], list[int]]:
        """Return the classes, and each row's index into them or -1."""
        names = sorted(name for name in self._first_with if _value(name) not in self._missing)
        classes, label_of = names, {name: label for label, name in enumerate(names)}
        if self._given is None or not set(names) <= set(self._given):
            numbers = {name: n for name in names if isinstance(n := _value(name), int)}
            if numbers and len(numbers) == len(names):
                classes, label_of = self._of_numbers(numbers)
            else:
                self._require_names(names, numbers)
        return classes, [label_of.get(cell, -1) for cell in self._cells]

    def _of_numbers(self, numbers: dict[str, int]) -> tuple[list[str], dict[str, int]]:
        """Numbers from 0 up stand for themselves, so two tables agree even if one lacks a class."""
        least, most = min(numbers, key=numbers.__getitem__), max(numbers, key=numbers.__getitem__)
        given, values = self._given, sorted(set(numbers.values()))
        is_named = given is not None and set(map(str, values)) <= set(given)
        if values[0] < 0 or (is_named and any(name.startswith("-") for name in given or ())):
            # Among 0, 1, 2 and so on, a lone -1 is as likely a gap as a class.
            if not is_named and (given is not None or (values[:2] == [-1, 0] and values[-1] > 1)):
                raise self._odd(least)
            label_of = {value: label for label, value in enumerate(values)}
            return list(map(str, values)), {name: label_of[n] for name, n in numbers.items()}
        if values[-1] >= (max(10_000, 100 * len(numbers)) if given is None else len(given)):
            raise self._odd(most)
        return list(given or map(str, range(values[-1] + 1))), numbers

    def _require_names(self, names: list[str], numbers: dict[str, int]) -> None:
        counts, others = Counter(self._cells), [name for name in names if name not in numbers]
        numeric = sum(counts[name] for name in names if _NUMBER.fullmatch(name))
        if 2 * numeric > sum(map(counts.__getitem__, names)) or (
            numbers and all(name.lower() in _USUAL_GAPS for name in others)
        ):
            raise self._odd(others[0])
        if self._given is None and (pair := look_alikes(names)):
            raise DataError(
                f"{self._first_with[pair[0]]} has the label {pair[0]!r}, and "
                f"{self._first_with[pair[1]]} has {pair[1]!r}, which differs only in case or "
                "spaces. Spell them alike, or list both in classes="
            )

    def _odd(self, label: str) -> DataError:
        return DataError(
            f"{self._first_with[label]}: the labels are numbers, but {label!r} is not that of a "
            f"class. If it stands for no label, pass missing={label!r}. If the labels are names, "
            "list them all in classes=; if scores, leave label= out"
        )


def _value(label: str) -> str | int:
    """pandas writes 3.0 if a column has a gap, and NumPy writes 3.0e+00."""
    number = float(label) if _NUMBER.fullmatch(label) else math.nan
    return int(number) if number.is_integer() and abs(number) < _MOST_CLASSES else label
