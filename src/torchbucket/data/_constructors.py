"""The `from_` methods of `ObjectDataset`. Each has a manifest made, and opens that."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torchbucket._util.digest import digest_of
from torchbucket._util.ranks import find_ranks
from torchbucket._util.text import require_encoding
from torchbucket.data._unindexed import are_slow_to_index
from torchbucket.data.formats._archives import index_archives
from torchbucket.data.formats._format import Format, index_chunks
from torchbucket.data.formats._lines import encoding_of_lines, find_text_files, index_lines
from torchbucket.data.formats._pairs import index_pairs
from torchbucket.data.formats._parquet_index import index_parquet
from torchbucket.data.formats._registry import require_format
from torchbucket.data.formats._table_formats import Table
from torchbucket.data.formats._table_labels import Labels
from torchbucket.data.formats._tables import index_table
from torchbucket.data.formats._tokens import index_tokens
from torchbucket.data.lanes._files import TextFiles
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._indexing import (
    from_first_rank,
    index_folder,
    index_objects,
    load_manifest,
)
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._splits import folders_below
from torchbucket.storage import Patterns, Selection, StoreConfig, Uri

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Self

Transform = Callable[[Any], Any]


class Constructors:
    """The part of `ObjectDataset` that finds its samples."""

    _manifest: Manifest
    _name_prefix: str

    if TYPE_CHECKING:

        def __init__(self, *arguments: Any, **options: Any) -> None: ...

    @classmethod
    def from_prefix(
        cls,
        uri: Uri,
        *,
        transform: Transform | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        hidden: bool = False,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of all objects under a folder, in the order of their keys' UTF-8 bytes.

        An item's `label` is the index in `classes` of the first folder below `uri` that holds it,
        or None for an object in no such folder.

        Args:
            uri: The folder, as a URI or a local path. `flowers` never matches `flowers_old/`.
            transform: A function that gets each `Item`, and returns the sample. With None, that is
                the sample itself.
            include: One or more shell patterns, such as `"*.{jpg,png}"`, for the keys to keep. They
                are relative to the folder, case is ignored, and `*` also matches `/`. A folder's
                name stands for all that is in it, and `**/name` for that name at any depth. None
                keeps all.
            exclude: Patterns of the same kind for keys to leave out. None leaves none out.
            hidden: Whether to keep names that start with a dot, `__MACOSX`, `Thumbs.db` and
                `desktop.ini`.
            classes: The class names in the order of their labels. With None they are the names
                found, sorted. Give a validation set the training set's, in case it lacks one.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: The folder is empty or does not exist.
            DataError: All of its objects are hidden, or left out by the patterns.
            ConfigError: It has a class that `classes` lacks, or a pattern of `exclude` matches only
                at a greater depth, and so needs `**/` before it.
        """
        selection = Selection(include, exclude, hidden)
        manifest = from_first_rank(lambda: index_folder(uri, config, selection), group)
        return cls(manifest, transform, config, classes)

    @classmethod
    def from_objects(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of these objects, in this order.

        Each is looked up now, so that a missing one fails early. The items have no labels.

        Args:
            uris: One or more URIs or local paths, which may be in different buckets. In a web
                address, `{a,b}` and `{000..127}` stand for several.
            transform: A function that gets each `Item`, and returns the sample. With None, that is
                the sample itself.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: An object does not exist.
            ConfigError: No URI was given.
        """
        manifest = from_first_rank(lambda: index_objects(uris, config, pin=True), group)
        return cls(manifest, transform, config)

    @classmethod
    def from_archive(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        hidden: bool = False,
        by_stem: bool | None = None,
        encoding: str = "utf-8",
        classes: Sequence[str] | None = None,
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of the members of zip files or tar files, without unpacking them.

        Samples come in the archives' own order, and symbolic links are skipped. A member's class is
        its folder at the first depth where the folders differ. Indexing reads a zip's directory,
        and reads a tar through once.

        A zip's members must be stored or deflated, and have no password. A tar may be compressed
        with gzip, zstd, bzip2 or xz, if its suffix says so. A member that has to be decompressed
        may have up to 2 GiB.

        Args:
            uris: An archive, a folder of them, a pattern, or a list of those. In a pattern, `*`
                stays within a folder, `**/` stands for any folders, `{a,b}` for either, and
                `{000..127}` counts.
            transform: A function that gets each `Item`, or each dict of them (see `by_stem`), and
                returns the sample. With None, that is the sample itself.
            include: One or more shell patterns, such as `"*.jpg"`, for the names of the members to
                keep. Case is ignored, and `*` also matches `/`. None keeps all.
            exclude: Patterns of the same kind for members to leave out. None leaves none out.
            hidden: Whether to keep names that start with a dot, `__MACOSX`, `Thumbs.db` and
                `desktop.ini`.
            by_stem: Whether members whose names agree up to the first dot are one sample, as in
                WebDataset: `a.jpg` and `a.cls` give `{"jpg": item, "cls": item}`. None means yes
                for tar files and no for zip files.
            encoding: The encoding of names that the archive does not mark as UTF-8, such as
                `"gb18030"` or `"cp437"`.
            classes: The class names in the order of their labels. With None they are the names
                found, sorted. Give a validation set the training set's, in case it lacks one.
            manifest: A URI at which to keep the index, so that other machines need not build it. It
                is built again when a file or an option has changed. With None it is kept only on
                this machine, in `~/.cache/torchbucket`.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: A URI names nothing.
            DataError: An archive is damaged or has a member that cannot be read, there are both zip
                and tar files, or no member is left.
            ConfigError: Names such as `leaf1.1.jpg` leave in doubt what a sample is, and `by_stem`
                is None. Or there is a class that `classes` lacks.
        """
        selection = Selection(include, exclude, hidden)
        encoding, uris = require_encoding(encoding), _listed(uris)
        found = from_first_rank(
            lambda: index_archives(uris, selection, by_stem, encoding, manifest, config), group
        )
        return cls(found, transform, config, classes)._named_from(uris)

    @classmethod
    def from_lines(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        transform: Transform | None = None,
        encoding: str = "utf-8",
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of the lines of text files, such as JSON Lines.

        Each line that is not blank is an `Item`, in UTF-8 and without its line end. The item's
        `uri` ends in a colon and the line's number. Lines may end in LF, CRLF or CR, and may have
        up to 64 MiB. Files may be compressed with gzip, zstd, bzip2 or xz, if their suffix says so.

        The files are read through once, to index them. But without `manifest`, compressed files of
        over 16 MiB in all are not indexed: a `Loader` starts on them at once, and has no length.
        They are indexed only when something needs indices, such as `len` or `split`.

        Args:
            uris: A file, a folder, a pattern, or a list of those. In a pattern, `*` stays within a
                folder, `**/` stands for any folders, `{a,b}` for either, and `{000..127}` counts.
                In a folder, names that start with a dot or `_`, or end in `.manifest`, are left
                out.
            transform: A function that gets each line's `Item`, and returns the sample. With None,
                that is the sample itself.
            encoding: The encoding of the files that have no byte order mark.
            manifest: A URI at which to keep the index, so that other machines need not build it. It
                is built again when a file or an option has changed. With None it is kept only on
                this machine, in `~/.cache/torchbucket`.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: A URI names nothing.
            DataError: A file is damaged, is not text in that encoding, or is one JSON document, or
                there is no line. For files that are not indexed, most of this shows only when they
                are read.
        """
        encoding, uris = encoding_of_lines(require_encoding(encoding)), _listed(uris)
        objects = from_first_rank(lambda: find_text_files(uris, config, manifest), group)
        index = partial(index_lines, objects, encoding, manifest, config)
        if (
            (unindexed := cls._unindexed_class())
            and manifest is None
            and are_slow_to_index(objects)
        ):
            files = TextFiles(objects, encoding, config)
            return unindexed(files, transform, partial(_indexed, cls, index, uris, config))
        found = from_first_rank(index, group)
        return cls(found, transform, config)._named_from(uris)

    @classmethod
    def from_parquet(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of the rows of Parquet files. This needs pyarrow.

        A row is a dict with the values that pyarrow gives. Folders such as `lang=en/` count as
        columns, and a column that a file lacks is None. A picture or a sound as the Hugging Face
        Hub stores it becomes an `Item`, and the Hub's class names become `classes`. Indexing reads
        only the files' footers, and the columns of a filter where their statistics do not decide.

        Args:
            uris: A file, a folder, a pattern, or a list of those. In a pattern, `*` stays within a
                folder, `**/` stands for any folders, `{a,b}` for either, and `{000..127}` counts.
                In a folder, names that start with a dot or `_` are left out, and so are `.crc`,
                `.json`, `.manifest`, `.md`, `.txt` and `.yaml` files.
            columns: The names of the columns to fetch. None fetches all.
            filter: The rows to keep, as a list of conditions such as `[("score", ">", 3)]`, or as
                an expression such as `pyarrow.compute.field("score") > 3`. None keeps all.
            transform: A function that gets each row's dict, and returns the sample. With None, that
                is the sample itself.
            classes: The class names in the order of their labels. With None they are the files'
                own.
            manifest: A URI at which to keep the index, so that other machines need not build it. It
                is built again when a file or an option has changed. With None it is kept only on
                this machine, in `~/.cache/torchbucket`.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: A URI names nothing.
            DataError: A file is damaged, its columns or classes do not fit those of another, a row
                or a page is larger than the store's `memory_budget_mib`, or no row is left.
            ConfigError: A column does not exist, the filter does not fit, or pyarrow is not
                installed.
        """
        uris = _listed(uris)
        found = from_first_rank(
            lambda: index_parquet(uris, columns, filter, manifest, config), group
        )
        return cls(found, transform, config, classes)._named_from(uris)

    @classmethod
    def from_tokens(
        cls,
        uris: Uri | Iterable[Uri],
        *,
        length: int,
        dtype: Any = None,
        transform: Transform | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of token files, cut into int64 tensors of one length.

        The samples of a file follow one another without overlap, and a shorter rest is left out.
        The files must not be compressed.

        Args:
            uris: A file, a folder, a pattern, or a list of those. The files may be `.npy` files,
                Megatron's `.bin` files with their `.idx` beside them, or raw tokens. From a folder,
                the `.bin` and `.npy` files are taken.
            length: How many tokens a sample has.
            dtype: The type of the tokens in raw files, such as `"uint16"`. With None, every file
                must have a header or an `.idx` that tells it.
            transform: A function that gets each tensor, and returns the sample. With None, that is
                the sample itself.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: A URI names nothing.
            ConfigError: `dtype` is needed and not given, or contradicts a file.
            DataError: A file is damaged or does not hold whole numbers, or none has `length`
                tokens.
        """
        uris = _listed(uris)
        found = from_first_rank(lambda: index_tokens(uris, length, dtype, config), group)
        return cls(found, transform, config)._named_from(uris)

    @classmethod
    def from_pairs(
        cls,
        uri: Uri,
        patterns: Mapping[str, str],
        *,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of files that belong together, such as an image and its mask.

        A sample is a dict with an `Item` for each pattern. Files without a partner are left out
        with a warning, and are listed in `orphans`.

        Args:
            uri: The folder, as a URI or a local path.
            patterns: Two or more patterns by name, such as `{"image": "images/*", "mask":
                "masks/*_mask.png"}`. The one `*` in each is the stem that a sample's files share.
                If the stem has folders, the first is the class. A pattern without an extension
                takes any, and a file that fits two patterns belongs to the more particular.
            transform: A function that gets each dict of items, and returns the sample. With None,
                that is the sample itself.
            classes: The class names in the order of their labels. With None they are the names
                found, sorted. Give a validation set the training set's, in case it lacks one.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: The folder is empty or does not exist.
            DataError: A pattern matches nothing or two files of one sample, or no files belong
                together.
            ConfigError: A pattern is malformed, or there is a class that `classes` lacks.
        """
        manifest = from_first_rank(lambda: index_pairs(uri, patterns, config), group)
        dataset = cls(manifest, transform, config, classes)
        if (orphans := dataset.orphans) and not find_ranks().rank:
            warnings.warn(
                f"{manifest.root} has files without a partner, which are left out: {orphans[:5]}. "
                f"The dataset's `orphans` lists them all ({len(orphans):,})",
                stacklevel=2,
            )
        return dataset

    @classmethod
    def from_table(
        cls,
        uri: Uri,
        *,
        files: str | Sequence[str],
        label: str | None = None,
        root: Uri | None = None,
        columns: Sequence[str] | None = None,
        missing: str | int | Sequence[str | int] = (),
        encoding: str = "utf-8",
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset from a CSV, TSV or JSON Lines table that names each sample's files.

        A sample is the row as a dict. Cells that are neither files nor the label stay text, or what
        JSON made them. The table is read whole, which takes about 1 KB of memory a row for a
        moment, and each file that it names is looked up now.

        Args:
            uri: The table, as a URI or a local path.
            files: The name of each column whose cells are paths or URIs. Each such cell becomes an
                `Item`.
            label: The name of the column with the class, or None if there is none. Its cells become
                indices into `classes`, or None where they are empty. Whole numbers from 0 up stay
                as they are.
            root: The folder that relative paths start from. With None it is the table's own.
            columns: The names of the columns of a table that has no header. With None, the first
                row has them.
            missing: One or more labels that stand for none, such as `"NA"` or -1.
            encoding: The table's encoding, if it has no byte order mark.
            transform: A function that gets each row's dict, and returns the sample. With None, that
                is the sample itself.
            classes: The class names in the order of their labels. They may also name labels that
                are numbers. With None they are the names found, sorted.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: The table, or a file that it names, does not exist.
            DataError: The table is malformed, has no rows or lacks a column. Or a label is in
                doubt, such as `NA` among numbers, or two that differ only in case or spaces.
            ConfigError: `files` and `label` do not name different columns, or there is a class that
                `classes` lacks.
        """
        table = Table(uri, columns, require_encoding(encoding))
        labels = Labels(label, classes, missing)
        manifest = from_first_rank(lambda: index_table(table, files, labels, root, config), group)
        return cls(manifest, transform, config, classes)._named_from([root or uri])

    @classmethod
    def from_format(
        cls,
        uris: Uri | Iterable[Uri],
        format: Format,
        *,
        transform: Transform | None = None,
        manifest: Uri | None = None,
        config: StoreConfig | None = None,
        group: ProcessGroup | None = None,
    ) -> Self:
        """Make a dataset of the rows of files in a format of your own.

        Args:
            uris: A file, a folder, a pattern, or a list of those. In a pattern, `*` stays within a
                folder, `**/` stands for any folders, `{a,b}` for either, and `{000..127}` counts.
                From a folder, the files that match `format.include` are taken.
            format: An instance of your subclass of `Format`. A change to its code or its attributes
                has the files indexed again.
            transform: A function that gets each row that the format decodes, and returns the
                sample. With None, that is the sample itself.
            manifest: A URI at which to keep the index, so that other machines need not build it. It
                is built again when a file or an option has changed. With None it is kept only on
                this machine, in `~/.cache/torchbucket`.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.
            group: A process group whose first rank finds the samples for all. Every rank in it must
                make this call. With None, each process finds them itself.

        Returns:
            The dataset.

        Raises:
            NotFoundError: A URI names nothing.
            DataError: The format fails on a file, or finds no rows at all.
            ConfigError: `format` is no `Format`, or has no name of its own.
        """
        require_format(format)
        uris = _listed(uris)
        find = partial(find_objects, uris, config, Selection(format.include), manifest)
        options = [format.name, digest_of(format)]  # other code may find other chunks
        found = from_first_rank(
            lambda: index_chunks(format, find(), options, {}, manifest, config), group
        )
        return cls(found, transform, config, format=format)._named_from(uris)

    @classmethod
    def from_manifest(
        cls,
        uri: Uri,
        *,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        format: Format | None = None,
        config: StoreConfig | None = None,
    ) -> Self:
        """Open a dataset that `torchbucket index` or `save_manifest` has saved, without listing.

        The objects are not looked at now. One that has changed or gone since the manifest was made
        is an error when it is read.

        Args:
            uri: The manifest, or the folder in which `torchbucket index` has left it.
            transform: A function that gets what the original dataset's transform would get, and
                returns the sample. With None, that is the sample itself.
            classes: The class names in the order of their labels. With None they are the
                manifest's.
            format: The `Format` of your own that the manifest was made with, or None for a built-in
                one.
            config: The endpoint, keys and limits for the store. With None they come from the
                environment.

        Returns:
            The dataset.

        Raises:
            NotFoundError: There is no manifest at `uri`.
            DataError: The file is no manifest, is damaged, or is of a later version.
            ConfigError: `format` is not the manifest's, or there is a class that `classes` lacks.
        """
        return cls(load_manifest(uri, config), transform, config, classes, format)

    @property
    def orphans(self) -> list[str]:
        """The keys, relative to the folder, of the files that `from_pairs` found no partner for."""
        count = len(self._manifest.columns.get("orphan_ends", ()))
        return [self._manifest.text("orphans", row) for row in range(count)]

    @classmethod
    def _unindexed_class(cls) -> Callable[..., Self] | None:
        """What stands in for this class while its files of lines have no index, if anything can."""
        return None

    def _named_from(self, uris: Sequence[Uri]) -> Self:
        """Have `split` name the samples from what the user gave, and not from the root."""
        self._name_prefix = folders_below(uris, self._manifest.root)
        return self


def _indexed(kind: Any, index: Callable[[], Manifest], uris: list[Uri], config: Any) -> Any:
    return kind(index(), None, config)._named_from(uris)


def _listed(uris: Uri | Iterable[Uri]) -> list[Uri]:
    return [uris] if isinstance(uris, str | os.PathLike) else list(uris)
