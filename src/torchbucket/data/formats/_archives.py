"""Indexing the members of zip files and tar files."""

from __future__ import annotations

import json
import posixpath
import re
import stat
import tarfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from torchbucket._errors import ConfigError, DataError, Error
from torchbucket._util.archive_formats import DAMAGE, ZIP_STARTS, tar_entries, zip_entries, zip_mode
from torchbucket._util.progress import format_bytes
from torchbucket.data.manifest._columns import Piece, pack
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.manifest._scanning import Note, indexed_once, scan_objects
from torchbucket.storage import BLOCK, Reader, Selection, StoreConfig, Uri

ARCHIVES = ("*.zip", "*.tar", "*.tgz", "*.tar.*z", "*.tar.bz2", "*.tar.zst", "*.tzst")
_WEBDATASET_NOTES = re.compile(r"__[^/]*__(/|$)")
_PART_OF_A_NAME = re.compile(r"[\d\s.].*\.")  # such as "1.jpg", or " bernard.jpg" after "St"
_WORD_AND_TYPE = re.compile(r"([a-z_]{3,}\.)?\w+")
_MOST_LIKELY_FIELDS = 32
_LARGEST_UNZIPPED = 2 << 30
_LONGEST_ZIP_HEADER = 30 + 2 * 0xFFFF
_LONGEST_TAR_NOTE = 1 << 20
_LONGEST_READ_THROUGH = 8 << 20  # beyond it, another request is quicker


class _Member(NamedTuple):
    name: str
    offset: int
    length: int
    unzipped_size: int = 0
    crc32: int = 0
    problem: str = ""  # why it cannot be read


class _Contents(NamedTuple):
    """Of one archive. The piece's labels index `folders`, and its fields `fields`."""

    is_zip: bool
    piece: Piece
    folders: list[str]
    fields: list[str]
    skipped: int


def index_archives(
    uris: Uri | Iterable[Uri],
    selection: Selection,
    by_stem: bool | None,
    encoding: str,
    saved_at: Uri | None,
    config: StoreConfig | None,
) -> Manifest:
    objects = find_objects(uris, config, Selection(ARCHIVES), saved_at)

    def scan(file: Reader, note: Note) -> _Contents:
        return _contents(file, note, selection, by_stem, encoding)

    def index(notes: dict[str, str]) -> Manifest:
        archives, more, held = scan_objects(objects, config, scan, unpack=True)
        manifest = _join(objects, archives, more, notes | held)
        names = (manifest.text("names", file) for file in range(len(manifest.columns["offsets"])))
        place = objects.root + objects.key(0) * (len(objects) == 1)
        selection.require_effect(names, place)
        selection.warn_of_unknown_names(place)
        return manifest

    options = ["archives", selection, by_stem] + [encoding] * (encoding != "utf-8")
    manifest = indexed_once(objects, options, index, saved_at, config)
    if by_stem is None and manifest.field_names:
        _check_grouping(manifest)
    return manifest


def _join(
    objects: Manifest, archives: list[_Contents], more: list[Piece], notes: dict[str, str]
) -> Manifest:
    skipped = sum(archive.skipped for archive in archives)
    if len({archive.is_zip for archive in archives}) > 1:
        raise DataError(
            f"{objects.root} has both zip and tar files; choose with '*.zip' or '*.tar'"
        )
    folders = {folder for archive in archives for folder in archive.folders}
    if not folders:
        raise DataError(
            f"{objects.root}{objects.key(0)} has no samples; {skipped:,} members are hidden, links "
            "or left out by the patterns"
        )
    class_of = _classes_of(folders)
    classes = sorted(set(class_of.values()) - {""})
    fields = sorted({field for archive in archives for field in archive.fields})
    label_of = {"": -1} | {name: label for label, name in enumerate(classes)}
    field_of = {name: number for number, name in enumerate(fields)}
    pieces = [*objects.pieces("objects"), *more]
    for number, (_, piece, own_folders, own_fields, *_) in enumerate(archives):
        labels = np.array([label_of[class_of[folder]] for folder in own_folders], np.int32)
        piece |= pack(
            objects=np.full(len(piece["offsets"]), number), labels=labels[piece["labels"]]
        )
        if fields:
            piece["fields"] = np.array([field_of[f] for f in own_fields], np.int32)[piece["fields"]]
        pieces.append(piece)
    notes = notes | ({"fields": json.dumps(fields)} if fields else {})
    format = "zip" if archives[0].is_zip else "tar"
    return Manifest.build(objects.root, pieces, classes, skipped, notes, format)


def _check_grouping(manifest: Manifest) -> None:
    """Stop if what follows the first dots looks like part of the names, and not like fields.

    For example, `leaf1.1.jpg` and `leaf1.2.jpg` may be two views of a sample, or two samples.
    """
    fields = manifest.field_names
    is_ragged = len(manifest.columns["fields"]) != len(manifest) * len(fields)
    are_of_one_type = len(fields) > 1 and len({field.rpartition(".")[2] for field in fields}) == 1
    doubtful = [field for field in fields if _PART_OF_A_NAME.match(field)]
    if are_of_one_type:  # as in "input.npy" and "output.npy", but not in "a.jpg" and "b.jpg"
        doubtful += [field for field in fields if is_ragged or not _WORD_AND_TYPE.fullmatch(field)]
    if doubtful or len(fields) > _MOST_LIKELY_FIELDS:
        file = manifest.columns["fields"].tolist().index(fields.index((doubtful or fields)[-1]))
        raise ConfigError(
            f"{manifest.root}{manifest.key(0)} has members such as "
            f"{manifest.text('names', file)!r}, so it is unclear what a sample is. Pass "
            f"by_stem=False (--no-by-stem) to make each of the {len(manifest.columns['fields']):,} "
            "members a sample, or by_stem=True (--by-stem) to group them by their names up to the "
            f"first dot, into {len(manifest):,} samples with fields such as {fields[:5]}"
        )
    if is_ragged:
        warnings.warn(
            f"members were grouped by their names up to the first dot, and not all samples in "
            f"{manifest.root} have all of the fields {fields}. If that is right, pass by_stem=True",
            stacklevel=2,
        )


def _classes_of(folders: set[str]) -> dict[str, str]:
    """A folder's class is its name at the first depth where the folders differ, or end."""
    parts = {folder: folder.split("/") if folder else [] for folder in folders}
    depth, deepest = 0, max(map(len, parts.values()))
    while depth + 1 < deepest and len({p[depth] for p in parts.values() if p[depth:]}) == 1:
        depth += 1
    return {folder: "".join(names[depth : depth + 1]) for folder, names in parts.items()}


def _contents(
    file: Reader, note: Note, selection: Selection, by_stem: bool | None, encoding: str
) -> _Contents:
    is_zip = isinstance(file, Reader) and (
        file.read(8).startswith(ZIP_STARTS) or file.key.lower().endswith(".zip")
    )
    by_stem = not is_zip if by_stem is None else by_stem
    try:
        found = list(_zip_members(file, encoding) if is_zip else _tar_members(file, note, encoding))
    except Error:
        raise
    except DAMAGE as error:
        if isinstance(error.__context__, Error):  # zipfile hides any OSError
            raise error.__context__ from None
        raise DataError(f"{file.uri} is damaged, or no zip or tar file: {error}") from error
    above = f"{file.key}/", f"{file.uri}/"
    members = [member for member in found if member and selection.accepts(member.name, *above)]
    if bad := next((member for member in members if member.problem), None):
        raise DataError(f"{file.uri}/{bad.name} {bad.problem}. Pack it again with `zip -0 -r`")
    folders: dict[str, int] = {}
    fields: dict[str, int] = {}
    piece: Piece = {}
    firsts = members
    if by_stem:
        samples = _grouped(members)
        members = [member for sample in samples for member in sample.values()]
        firsts = [next(iter(sample.values())) for sample in samples]
        numbers = [fields.setdefault(field, len(fields)) for sample in samples for field in sample]
        piece |= pack(file_ends=list(map(len, samples)), fields=numbers)
    names, offsets, lengths, sizes, crc32s, _ = zip(*members, strict=True) if members else [()] * 6
    labels = [folders.setdefault(m.name.rpartition("/")[0], len(folders)) for m in firsts]
    piece |= pack(names=names, offsets=offsets, lengths=lengths, labels=labels)
    if is_zip:
        piece |= pack(unzipped_sizes=sizes, crc32s=crc32s)
    return _Contents(is_zip, piece, list(folders), list(fields), len(found) - len(members))


def _grouped(members: list[_Member]) -> list[dict[str, _Member]]:
    """By WebDataset's rule: `a/b.seg.png` is the field `seg.png` of the sample `a/b`.

    A sample's members need not be adjacent, since tar does not sort a folder.
    """
    samples: list[dict[str, _Member]] = []
    latest: dict[str, dict[str, _Member]] = {}
    for member in members:
        dot = member.name.find(".", member.name.rfind("/") + 1)
        if dot < 0 or _WEBDATASET_NOTES.match(member.name):
            continue
        stem, field = member.name[:dot], member.name[dot + 1 :].lower()
        if stem not in latest or field in latest[stem]:
            latest[stem] = {}
            samples.append(latest[stem])
        latest[stem][field] = member
    return samples


def _plain(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _zip_members(file: Reader, encoding: str) -> Iterator[_Member | None]:
    """None stands for a link. A range starts at the member's own header, of unknown length."""
    with zipfile.ZipFile(file) as archive:
        entries = list(zip_entries(archive, encoding, file.uri))
        ends = [*(entry.header_offset for entry, _ in entries[1:]), archive.start_dir]
    for (entry, name), end in zip(entries, ends, strict=False):
        if name.endswith("/"):
            continue
        is_stored = entry.compress_type == zipfile.ZIP_STORED
        problem = ""
        if entry.flag_bits & 1:
            problem = "has a password"
        elif not is_stored and entry.compress_type != zipfile.ZIP_DEFLATED:
            problem = f"is compressed with method {entry.compress_type}, not with deflate"
        elif not is_stored and entry.file_size > _LARGEST_UNZIPPED:
            problem = f"is compressed and larger than {format_bytes(_LARGEST_UNZIPPED)}"
        if not 0 <= entry.header_offset < end - entry.compress_size <= file.size:
            raise zipfile.BadZipFile(f"{name} lies outside it, or across another member")
        length = min(end - entry.header_offset, _LONGEST_ZIP_HEADER + entry.compress_size)
        member = _Member(
            _plain(name), entry.header_offset, length, entry.file_size, entry.CRC, problem
        )
        yield None if stat.S_ISLNK(zip_mode(entry)) else member


def _tar_members(file: Reader, note: Note, encoding: str) -> Iterator[_Member | None]:
    """None stands for a link to something outside, or a device."""
    known: dict[str, _Member] = {}
    file.seek(0)
    with tarfile.TarFile(fileobj=_Headers(file), encoding="utf-8") as archive:  # type: ignore[arg-type]
        for entry in tar_entries(archive, encoding, file.uri):
            note(entry.offset)
            name = _plain(entry.name)
            if entry.issparse():
                raise DataError(f"{file.uri}/{name} is a sparse file; run tar without --sparse")
            if entry.isreg():
                if entry.size < 0:
                    raise tarfile.ReadError(f"{name} has a negative size")
                if entry.size > _LARGEST_UNZIPPED and not isinstance(file, Reader):
                    raise DataError(
                        f"{file.uri}/{name} is larger than {format_bytes(_LARGEST_UNZIPPED)}, "
                        "and would be unpacked in memory. Upload the archive decompressed"
                    )
                known[name] = _Member(name, entry.offset_data, entry.size)
                yield known[name]
            elif entry.islnk():  # how tar stores a second name for the same file
                original = known.get(_plain(entry.linkname))
                yield original and original._replace(name=name)
            elif not entry.isdir():
                yield None


class _Headers:
    """What tarfile reads from. It reads through short skips, so that reading ahead goes on."""

    def __init__(self, file: Reader) -> None:
        self._file, self.tell = file, file.tell

    def seek(self, position: int) -> None:
        file = self._file
        if position - file.tell() < _LONGEST_READ_THROUGH:
            for on_the_way in range(file.tell() + BLOCK, position, BLOCK):
                file.seek(on_the_way)
                file.read(1)
        file.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_TAR_NOTE:
            raise tarfile.ReadError(f"a header claims to have {size} bytes")
        return self._file.read(size)
