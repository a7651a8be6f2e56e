"""Bringing an input to its folder, and removing from there what the source no longer has."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torchbucket._errors import NotFoundError, StoreError
from torchbucket._util.progress import count_of, say, warn
from torchbucket.job._archives import archive_stem, is_saved_by_torch, unpack
from torchbucket.job._machine import SharedNote
from torchbucket.job._places import CODE, WORK_FOLDER, Place, Source
from torchbucket.job._staged import Part, Staged, has_a_given_time, staged_in
from torchbucket.storage import (
    Copying,
    Destination,
    File,
    ObjectInfo,
    Store,
    StoreConfig,
    as_folder,
    connect,
    connect_to_copy,
    copy,
    file_at,
    is_folder_marker,
    safe_name,
    stamp_of,
    stamped_time_ns,
)

_GONE = "which the source no longer has"


@dataclass
class Staging:
    """With `unpack=None`, an archive is unpacked if it is named itself, but not in a folder."""

    config: StoreConfig | None
    unpack: bool | None
    max_expansion: float
    encoding: str | None

    def stage(self, place: Place) -> None:
        place = place._replace(
            unpack=place.unpack if self.unpack is None else self.unpack,
            encoding=self.encoding or place.encoding,
        )
        os.makedirs(place.folder, exist_ok=True)
        request = ascii((place.sources, place.unpack, place.encoding))

        def work() -> None:
            with staged_in(place.folder) as staged:
                _StagingPass(self, place, request, staged).run()

        if place.sources or place.unpack:
            SharedNote("input", place.folder, request).join(work)


class _StagingPass:
    """One pass over a place's sources."""

    def __init__(self, staging: Staging, place: Place, request: str, staged: Staged) -> None:
        self._config, self._max_expansion = staging.config, staging.max_expansion
        self._place, self._request, self._staged = place, request, staged
        self._kind = place.kind.name if place.kind else ""
        self._visited: set[str] = set()
        self._listed: set[str] = set()
        self._bucket: Store | None = None

    def run(self) -> None:
        place, staged = self._place, self._staged
        if not place.sources:
            self._unpack_those_in(place.folder)
            return
        for source in place.sources:
            self._bring(source)
        for part in list(staged.parts.values()):
            is_dropped = part.kind == self._kind and part.key not in self._visited
            if is_dropped and part.has_source and not self._is_in_use(part):
                staged.remove(staged.names_of(part), reason=_GONE)
                del staged.parts[part.key]
        if not staged.is_complete:
            self._survey()
            staged.is_complete = True

    def _is_in_use(self, part: Part) -> bool:
        """As when a script calls `prepare` twice, and a platform's variable names one folder."""
        return (
            part.user != self._request
            and SharedNote("input", self._place.folder, part.user).is_joined()
        )

    def _part(self, key: str, *, has_source: bool) -> Part:
        part = self._staged.parts.setdefault(key, Part(key))
        part.kind, part.user, part.has_source = self._kind, self._request, has_source
        self._visited.add(key)
        return part

    def _bring(self, source: Source) -> None:
        root, wanted = self._place.folder, self._place.unpack
        store, key = connect_to_copy(source.uri, self._config)
        details = file_at(store, key)
        part = self._part(f"{source.name}:{source.uri.rstrip('/')}", has_source=True)
        name = key.rstrip("/").rpartition("/")[2]
        is_archive = archive_stem(source.name) or archive_stem(name)
        if details and is_archive and wanted is not False:
            folder = os.path.join(root, archive_stem(source.name) or source.name).rstrip("/")
            self._unpack(part, source.uri, stamp_of(store, details.info), folder, name)
            return
        # A file that has the input's own name needs no folder of that name around it.
        folder = root if details and source.name == name else os.path.join(root, source.name)
        disk, goal = connect(as_folder(folder))
        if details:
            file = File(details.info, goal + safe_name(name), details.modified_s)
            self._make_way(part, source, [file], [])
            result = copy(source.uri, goal, config=self._config)
            self._adopt_if_stamped(part, store, file)
        else:
            copying = Copying(store, disk, goal, progress=True)
            files, folders = _listing(copying, as_folder(key))
            self._make_way(part, source, files, [goal + name for name in folders])
            copying.on_done = partial(self._adopt_if_stamped, part, store)
            result = copying.run(files)
        if result.files:
            say(f"Copied {result} to {folder.rstrip('/')}")
        if not store.is_local:
            self._bucket = store
        if wanted and not details:
            self._unpack_those_in(folder)

    def _make_way(self, part: Part, source: Source, files: list[File], folders: list[str]) -> None:
        """Only with a whole listing, and before the copy: a file may have become a folder."""
        staged = self._staged
        names = {self._name(path) for path in (*(file.key for file in files), *folders)}
        gone = [name for name in staged.names_of(part) if name not in names]
        if not files and any(os.path.isfile(f"{staged.folder}/{name}") for name in gone):
            raise NotFoundError(
                f"{source.uri} has no files now, though some were staged from it. It may not be "
                f"mounted, or be in the middle of an upload. If it is meant to be empty, delete "
                f"{staged.folder}"
            )
        part.unpacked = None
        staged.remove(gone, reason=_GONE)
        for name in names:
            if name.endswith("/"):
                Destination(staged.folder).make_folder(f"{staged.folder}/{name}")
                staged.adopt(part, name)
            else:
                staged.begin(part, name)
        self._listed |= names

    def _adopt_if_stamped(self, part: Part, store: Store, file: File) -> None:
        """A copy that was there already is ours if we made it, and not if it is merely equal."""
        if (name := self._name(file.key)) not in self._staged:
            with contextlib.suppress(OSError):
                if _has_stamp(os.lstat(file.key), stamp_of(store, file.info)):
                    self._staged.adopt(part, name)

    def _survey(self) -> None:
        """Files may have been staged while there was no record, or one that has been lost."""
        staged, unknown, proven = self._staged, [], Part("")
        is_our_folder = os.path.basename(os.path.dirname(staged.folder)) == WORK_FOLDER
        for path, status in _files_in(staged.folder):
            name = self._name(path)
            if name in staged or name in self._listed or not has_a_given_time(status):
                continue
            if is_our_folder and self._bucket and _is_a_download(self._bucket, path, status):
                staged.adopt(proven, name)
            else:
                unknown.append(name)
        staged.remove(staged.names_of(proven), reason=_GONE)
        if unknown:
            warn(
                f"{staged.folder} has {count_of(len(unknown), 'file')} that the source has not, "
                f"such as {sorted(unknown)[:5]}. They may be your own, so they stay"
            )

    def _unpack_those_in(self, folder: str) -> None:
        """Each into a folder of its name, except the repository, which has one inside."""
        for name in sorted(os.listdir(folder)):
            path, stem = os.path.join(folder, name), archive_stem(name)
            if stem and name[0] != "." and os.path.isfile(path) and not is_saved_by_torch(path):
                store, key = connect_to_copy(path, None)
                details = file_at(store, key)
                assert details
                is_repository = self._place.kind is CODE and name.endswith("master.zip")
                inner = folder.rstrip("/") if is_repository else os.path.join(folder, stem)
                own_name = self._name(path)
                has_source = own_name in self._listed or own_name in self._staged
                part = self._part(f"/{own_name}", has_source=has_source)
                self._unpack(part, path, stamp_of(store, details.info), inner, name)

    def _unpack(self, part: Part, uri: str, version: int, folder: str, name: str) -> None:
        staged, start = self._staged, self._name(f"{folder}/")
        if self._is_unpacked(part, version, start):
            return
        self._adopt_what_a_note_names(part, folder, name)
        staged.mark_as_unpacked(part, None)
        is_local = os.path.isfile(uri)
        path = uri if is_local else os.path.join(folder, f".torchbucket-{name}")
        fetched = set() if is_local else {self._name(path)}
        staged.remove(set(staged.names_of(part)) - fetched)  # or the old version's would mix in
        os.makedirs(folder, exist_ok=True)
        if not is_local:
            staged.begin(part, self._name(path))
            copy(uri, path, config=self._config)
        if is_saved_by_torch(path):
            staged.begin(part, start + name)
            (shutil.copy2 if is_local else os.replace)(path, os.path.join(folder, name))
        else:
            members = _Members(staged, part, start)
            unpack(path, folder, self._max_expansion, uri, members, self._place.encoding)
            if not is_local:
                os.unlink(path)  # kept until now, so that a killed job need not fetch it again
            say(f"Unpacked {uri} to {folder}")
        staged.remove([name for name in fetched if name in staged])
        os.makedirs(folder, exist_ok=True)
        staged.mark_as_unpacked(part, [version, self._place.encoding])

    def _is_unpacked(self, part: Part, version: int, start: str) -> bool:
        """A script may move files about inside, so only the names at the top must be there."""
        if not part.unpacked or part.unpacked[0] != version:
            return False
        names = [name[len(start) :] for name in self._staged.names_of(part)]
        if part.unpacked[1] != self._place.encoding and not all(map(str.isascii, names)):
            return False
        tops = {"", *(name.partition("/")[0] for name in names)}
        return all(os.path.lexists(f"{self._place.folder}/{start}{top}") for top in tops)

    def _adopt_what_a_note_names(self, part: Part, folder: str, name: str) -> None:
        """Version 0.1 kept no record, but a note with the top names that an archive brought."""
        shared = SharedNote("archive", folder, name)
        if note := shared.read():
            written_at = shared.written_at()
            for top in note["own"]:
                for path, status in _files_in(f"{folder}/{top}"):
                    if status.st_ctime <= written_at and self._name(path) not in self._staged:
                        self._staged.adopt(part, self._name(path))
            shared.write(None)

    def _name(self, path: str) -> str:
        return path[len(as_folder(self._place.folder)) :]


@dataclass
class _Members:
    staged: Staged
    part: Part
    start: str

    def add(self, name: str) -> None:
        self.staged.begin(self.part, self.start + name)


def _listing(copying: Copying, prefix: str) -> tuple[list[File], list[str]]:
    """The files, and the folders that have a marker."""
    folders = []

    def accepts(name: str) -> bool:
        if is_folder_marker(name) and name.endswith("/"):
            with contextlib.suppress(StoreError):  # which the copy reports
                folders.append(safe_name(name))
        return True

    files = list(copying.files_under(prefix, accepts))
    return files, [f"{name}/" for name in folders if name]


def _files_in(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Links count as files, and are not followed."""
    with contextlib.suppress(OSError):
        if stat.S_ISDIR((status := os.lstat(path)).st_mode):
            for name in os.listdir(path):
                yield from _files_in(f"{path}/{name}")
        else:
            yield path, status


def _has_stamp(status: os.stat_result, stamp: int) -> bool:
    return status.st_mtime_ns == stamped_time_ns(stamp, status.st_mtime_ns // 10**9)


def _is_a_download(bucket: Store, path: str, status: os.stat_result) -> bool:
    """A copy is stamped with its object's ETag, which is the content's MD5 for most objects."""
    if not stat.S_ISREG(status.st_mode):
        return False
    digest = hashlib.md5(usedforsecurity=False)
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return _has_stamp(status, stamp_of(bucket, ObjectInfo("", status.st_size, digest.hexdigest())))
