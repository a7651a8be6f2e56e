"""Indexing a table whose rows name each sample's files, and carry its other fields."""

from __future__ import annotations

import difflib
import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, NotFoundError
from torchbucket._text import decode_text
from torchbucket.data._columns import pack
from torchbucket.data._indexing import find_existing, relative_to_root
from torchbucket.data._manifest import Manifest
from torchbucket.data._scanning import refuse_compressed
from torchbucket.data._table_formats import read_rows
from torchbucket.storage import Location, StoreConfig, Uri

_CLASS_NUMBER = re.compile(r"(\d{1,9})(\.0*)?")  # pandas writes 3.0 if a column has a gap
_NUMBER = re.compile(r"[-+]?[\d.]*\d(e[-+]?\d+)?")
_MISSING = {"na", "n/a", "#n/a", "nan", "none", "null", "-1", "-1.0"}  # among numbers
_UNFIT = re.compile("[\0\ud800-\udfff]")


def index_table(
    uri: Uri,
    files: str | Sequence[str],
    label: str | None,
    root: Uri | None,
    columns: Sequence[str] | None,
    classes: Sequence[str] | None,
    config: StoreConfig | None,
) -> Manifest:
    files = [files] if isinstance(files, str) else files
    for argument, names in {"files": files, "columns": columns or ()}.items():
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise ConfigError(f"{argument} takes a list of the columns' names, not {names!r}")
    if not files or label in files or len(set(files)) < len(files):
        raise ConfigError("files must name one or more columns, each once, and label another")
    with storage.open(uri, config=config) as file:
        name, data = file.uri, file.read()
        refuse_compressed(file, data, "")
    if data.startswith(b"PK\3\4"):
        raise DataError(f"{name} is a workbook or a zip file; save the table as CSV")
    folder = storage.parse_uri(name.rpartition("/")[0] + "/" if root is None else root)

    line_of: dict[Location, int] = {}
    first_with: dict[str, str] = {}  # where each label first occurs
    places, labels, values = [], [], []
    for number, row in read_rows(decode_text(data, name), name, columns):
        where = f"{name}:{number}"
        for column in files:
            places.append(_location(_take(row, column, where), folder, f"{where}: {column!r}"))
            line_of.setdefault(places[-1], number)
        labels.append("" if label is None else _label(_take(row, label, where), where))
        first_with.setdefault(labels[-1], where)
        cells = json.dumps(row, ensure_ascii=False) if row else ""
        values.append(cells.encode(errors="backslashreplace").decode())  # as JSON escapes them
    if not places:
        raise DataError(f"{name} has no rows" + " below its header" * (not columns))

    infos = find_existing(list(line_of), config)
    if missing := [place for place in line_of if place not in infos]:
        raise NotFoundError(
            f"{name}:{line_of[missing[0]]} names {missing[0]}, which does not exist. "
            f"{len(missing):,} of the table's {len(line_of):,} files are missing. Paths count "
            f"from {folder}; choose another folder with root="
        )
    number_of = {place: number for number, place in enumerate(line_of)}
    common, keys = relative_to_root(list(line_of))
    classes, label_of = _classes(Counter(labels), first_with, classes)
    piece = pack(
        keys=keys,
        sizes=[infos[place].size for place in line_of],
        etags=[infos[place].etag for place in line_of],
        objects=[number_of[place] for place in places],
        fields=np.tile(np.arange(len(files)), len(labels)),
        file_ends=np.full(len(labels), len(files)),
        labels=[label_of.get(label, -1) for label in labels],
        values=values,
    )
    notes = {"fields": json.dumps(list(files))} | ({} if label is None else {"label": label})
    return Manifest.build(common, [piece], classes, notes=notes)


def _take(row: dict[str, Any], column: str, where: str) -> Any:
    if column not in row:
        close = difflib.get_close_matches(column.lower(), [name.lower() for name in row], 1, 0.5)
        hint = "If there is no header, pass columns=[...]"
        if close:
            hint = f"Did you mean {next(name for name in row if name.lower() == close[0])!r}?"
        raise DataError(f"{where}: this row has no {column!r}, but {list(row)[:20]}. {hint}")
    return row.pop(column)


def _location(cell: object, folder: Location, where: str) -> Location:
    if not isinstance(cell, str) or not cell.strip() or _UNFIT.search(cell):
        raise DataError(f"{where} must name a file, not {cell!r}")
    path = cell.strip().replace("\\", "/")
    if len(path.encode()) > 1024 or max(map(len, path.encode().split(b"/"))) > 255:
        raise DataError(f"{where} is too long to name a file: {path[:60]!r}...")
    if "://" in path:
        try:
            return storage.parse_uri(path)
        except ConfigError as error:
            raise DataError(f"{where}: {error}") from None
    if folder.scheme == "file":
        return folder._replace(key=posixpath.normpath(posixpath.join(folder.key, path)))
    inside = posixpath.normpath(path.lstrip("/"))
    key = storage.as_folder(folder.key) + inside
    return folder._replace(key=posixpath.normpath(key) if inside.startswith("../") else key)


def _label(cell: object, where: str) -> str:
    if isinstance(cell, list | dict):
        raise DataError(f"{where}: a label is one name or number; leave label= out to get {cell!r}")
    return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell).strip()


def _classes(
    counts: Counter[str], first_with: dict[str, str], given: Sequence[str] | None
) -> tuple[list[str], dict[str, int]]:
    """Whole numbers stand for themselves, so that two tables agree even if one lacks a class."""
    names = sorted(set(counts) - {""})
    present = [name for name in names if name.lower() not in _MISSING]
    numbers = {m[0]: int(m[1]) for m in map(_CLASS_NUMBER.fullmatch, present) if m}
    if given is None or not set(names) <= set(given):
        if numbers and len(numbers) == len(present):
            last = max(numbers, key=numbers.__getitem__)
            if numbers[last] < (max(10_000, 100 * len(numbers)) if given is None else len(given)):
                return list(given or map(str, range(numbers[last] + 1))), numbers
            odd = last
        elif 2 * sum(counts[name] for name in names if _NUMBER.fullmatch(name)) > counts.total():
            odd = next((name for name in present if name not in numbers), "")
        else:
            odd = ""
        if odd:
            raise DataError(
                f"{first_with[odd]}: the labels are numbers, but {odd!r} is not that of a class. "
                "If they are names, list them all in classes=; if scores, leave label= out"
            )
    return names, {name: label for label, name in enumerate(names)}
