"""Unpacking zip and tar archives, which are never trusted."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, NamedTuple, Protocol

from torchbucket._errors import DataError, Error, StoreError
from torchbucket._util.archive_formats import DAMAGE, ZIP_STARTS, tar_entries, zip_entries, zip_mode
from torchbucket._util.progress import Progress, format_bytes
from torchbucket.job._places import AS_OPENI
from torchbucket.storage import Destination, safe_name, translated

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_LEAST_LIMIT = 1 << 30
_COST_OF_A_MEMBER = 4096
_PIECE = 1 << 20


class Names(Protocol):
    def add(self, name: str, /) -> None: ...


class _Member(NamedTuple):
    name: str
    kind: str  # "file", "folder", "link" or "hard link"
    modified_s: float
    mode: int
    open: Callable[[], IO[bytes] | None]
    link: str = ""


def archive_stem(name: str) -> str | None:
    """The name without its suffix, if that is an archive's."""
    match = _SUFFIX.search(name)
    return name[: match.start()] if match and match.start() else None


def is_saved_by_torch(path: str) -> bool:
    """PyTorch's tutorials end a checkpoint's name in .tar, though it is a zip or a pickle."""
    with open(path, "rb") as file:
        return path.lower().endswith(".tar") and file.read(4).startswith((b"PK\3\4", b"\x80"))


def unpack(
    path: str, folder: str, max_expansion: float, title: str, names: Names, encoding: str = "utf-8"
) -> None:
    """`names` gets each member's name before that is written; a folder's ends in a slash.

    It may grow to `max_expansion` times its size or to 1 GiB, whichever is more.
    """
    limit = room = max(_LEAST_LIMIT, max_expansion * os.path.getsize(path))
    destination, links = Destination(folder), list[tuple[str, _Member]]()

    def spend(size: int) -> None:
        nonlocal room
        if (room := room - size) < 0:
            raise DataError(
                f"{title} grows beyond {format_bytes(limit)}; if that is right, raise max_expansion"
            )

    try:
        destination.make_folder(folder)
        members = _members(path, encoding, title)
        with Progress(f"Unpacking {title}") as bar, contextlib.closing(members):
            for member in members:
                if member.name.startswith("/"):
                    raise StoreError(f"{member.name!r} would be written outside the destination")
                spend(_COST_OF_A_MEMBER)
                name = safe_name(member.name)
                if not name or "__MACOSX" in name.split("/"):
                    continue
                names.add(name + "/" * (member.kind == "folder"))
                target = f"{folder}/{name}"
                if member.kind == "folder":
                    destination.make_folder(target)
                elif member.kind == "file":
                    _write(member, destination, target, spend)
                else:
                    links.append((target, member))  # last, so that no file is written through one
                bar.advance()
        _make_links(links, destination, folder)
    except DataError:
        raise
    except DAMAGE as error:
        if isinstance(error, RuntimeError):  # as zipfile raises if it needs a password
            raise DataError(f"{title} cannot be unpacked: {error}") from error
        raise DataError(f"{title} is damaged, or no archive: {error}") from error
    except OSError as error:
        cause = error if isinstance(error, Error) or not error.errno else translated(error, folder)
        raise (StoreError if error.errno else DataError)(
            f"cannot unpack {title}: {cause}"
        ) from error


def _write(
    member: _Member, destination: Destination, path: str, spend: Callable[[int], None]
) -> None:
    source, offset = member.open(), 0
    assert source
    with source, destination.create(path) as file:
        while piece := source.read(_PIECE):
            spend(len(piece))  # counted as it comes, since a header may lie
            file.write(piece, offset)
            offset += len(piece)
        modified_ns = int(min(max(member.modified_s, 0), 1 << 32) * 1e9)
        file.commit(modified_ns, 0o755 if member.mode & stat.S_IXUSR else None)


def _make_links(links: list[tuple[str, _Member]], destination: Destination, folder: str) -> None:
    made = []
    try:
        for path, member in links:
            parent = os.path.dirname(path)
            original = os.path.join(folder if member.kind == "hard link" else parent, member.link)
            if not destination.holds(original) or not destination.holds(parent):
                raise StoreError(f"the link {member.name!r} leads outside the destination")
            destination.make_folder(parent)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(member.link, path) if member.kind == "link" else os.link(original, path)
            made.append(path)
        for path in made:  # a later link can change where an earlier one leads
            if not destination.holds(path):
                raise StoreError(f"the link {path} leads outside the destination")
    except BaseException:
        for path in reversed(made):
            with contextlib.suppress(OSError):
                os.unlink(path)
        raise


def _members(path: str, encoding: str, title: str) -> Generator[_Member, None, None]:
    """By content, since browsers unpack a download and keep its name."""
    with open(path, "rb") as file:
        is_zip = file.read(4) in ZIP_STARTS
    yield from (_zip_members if is_zip else _tar_members)(path, encoding, title)


def _zip_members(path: str, encoding: str, title: str) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        encoding = "cp437" if encoding == AS_OPENI else encoding
        for entry, name in zip_entries(archive, encoding, title):
            mode, opener = zip_mode(entry), partial(archive.open, entry)
            modified_s = time.mktime((*entry.date_time, 0, 0, -1))
            if stat.S_ISLNK(mode):
                with opener() as file:
                    yield _Member(name, "link", 0, 0, opener, os.fsdecode(file.read(4096)))
            else:
                yield _Member(
                    name, "folder" if name.endswith("/") else "file", modified_s, mode, opener
                )


def _tar_members(path: str, encoding: str, title: str) -> Iterator[_Member]:
    with tarfile.open(path, "r:*", encoding="utf-8") as archive:
        for entry in tar_entries(archive, "latin-1" if encoding == AS_OPENI else encoding, title):
            if encoding == AS_OPENI:
                entry.name = _with_its_own_bytes(entry.name, entry.pax_headers.get("path"))
                entry.linkname = _with_its_own_bytes(
                    entry.linkname, entry.pax_headers.get("linkpath")
                )
            kinds = {"file": entry.isreg(), "folder": entry.isdir(), "link": entry.issym()}
            kind = next((kind for kind in kinds if kinds[kind]), "hard link" * entry.islnk())
            if not kind:
                raise StoreError(f"{entry.name!r} is a device or a pipe")
            opener = partial(archive.extractfile, entry)
            yield _Member(entry.name, kind, entry.mtime, entry.mode, opener, entry.linkname)


def _with_its_own_bytes(as_latin_1: str, from_pax: str | None) -> str:
    return from_pax or os.fsdecode(as_latin_1.encode("latin-1"))
