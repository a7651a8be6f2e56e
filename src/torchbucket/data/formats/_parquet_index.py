"""Indexing Parquet files from their footers."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, Error
from torchbucket._util.progress import Progress, format_bytes
from torchbucket.data.formats._parquet import LARGEST_WHOLE, Parquet, arrow, partitions_in
from torchbucket.data.formats._parquet_filter import RowFilter
from torchbucket.data.formats._parquet_footer import MAGIC, Footer, page_size
from torchbucket.data.manifest._columns import pack
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import indexed_once, located
from torchbucket.data.order._splits import folders_below
from torchbucket.storage import Future, ObjectInfo, Op, Selection, Store, StoreConfig, Uri

# Spark's parts may have no suffix at all, so a folder's other files are named and not its data.
BESIDE_PARQUET = ["_*", "*/_*", "*.crc", "*.manifest", "*.json", "*.md", "*.txt", "*.yaml"]
_FIRST_GUESS, _LONGEST_FOOTER, _FOOTERS_AT_ONCE = 32 << 10, 256 << 20, 64
_BYTES_A_VALUE = 8  # decoded, however well a run of equal ones was encoded
_FILES_PROBED = 8
_COLUMNS = "objects", "offsets", "lengths", "row_ends", "unzipped_sizes", "line_numbers", "names"


def index_parquet(
    uris: Sequence[Uri],
    columns: Sequence[str] | None,
    filter: Any,
    saved_at: Uri | None,
    config: StoreConfig | None,
) -> Manifest:
    columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if columns is not None and not 0 < len(columns) == len(set(columns)):
        raise ConfigError(f"columns must name one or more columns, each once, not {columns}")
    chosen = None if filter is None else RowFilter(filter)
    arrow()
    objects = find_objects(uris, config, Selection(exclude=BESIDE_PARQUET), saved_at)
    prefix = folders_below(uris, objects.root)
    options = ["parquet", columns, prefix, chosen and pickle.dumps(chosen.expression)]

    def index(notes: dict[str, str]) -> Manifest:
        return _Index(objects, prefix, columns, chosen, config).build(notes)

    return indexed_once(objects, options, index, saved_at, config)


class _Index:
    def __init__(
        self,
        objects: Manifest,
        prefix: str,
        columns: list[str] | None,
        chosen: RowFilter | None,
        config: StoreConfig | None,
    ) -> None:
        self._objects, self._prefix, self._columns, self._filter = objects, prefix, columns, chosen
        self._places = [located(objects, number, config) for number in range(len(objects))]
        self._folders = [partitions_in(prefix + objects.key(n)) for n in range(len(objects))]
        self._partitions = _partition_schema(self._folders)
        self._schemas: dict[Any, str] = {}  # each with the first file that has it
        self._classes: dict[tuple[str, ...], str] = {}  # the column and its names; likewise
        self._names = dict.fromkeys(self._partitions.names)
        self._layouts: dict[str, int] = {}
        self._pieces, self._rows = list(objects.pieces("objects")), list[Any]()
        self._probes: list[tuple[Store, ObjectInfo, int, int]] = []

    def build(self, notes: dict[str, str]) -> Manifest:
        pa, root = arrow()[0], self._objects.root
        futures = (Future(_read_footer, *place) for place in self._places)
        with Progress(f"Indexing {root}", total=len(self._places)) as progress:
            for number, footer in enumerate(storage.run_all(futures, ahead=_FOOTERS_AT_ONCE)):
                with _reading(*self._places[number]):
                    self._add(number, footer)
                progress.advance()
        schema = self._unified()
        wanted = [*(self._columns or ()), *(self._filter.lacking if self._filter else ())]
        if unknown := [name for name in wanted if name not in self._names]:
            raise ConfigError(f"{root} has no column {unknown[0]!r}; there are {[*self._names]}")
        schema = pa.schema([schema.field(name) for name in self._columns or schema.names])
        if not self._rows:
            raise DataError(f"{root} has no rows" + " that pass the filter" * bool(self._filter))
        if len(self._classes) > 1:
            (one, first), (other, second), *_ = self._classes.items()
            raise DataError(f"{first} has the classes {one[1:9]}, but {second} has {other[1:9]}")
        label, *classes = next(iter(self._classes), ("",))
        serialized = base64.b64encode(schema.serialize()).decode()
        types = str([(field.name, field.type) for field in schema])
        described = {
            "schema": serialized,
            "layouts": list(map(json.loads, self._layouts)),
            "prefix": self._prefix,
            "files": [field.name for field in schema if _is_file(field.type)],
            "classes": classes,
            "digest": hashlib.sha256(types.encode()).hexdigest()[:16],
        }
        notes |= {"parquet": json.dumps(described), "held_bytes": str(self._page_bytes())}
        notes |= {"label": label} if label else {}
        pieces = self._pieces + self._chosen_rows()
        return Manifest.build(root, pieces, classes, self._objects.skipped, notes, Parquet.name)

    def _add(self, number: int, data: bytes) -> None:
        (pa, pq), (store, info) = arrow(), self._places[number]
        footer = Footer(data, pq.ParquetFile(pa.BufferReader(MAGIC + data)), info.size)
        uri, metadata, schema = store.uri(info.key), footer.metadata, footer.schema
        if len(set(schema.names)) < len(schema):
            raise DataError(f"{uri} has two columns of one name: {schema.names}")
        names = [name for name in schema.names if name in (self._columns or schema.names)]
        self._schemas.setdefault(pa.schema(list(map(schema.field, names))), uri)
        self._names |= dict.fromkeys(schema.names)
        if classes := _classes_in(metadata.metadata or {}, names):
            self._classes.setdefault(classes, uri)
        layout = footer.layout(names)
        layout_number = self._layouts.setdefault(json.dumps(layout), len(self._layouts))
        kept: dict[int, Any] = dict.fromkeys(range(metadata.num_row_groups))
        if self._filter:
            texts = ((f, pa.scalar(self._folders[number].get(f.name))) for f in self._partitions)
            values = {field.name: text.cast(field.type) for field, text in texts}
            kept = self._filter.apply(store, info, footer, values)
        found: list[tuple[Any, ...]] = []
        counts = (metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))
        firsts = list(accumulate(counts, initial=1))
        for at, passing in kept.items():
            if not (rows := (group := metadata.row_group(at)).num_rows):
                continue
            parts, chunks = map(group.column, layout["leaves"]), footer.chunks(at, layout["leaves"])
            size = sum(max(p.total_uncompressed_size, _BYTES_A_VALUE * p.num_values) for p in parts)
            if size > rows * store.budget:
                raise DataError(
                    f"{uri}, row group {at}, has rows of {format_bytes(size // rows)}. To read it, "
                    "raise memory_budget_mib in tb.StoreConfig"
                )
            if size > LARGEST_WHOLE and len(self._probes) < _FILES_PROBED and not found:
                start, length, dictionary, *_ = max(chunks, key=lambda chunk: chunk.length)
                self._probes.append((store, info, start + dictionary, start + length))
            note = json.dumps([layout_number, *chunks], separators=(",", ":"))
            offset = chunks[0].start if chunks else at
            stored = sum(chunk.length for chunk in chunks)
            found.append((number, offset, stored, rows, max(size, rows), firsts[at], note))
            self._rows.append(range(rows) if passing is None else (passing, rows))
        if found:
            self._pieces.append(pack(**dict(zip(_COLUMNS, zip(*found, strict=True), strict=True))))

    def _unified(self) -> Any:
        pa, ((schema, first), *others) = arrow()[0], self._schemas.items()
        for other, uri in others:
            try:
                schema = pa.unify_schemas([schema, other], promote_options="permissive")
            except pa.ArrowException as error:
                raise DataError(
                    f"the columns of {uri} do not fit those of {first} or another file: {error}. "
                    "Choose the files with a pattern, or the columns with columns="
                ) from None
        return pa.schema([*schema, *(f for f in self._partitions if f.name not in schema.names)])

    def _chosen_rows(self) -> list[Any]:
        """Nothing, unless the filter passes only some rows of a row group."""
        pieces, first = [], 0
        for each in self._rows if any(type(each) is tuple for each in self._rows) else ():
            passing, count = each if type(each) is tuple else (np.arange(len(each)), len(each))
            pieces.append(pack(rows=first + passing))
            first += count
        return pieces

    def _page_bytes(self) -> int:
        """What reading a large row group holds. Most writers' pages have 1 MiB, DuckDB's 100."""
        most = 0
        futures = [
            Future(s.read, i, start, min(stop, start + 64)) for s, i, start, stop in self._probes
        ]
        for (store, info, start, _), head in zip(
            self._probes, storage.run_all(futures), strict=True
        ):
            with _reading(store, info):
                most = max(most, page_size(head))
            if most > store.budget:
                raise DataError(
                    f"{store.uri(info.key)} has a page of {format_bytes(most)} at byte {start:,}. "
                    "To read it, raise memory_budget_mib in tb.StoreConfig"
                )
        return 2 * most


def _read_footer(store: Store, info: ObjectInfo) -> Op[bytes]:
    """With its length and the magic after it."""
    tail = yield from store.read(info, max(0, info.size - _FIRST_GUESS), info.size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(MAGIC) or length > min(info.size - len(MAGIC), _LONGEST_FOOTER):
        start = yield from store.read(info, 0, min(info.size, len(MAGIC)))
        reasons = {
            MAGIC: f"is cut off or damaged at its end, byte {info.size:,}",
            b"PARE": "is encrypted",
        }
        reason = reasons.get(start, f"is not Parquet: it starts with {start!r}")
        raise DataError(f"{store.uri(info.key)} {reason}")
    if length > len(tail):
        tail = (yield from store.read(info, info.size - length, info.size - len(tail))) + tail
    return tail[-length:]


@contextlib.contextmanager
def _reading(store: Store, info: ObjectInfo) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{store.uri(info.key)} cannot be read as Parquet: {error}") from error


def _partition_schema(folders: list[dict[str, str | None]]) -> Any:
    """As pyarrow has it: whole numbers if all of a column's are, and else text."""
    pa, are_numbers = arrow()[0], dict[str, bool]()
    for name, text in (pair for each in folders for pair in each.items()):
        is_number = text is None or bool(re.fullmatch(r"-?[0-9]{1,9}", text))
        are_numbers[name] = are_numbers.get(name, True) and is_number
    return pa.schema(
        [(name, pa.int32() if fits else pa.string()) for name, fits in are_numbers.items()]
    )


def _is_file(kind: Any) -> bool:
    """How the Hugging Face Hub stores a picture or a sound."""
    return arrow()[0].types.is_struct(kind) and sorted(f.name for f in kind) == ["bytes", "path"]


def _classes_in(notes: dict[bytes, bytes], columns: list[str]) -> tuple[str, ...]:
    """The column with the label, and its classes, as the `datasets` library has noted them."""
    features = json.loads(notes.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    for name in sorted(columns, key=lambda name: not name.startswith("label")):
        if isinstance(kind := features.get(name), dict) and kind.get("_type") == "ClassLabel":
            names = list(map(str, kind.get("names", ())))
            # ImageNet has two classes called "crane".
            counts = dict.fromkeys(names, 0)
            for at, each in enumerate(names):
                counts[each] += 1
                names[at] += f" ({counts[each]})" * (counts[each] > 1)
            return name, *names
    return ()
