"""Finding the pictures at a URI: in folders, archives, tables, Parquet or a manifest."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchbucket import storage
from torchbucket._errors import DataError, NotFoundError
from torchbucket.data import (
    ARCHIVES,
    IMAGE_EXTENSIONS,
    Labels,
    ObjectDataset,
    Table,
    find_objects,
    index_table,
    read_table,
)
from torchbucket.storage import Selection, StoreConfig

_IMAGES = [f"*.{extension}" for extension in IMAGE_EXTENSIONS]
_ARCHIVES = Selection(ARCHIVES)
_TABLE = re.compile(r"\.(csv|tsv|jsonl)$", re.IGNORECASE)
_PATTERN = re.compile(r"\*|\{.*(,|\.\.).*\}")


@dataclass(frozen=True, kw_only=True)
class PictureFinder:
    """How to look for pictures.

    Attributes:
        is_for_predicting: A picture then needs no class folder, and one that a table names may be
            missing.
    """

    store: StoreConfig | None
    encoding: str
    is_for_predicting: bool
    image_column: str | None = None
    image_root: str | None = None
    columns: Sequence[str] | None = None

    def pictures_at(self, uri: str) -> ObjectDataset:
        """A sample is an item, or a dict with one. Nothing is fetched but the indexes."""
        store, key = storage.connect(uri, self.store)
        name = key.rpartition("/")[2]
        if store.is_local and storage.is_folder(store, key):
            return self._in_folder(uri)
        parts = str(storage.parse_uri(uri)).rstrip("/").split("/")
        for depth in range(len(parts), 3 * (not store.is_local), -1):
            archive = "/".join(parts[:depth])
            if _ARCHIVES.accepts(parts[depth - 1]) and self._is_no_folder(archive):
                return self._in_archives(archive, "/".join(parts[depth:]))
        if name.lower().endswith(".parquet"):
            return ObjectDataset.from_parquet(uri, config=self.store)
        if _TABLE.search(name):
            return self._in_table(uri)
        if _PATTERN.search(key):
            found = find_objects(uri, self.store, Selection(_IMAGES), None)
            return ObjectDataset(found, None, self.store)
        if is_picture(name):
            return ObjectDataset.from_objects(uri, config=self.store)
        return self._in_manifest(uri) if storage.file_at(store, key) else self._in_folder(uri)

    def _is_no_folder(self, uri: str) -> bool:
        """An unpacked archive often keeps its name."""
        try:
            return bool(_PATTERN.search(uri) or storage.file_at(*storage.connect(uri, self.store)))
        except NotFoundError:
            return True

    def _in_folder(self, uri: str) -> ObjectDataset:
        patterns = _IMAGES if self.is_for_predicting else [f"*/{pattern}" for pattern in _IMAGES]
        try:
            return ObjectDataset.from_prefix(uri, include=patterns, config=self.store)
        except DataError as error:  # it has files, but none of those
            return self._packed_in(uri, error)

    def _in_archives(self, uri: str, inner: str = "") -> ObjectDataset:
        """WebDataset's have a `.cls` beside each picture, and others have class folders."""
        found = find_objects(uri, self.store, _ARCHIVES, None)

        def members(uris: str, by_stem: bool, folder: str) -> ObjectDataset:
            include = [folder + pattern for pattern in (*_IMAGES, "*.cls")]
            return ObjectDataset.from_archive(
                uris, include=include, by_stem=by_stem, encoding=self.encoding, config=self.store
            )

        first = members(found.root + found.key(0), False, "")
        names, folder = _members_of(first), inner and f"{inner}/"
        if not any(name.startswith(folder) for name in names):
            folder = "/".join([*_top_of(names), folder])
        by_stem = any(name.endswith(".cls") for name in names)
        return members(uri, by_stem, folder) if by_stem or folder or len(found) > 1 else first

    def _in_table(self, uri: str) -> ObjectDataset:
        table, labels = Table(uri, self.columns, self.encoding), Labels(None, None, ())
        column, root = self.image_column or self._column_with_pictures(uri), self.image_root
        found = index_table(table, column, labels, root, self.store, self.is_for_predicting)
        return ObjectDataset(found, None, self.store)._named_from([root or uri])

    def _column_with_pictures(self, uri: str) -> str:
        name, rows = read_table(Table(uri, self.columns, self.encoding), (), self.store)
        if (row := next(rows, (0, None))[1]) is None:
            raise DataError(f"{name} has no rows")
        found = [n for n, cell in row.items() if is_picture(str(cell).strip().partition("?")[0])]
        if len(found) != 1 or is_picture(found[0]):
            raise DataError(
                f"{name} has the columns {list(row)[:20]}. Name the one with the pictures' files "
                "as image_column. Remove any title above the header; if there is no header, list "
                "all names in `columns`"
            )
        return found[0]

    def _packed_in(self, folder: str, error: DataError) -> ObjectDataset:
        """A folder without pictures may have them in other files."""
        try:
            found = find_objects(folder, self.store, Selection([*ARCHIVES, "*.parquet"]), None)
        except DataError:
            hint = (
                ""
                if self.is_for_predicting
                else ". Give the folder that has the class folders in it"
            )
            raise DataError(f"{error}{hint}") from None
        if any(found.key(n).lower().endswith(".parquet") for n in range(len(found))):
            return ObjectDataset.from_parquet(folder, config=self.store)
        return self._in_archives(folder)

    def _in_manifest(self, uri: str) -> ObjectDataset:
        try:
            return ObjectDataset.from_manifest(uri, config=self.store)
        except DataError as error:
            if "is not a manifest" not in str(error):
                raise
            raise DataError(
                f"cannot tell what {storage.parse_uri(uri)} is. Give a folder, a zip or tar file, "
                "a table (.csv, .tsv, .jsonl), .parquet, an idx file or a manifest"
            ) from None


def is_picture(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS and "." in name


def paths_in(dataset: ObjectDataset) -> list[str]:
    """Such as "daisy/1.jpg", whether that lies in a folder or under some in an archive."""
    if dataset._manifest.format not in ("zip", "tar"):
        above = dataset._name_prefix if "values" in dataset._manifest.columns else ""
        return [above + path for path in dataset._paths()]  # a table's are as it has them
    top = _top_of(paths := _members_of(dataset))
    depth = len(top) - (len(dataset.classes) == 1 and dataset.classes[0] in top[-1:])
    return [path.split("/", depth)[-1] for path in paths]


def _members_of(dataset: ObjectDataset) -> list[str]:
    manifest = dataset._manifest
    return [manifest.text("names", manifest.rows_of(n)[0]) for n in range(len(manifest))]


def _top_of(paths: Sequence[str]) -> list[str]:
    """The folders that all of them are in."""
    return list(os.path.commonprefix([path.split("/")[:-1] for path in paths]))  # noqa: RUF071
