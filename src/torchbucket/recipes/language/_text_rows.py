"""Texts and their labels from tables, JSON Lines or Parquet, read where they lie."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torchbucket._errors import ConfigError, DataError, SampleError
from torchbucket._util.progress import Progress, first_few
from torchbucket.data import CsvRows, Item, ObjectDataset, find_objects, look_alikes, with_length
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes._valid_fraction import split_rows
from torchbucket.recipes.config._sections import TextClassSection
from torchbucket.recipes.language._files import NOTES
from torchbucket.recipes.language._formats import COLUMN_SUFFIX
from torchbucket.recipes.language._sentences import Sentence, Sentences, reading_inputs
from torchbucket.storage import Selection, StoreConfig
from torchbucket.train import SPLITS

_KINDS = {"parquet": "Parquet", "csv": "tables", "tsv": "tables"}
_KINDS |= dict.fromkeys(("jsonl", "ndjson", "json"), "JSON Lines")
_OF_TOOLS = ["_*", "*/_*", "*.manifest", "*.crc", "dataset_info*.json"]
_MOST_CLASSES = 100_000


def read_labelled(
    name: str, section: TextClassSection, builder: Builder
) -> tuple[dict[str, Any], list[str]]:
    """Each split's dataset, and the classes.

    The labels are read through once, except those of `train` if the classes are known.
    """
    texts = _text_columns(section)
    encoding, column = section.encoding or builder.config.encoding, section.label_column
    splits = {
        split: _open(uris, [*texts, column], section.columns, encoding, builder.store)
        for split in SPLITS
        if (uris := getattr(section, split))
    }
    own = {split: dataset.classes for split, dataset in splits.items()}  # as the Hub notes them
    given = section.classes or own["train"]
    reads = {split: partial(_label, column, own[split] or given) for split in splits}
    found = {
        split: _labels_in(dataset, partial(_labelled, texts, reads[split]), builder)
        for split, dataset in splits.items()
        if split != "train" or not given or section.valid_fraction
    }
    classes = list(given) or _classes_of(name, set(filter(None, found["train"])))
    for split, labels in found.items():
        if unknown := sorted(set(filter(None, labels)) - set(classes)):
            raise DataError(
                f"tasks.{name}.{split} has the labels {first_few(unknown)}, which are not among "
                f"the classes ({first_few(classes)}). Mend them, or list all labels in `classes`"
            )
    numbers = {label: number for number, label in enumerate(classes)}
    for split, dataset in splits.items():
        dataset.transform = partial(_sample, texts, reads[split], numbers)
    if section.valid_fraction:
        whole, shared = splits["train"], {label: [label] for label in [*classes, ""]}
        parts = split_rows(
            name,
            whole,
            whole._take,
            [shared[label] for label in found["train"]],
            section.valid_fraction,
            builder,
        )
        splits["train"], splits["valid"] = map(whole._take, parts)
    return splits, classes


def read_scored(
    section: TextClassSection, classes: list[str], encoding: str, config: StoreConfig | None
) -> Any:
    """The section's `train`, for scoring a model that has these classes."""
    texts, column = _text_columns(section), section.label_column
    encoding = section.encoding or encoding
    dataset = _open(section.train, [*texts, column], section.columns, encoding, config)
    numbers = {label: number for number, label in enumerate(classes)}
    label_of = partial(_label, column, dataset.classes or classes)
    dataset.transform = partial(_sample, texts, label_of, numbers)
    return dataset


def read_texts(
    source: Any, facts: Mapping[str, Any], encoding: str, config: StoreConfig | None
) -> Any:
    """From files as in training or with a text on each line, or from a list of texts or pairs."""
    texts = [facts[key] for key in ("text_column", "pair_column") if key in facts]
    if isinstance(source, str | os.PathLike):
        with reading_inputs(uri := os.fspath(source)):
            dataset = _open([uri], texts, facts.get("columns"), encoding, config)
        dataset.transform = partial(_unlabelled, texts)
        return dataset
    what = "a pair of texts" if texts[1:] else "text"
    if not isinstance(source, Sequence):
        raise ConfigError(f"inputs must be a URI, or a list with {what} in each place")
    rows = [[given] if isinstance(given, str) else given for given in source]
    for number, row in enumerate(rows):
        has_all = isinstance(row, Sequence) and len(row) == len(texts)
        if not has_all or not all(isinstance(text, str) for text in row):
            raise ConfigError(f"input {number} must be {what}, not {source[number]!r:.80}")
    return Sentences(Sentence(text=row[0], pair="".join(row[1:])) for row in rows)


def _text_columns(section: TextClassSection) -> list[str]:
    return [*filter(None, [section.text_column, section.pair_column])]


def _open(
    uris: list[str],
    wanted: list[str],
    header: list[str] | None,
    encoding: str,
    config: StoreConfig | None,
) -> Any:
    found = find_objects(uris, config, Selection(exclude=NOTES + _OF_TOOLS), None)
    files = [found.root + found.key(number) for number in range(len(found))]
    kinds = {kind_of(file) or "text": file for file in files}
    if len(kinds) > 1:
        examples = " and ".join(f"{kind} ({file})" for kind, file in kinds.items())
        raise ConfigError(f"these files mix {examples}; choose one kind with a pattern")
    if "Parquet" in kinds:
        return ObjectDataset.from_parquet(files, columns=wanted, config=config)
    if "tables" in kinds:
        return ObjectDataset.from_format(files, CsvRows(encoding, header), config=config)
    if COLUMN_SUFFIX.search(files[0]):
        raise ConfigError(
            f'{files[0]} has a word on each line; predict its sentences with task "all"'
        )
    lines = ObjectDataset.from_lines(files, encoding=encoding, config=config)
    return with_length(lines, is_exact=True)


def kind_of(name: str) -> str | None:
    suffixes = name.rpartition("/")[2].lower().split(".")[:0:-1]
    return next((_KINDS[suffix] for suffix in suffixes[:2] if suffix in _KINDS), None)


def _labels_in(dataset: Any, read: Callable[[Any], str], builder: Builder) -> list[str]:
    """A bad row has "", as long as the config allows it; a batch then replaces it."""
    allowed, labels, known = builder.config.max_bad_samples, list[str](), dict[str, str]()

    def label_of(row: Any) -> str:
        nonlocal allowed
        try:
            return known.setdefault(label := read(row), label)  # so that rows share one string
        except (ValueError, LookupError):
            if (allowed := allowed - 1) < 0:
                raise
            return ""

    dataset.transform = label_of
    with Progress(f"Reading the labels in {dataset._root}", total=len(dataset)) as bar:
        try:
            for label in dataset:
                labels.append(label)
                bar.advance()
                if len(known) > _MOST_CLASSES:
                    raise DataError(f"{dataset._root} has over {_MOST_CLASSES:,} different labels")
        except SampleError as error:
            raise DataError(str(error)) from None
    return labels


def _classes_of(task: str, labels: set[str]) -> list[str]:
    are_numbers = all(label.removeprefix("-").isdecimal() for label in labels)
    classes = sorted(labels, key=int if are_numbers else str)
    if len(classes) < 2:
        raise DataError(f"tasks.{task}.train needs two or more labels, and has {classes}")
    if pair := look_alikes(classes):
        raise DataError(
            f"tasks.{task}.train has the labels {pair[0]!r} and {pair[1]!r}, which differ only in "
            "case or spaces. Spell them alike, or list both in `classes`"
        )
    return classes


def _unlabelled(columns: Sequence[str], row: Any) -> Sentence:
    if isinstance(row, Item) and not kind_of(row.key) and not columns[1:]:
        return Sentence(text=row.read().decode())
    row = _as_dict(row)
    text, *pair = (_text(row, column) for column in columns)
    return Sentence(text=text, pair="".join(pair))


def _labelled(columns: Sequence[str], label_of: Callable[[Any], str], row: Any) -> str:
    _unlabelled(columns, row := _as_dict(row))
    return label_of(row)


def _sample(
    columns: Sequence[str], label_of: Callable[[Any], str], numbers: Mapping[str, int], row: Any
) -> Sentence:
    if (label := label_of(row := _as_dict(row))) not in numbers:
        raise ValueError(f"the label {label!r} is not among the classes")
    return _unlabelled(columns, row)._replace(labels=[numbers[label]])


def _as_dict(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Item):
        try:
            row = json.loads(row.read())
        except ValueError as error:
            raise ValueError(
                f"expected a JSON object ({error}); the name of a table must end in .csv or .tsv"
            ) from None
    if not isinstance(row, Mapping):
        raise ValueError("expected a JSON object on each line")
    return row


def _cell(row: Mapping[str, Any], column: str) -> Any:
    alike = [column] if column in row else [name for name in row if name.lower() == column.lower()]
    if len(alike) != 1:
        raise LookupError(
            f"there is no column {column!r}, but {list(row)[:20]}. Name yours as text_column, "
            "pair_column and label_column; for a table without a header, list them all in `columns`"
        )
    return row[alike[0]]


def _text(row: Mapping[str, Any], column: str) -> str:
    if isinstance(cell := _cell(row, column), list | dict | bytes):
        raise ValueError(f"the column {column!r} must hold text, not {cell!r:.40}")
    return "" if cell is None else str(cell)


def _label(column: str, classes: Sequence[str], row: Mapping[str, Any]) -> str:
    """A number that is not itself the name of one of `classes` is an index into them."""
    cell = _cell(row, column)
    label = "" if cell is None or (type(cell) is float and math.isnan(cell)) else str(cell).strip()
    if not label or isinstance(cell, list | dict):
        raise ValueError(f"the column {column!r} must hold one label, not {cell!r:.40}")
    if isinstance(cell, bool):
        label = label.lower()
    whole, _, rest = label.partition(".")
    if not whole.removeprefix("-").isdecimal() or rest.strip("0") or label in classes:
        return label
    if classes and whole not in classes and 0 <= int(whole) < len(classes):
        return classes[int(whole)]
    return whole  # pandas writes 3.0 for 3
