"""What a folder holds, how to open it, and what an epoch of it costs."""

from __future__ import annotations

import contextlib
import csv
import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import numpy as np
from PIL import Image

from torchbucket._errors import ConfigError, DataError, without_queries
from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._item import Item
from torchbucket.data._main_files import MainFiles, find_main_files, is_picture, suffix_of
from torchbucket.data.formats._lines import encoding_of_lines
from torchbucket.data.formats._table_formats import Table, delimiter_of, named_rows, read_table
from torchbucket.data.lanes._files import TextFiles
from torchbucket.data.manifest._compression import compression_of
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.storage import StoreConfig

_EXAMPLES, _LONGEST_EXAMPLE, _MOST_FIELDS = 3, 70, 8
_LARGEST_INDEXED = 64 << 20  # of tar files, which must be read through for that
_BYTES_A_REQUEST = 64 << 10  # in a window shuffle of plain lines
_TOKENS_A_SAMPLE = 1024


@dataclass
class Inspection:
    """What `inspect` has found.

    Attributes:
        sizes: Of all files, in bytes.
        suffixes: How many files have each.
        code: The Python that opens the data, if there is any.
        samples: None if their number cannot be told.
        is_estimate: Whether the counts are worked out from a part of the data.
        classes: How many of the samples that were looked at have each.
        requests: Of a shuffled epoch, which fetches `epoch_bytes`.
        are_fewest: Whether `requests` is only a lower bound.
    """

    format: str
    sizes: list[int]
    suffixes: dict[str, int]
    code: str = ""
    samples: int | None = None
    is_estimate: bool = False
    classes: dict[str, int] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    requests: int = 0
    are_fewest: bool = False
    epoch_bytes: int = 0
    remark: str = ""


def inspect(uri: str, encoding: str, config: StoreConfig | None) -> Inspection:
    """Describe the kind of file that has the most bytes in a folder, a pattern or one file."""
    files = find_main_files(uri, config)
    suffixes = Counter(map(suffix_of, files.all_keys))
    found = Inspection(files.kind, files.listing.sizes.tolist(), dict(suffixes.most_common()))
    inspector = _Inspector(found, files, encoding, config)
    describe = {
        "objects": inspector.objects,
        "Parquet": inspector.parquet,
        "zip": inspector.archives,
        "tar": inspector.archives,
        "lines": inspector.lines,
        "tokens": inspector.tokens,
        "a table": inspector.table,
    }
    describe[files.kind]()
    return found


class _Inspector:
    """Fills in `found`, with a method for each kind of file."""

    def __init__(
        self, found: Inspection, files: MainFiles, encoding: str, config: StoreConfig | None
    ) -> None:
        self._found, self._files, self._encoding, self._config = found, files, encoding, config
        self._encoding_option = {} if encoding == "utf-8" else {"encoding": encoding}
        self._total = sum(files.chosen.sizes)

    def objects(self) -> None:
        files = self._files
        self._found.format = "pictures" if is_picture(files.uris[0]) else "objects"
        if files.is_folder:
            self._describe(self._open("from_prefix", files.given, **files.prefix_options()))
        else:
            self._note_code("from_objects", files.uris[0] if len(files.uris) == 1 else files.uris)
            self._describe(ObjectDataset(files.chosen, None, self._config))

    def parquet(self) -> None:
        self._describe(dataset := self._open("from_parquet", self._files.argument()))
        self._found.columns = dataset._column_names()
        self._found.remark = "With columns=[...], only those are fetched"

    def archives(self) -> None:
        """Of large tar files only the first is indexed."""
        argument = self._files.argument()
        is_quick = self._files.kind == "zip" or self._total <= _LARGEST_INDEXED
        indexed = argument if is_quick else self._files.uris[0]
        options: dict[str, Any] = dict(self._encoding_option)
        try:
            dataset = self._open("from_archive", indexed, **options)
        except ConfigError:  # it cannot tell whether a.1.jpg and a.2.jpg are one sample
            options["by_stem"] = False
            dataset = self._open("from_archive", indexed, **options)
        self._describe(dataset, self._total / sum(dataset._manifest.sizes))
        self._found.columns = dataset._manifest.field_names
        self._note_code("from_archive", argument, **options)

    def lines(self) -> None:
        found, argument = self._found, self._files.argument()
        if not _is_slow_to_read(self._total):
            return self._describe(self._open("from_lines", argument, **self._encoding_option))
        self._note_code("from_lines", argument, **self._encoding_option)
        lines = self._estimate_lines(self._files.chosen, _EXAMPLES)
        found.examples, found.epoch_bytes = list(map(_shown, lines)), self._total
        self._note_columns(b"".join(lines[:1]))
        if any(map(compression_of, self._files.uris)):
            found.requests, found.are_fewest = len(self._files.uris), True
        else:
            found.requests = self._total // _BYTES_A_REQUEST

    def tokens(self) -> None:
        argument = self._files.argument()
        try:
            self._describe(self._open("from_tokens", argument, length=_TOKENS_A_SAMPLE))
        except ConfigError as error:  # the files do not say their type
            self._note_code("from_tokens", argument, length=_TOKENS_A_SAMPLE, dtype="uint16")
            self._found.remark = str(error)
        except DataError as error:  # such as arrays of floats
            self.objects()
            self._found.remark = f"As tokens: {error}"

    def table(self) -> None:
        """Of several tables, the largest."""
        found, files = self._found, self._files
        largest = int(np.argmax(files.chosen.sizes))
        uri, rows = files.uris[largest], self._first_rows(largest)
        found.examples, found.columns = list(map(_shown, rows)), list(rows[0]) if rows else []
        remarks = [f"This is about {uri} alone"] if len(files.uris) > 1 else []
        if pictures := [name for name in found.columns if is_picture(str(rows[0][name]))]:
            label = {"label": "label"} if "label" in map(str.lower, found.columns) else {}
            self._note_code("from_table", uri, files=pictures[0], **label, **self._encoding_option)
            found.requests, found.are_fewest = found.samples or 0, True
        else:
            remarks += (
                "No column names a picture",
                "The recipe text-classification reads such tables",
            )
        found.remark = ". ".join(remarks)

    def _first_rows(self, number: int) -> list[dict[str, Any]]:
        """Also counts the table's rows. Those of a large one are estimated from its lines."""
        uri, table = self._files.uris[number], self._files.chosen.take(np.array([number]))
        if _is_slow_to_read(table.sizes[0]):
            lines = [line.decode() for line in self._estimate_lines(table, 1 + _EXAMPLES)]
            cells = csv.reader(lines, delimiter=delimiter_of("".join(lines[:1]), None))
            first: list[dict[str, Any]] = []
            with contextlib.suppress(DataError, csv.Error):  # a cell may go on beyond these lines
                for _, row in named_rows(enumerate(cells, 1), uri, None):
                    first.append(row)
            return first
        rows = read_table(Table(uri, None, self._encoding), (), self._config)[1]
        first = [row for _, row in islice(rows, _EXAMPLES)]
        self._found.samples = len(first) + sum(1 for _ in rows)
        return first

    def _estimate_lines(self, files: Manifest, count: int) -> list[bytes]:
        """Note about how many there are, and return the first `count` of the largest file."""
        texts = TextFiles(files, encoding_of_lines(self._encoding), self._config)
        self._found.samples, self._found.is_estimate = texts.estimate, True
        return texts.first_lines(count)

    def _open(self, constructor: str, uris: str | list[str], **options: Any) -> ObjectDataset:
        self._note_code(constructor, uris, **options)
        make = getattr(ObjectDataset, constructor)
        return cast(ObjectDataset, make(uris, config=self._config, **options))

    def _note_code(self, constructor: str, uris: str | list[str], **options: Any) -> None:
        is_whole = isinstance(uris, str) or len(uris) <= _EXAMPLES
        arguments = [repr(uris) if is_whole else f"[{uris[0]!r}, ...]", *_keywords(options)]
        config = self._config or StoreConfig()
        settings = {"endpoint": config.endpoint, "anonymous": config.anonymous}
        if given := _keywords({name: value for name, value in settings.items() if value}):
            arguments.append(f"config=tb.StoreConfig({', '.join(given)})")
        code = f"tb.ObjectDataset.{constructor}({', '.join(arguments)})"
        self._found.code = without_queries(code)

    def _describe(self, dataset: ObjectDataset, factor: float = 1) -> None:
        """The whole data is `factor` times as large as `dataset`."""
        found, manifest = self._found, dataset._manifest
        found.samples, found.is_estimate = round(len(dataset) * factor), factor > 1
        if dataset.classes:
            counts = Counter(dataset.labels)
            found.classes = {name: counts[label] for label, name in enumerate(dataset.classes)}
        is_compressed = "compressions" in manifest.columns
        lengths = (
            manifest.sizes if is_compressed else manifest.columns.get("lengths", manifest.sizes)
        )
        requests = len(dataset)
        rows: Any = np.linspace(0, len(dataset) - 1, _EXAMPLES, dtype=int)
        if dataset._fetcher.windows:
            are_first = dataset._fetcher.windows[0].are_first
            requests, found.are_fewest = int(are_first.sum()), is_compressed or not are_first.all()
            rows = range(min(_EXAMPLES, len(dataset)))  # neighbours, so that one chunk is read
        found.requests, found.epoch_bytes = round(requests * factor), round(sum(lengths) * factor)
        samples = list(dataset.select(sorted(set(rows))))
        found.examples = list(map(_shown, samples))
        if manifest.format == "lines":
            samples[0].seek(0)
            self._note_columns(samples[0].read())

    def _note_columns(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict):
                self._found.columns = list(row)


def _is_slow_to_read(size: int) -> bool:
    """For lines and tables, which take longer for each byte than a tar file does."""
    return size > _LARGEST_INDEXED // 4


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]


def _shown(sample: Any) -> str:
    if isinstance(sample, dict):
        fields = islice(sample.items(), _MOST_FIELDS)
        return "  ".join(f"{name}: {_shown(value)}" for name, value in fields)
    if isinstance(sample, Item):
        name = "/".join(sample.key.split("/")[-2:])
        with (
            contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(cast(Any, sample)) as picture,
        ):
            return f"{name} ({picture.format}, {picture.width} x {picture.height}, {picture.mode})"
        sample.seek(0)
        start = _shown(sample.read(4 * _LONGEST_EXAMPLE))
        is_line = not sample.uri.endswith(sample.key.rpartition("/")[2])  # but in its number
        return start if is_line else f"{name} {start}"
    if isinstance(sample, bytes):
        if b"\0" in sample[: 4 * _LONGEST_EXAMPLE]:
            return f"(binary, starting with {sample[:8].hex(' ')})"
        sample = sample[: 4 * _LONGEST_EXAMPLE].decode(errors="replace")
    text = str(sample.tolist() if hasattr(sample, "tolist") else sample).replace("\n", "\\n")
    return text if len(text) <= _LONGEST_EXAMPLE else f"{text[:_LONGEST_EXAMPLE]}..."
