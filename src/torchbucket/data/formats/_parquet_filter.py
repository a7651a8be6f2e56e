"""Finding the rows of a Parquet file that pass a filter, by its statistics where they suffice."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket.data.formats._parquet import arrow, fetch_columns
from torchbucket.data.formats._parquet_footer import MAGIC, Footer, footer_for
from torchbucket.storage import Future, ObjectInfo, Store

_NO_COLUMN = re.compile(r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\)[ )]")
_PLACE, _GROUPS_AT_ONCE = "\0place", 32


class RowFilter:
    """From an expression of pyarrow's, or a list of conditions as `pq.read_table` takes.

    Attributes:
        lacking: The columns that it asks about, and that some file does not have.
    """

    def __init__(self, given: Any) -> None:
        self._pa, self._pq = arrow()
        self._ds = importlib.import_module("pyarrow.dataset")
        self.lacking: dict[str, None] = {}
        try:
            self.expression = self._pq.filters_to_expression(given)
        except (ValueError, TypeError, LookupError) as error:
            raise ConfigError(
                "filter must be a list such as [('score', '>', 3)], or an expression such as "
                f"pyarrow.compute.field('score') > 3, not {given!r}"
            ) from error

    def apply(
        self, store: Store, info: ObjectInfo, footer: Footer, partitions: dict[str, Any]
    ) -> dict[int, Any]:
        """By row group, the places of the rows that pass, or None if they all do."""
        pa, ds, wanted = self._pa, self._ds, self.expression
        # The same in all rows: a folder's value, or null for a column that this file lacks.
        fixed = {k: v for k, v in partitions.items() if k not in footer.schema.names}
        while True:
            schema = pa.schema([*footer.schema, *((k, v.type) for k, v in fixed.items())])
            if not (problem := self._problem_with(schema)):
                break
            if not (match := _NO_COLUMN.search(problem)) or match[1] in schema.names:
                raise ConfigError(f"the filter does not fit {store.uri(info.key)}: {problem}")
            fixed[match[1]], self.lacking[match[1]] = pa.scalar(None), None
        used = [name for n, name in enumerate(schema.names) if self._problem_with(schema.remove(n))]
        fixed, known = {name: fixed[name] for name in used if name in fixed}, ds.scalar(True)
        for name, value in fixed.items():
            known &= ds.field(name) == value if value.is_valid else ds.field(name).is_null()
        file = pa.py_buffer(MAGIC + footer.data)
        fragment = ds.ParquetFileFormat().make_fragment(file, partition_expression=known)
        passing, failing = (
            [group.id for group in fragment.subset(condition, schema).row_groups]
            for condition in (wanted, ~wanted)
        )
        layout = footer.layout([name for name in used if name not in fixed])
        # Statistics leave out nulls and NaN, which pass hardly any condition.
        doubtful = [
            number
            for number in passing
            if number in failing
            or not all(value.is_valid for value in fixed.values())
            or not all(
                _is_plain(footer.metadata.row_group(number).column(n)) for n in layout["leaves"]
            )
        ]
        kept: dict[int, Any] = dict.fromkeys(passing)
        for number, count, columns in self._read(store, info, footer, layout, doubtful):
            columns |= {name: pa.repeat(value, count) for name, value in fixed.items()}
            table = pa.table(columns | {_PLACE: np.arange(count)}).filter(wanted)
            if not len(table):
                del kept[number]
            elif len(table) < count:
                kept[number] = np.sort(table[_PLACE].to_numpy())
        return kept

    def _problem_with(self, schema: Any) -> str:
        try:
            self._ds.dataset(schema.empty_table()).scanner(filter=self.expression)
        except self._pa.ArrowException as error:
            return str(error).partition("\n")[0]
        return ""

    def _read(
        self, store: Store, info: ObjectInfo, footer: Footer, layout: Any, groups: list[int]
    ) -> Iterator[tuple[int, int, dict[str, Any]]]:
        groups = [number for number in groups if footer.metadata.row_group(number).num_rows]
        chunks = [footer.chunks(number, layout["leaves"]) for number in groups]
        futures = (Future(fetch_columns, store, info, each) for each in chunks)
        fetched = storage.run_all(futures, ahead=_GROUPS_AT_ONCE)
        for number, each, data in zip(groups, chunks, fetched, strict=True):
            count = footer.metadata.row_group(number).num_rows
            file = self._pa.BufferReader(b"".join([MAGIC, *data, footer_for(layout, count, each)]))
            table = self._pq.ParquetFile(file).read_row_group(0, layout["names"], use_threads=False)
            yield number, count, dict(zip(table.column_names, table.columns, strict=True))


def _is_plain(column: Any) -> bool:
    counted = column.statistics
    has_no_null = counted is not None and counted.has_null_count and not counted.null_count
    return has_no_null and column.physical_type not in ("FLOAT", "DOUBLE")
