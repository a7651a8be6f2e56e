"""Bringing an input to its folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from torchbucket._progress import say
from torchbucket.job._archives import archive_stem, is_saved_by_torch, unpack
from torchbucket.job._machine import Board
from torchbucket.job._places import Place, Source
from torchbucket.storage import StoreConfig, copy
from torchbucket.storage._moxing import connect_to_copy
from torchbucket.storage._sameness import stamp_of
from torchbucket.storage._trees import file_at


@dataclass
class Staging:
    """With `unpack=None`, an archive is unpacked if it is named itself, but not in a folder."""

    config: StoreConfig | None
    unpack: bool | None
    max_expansion: float

    def stage(self, place: Place) -> None:
        wanted = place.unpack if self.unpack is None else self.unpack
        os.makedirs(place.folder, exist_ok=True)

        def work() -> None:
            for source in place.sources:
                self._bring(source, place, wanted)
            if wanted and not place.sources:
                self._unpack_those_in(place.folder, place.is_code)

        if place.sources or wanted:
            Board("input", place.folder, place.sources, wanted).join(work)

    def _bring(self, source: Source, place: Place, wanted: bool | None) -> None:
        root = place.folder
        store, key = connect_to_copy(source.uri, self.config)
        details = file_at(store, key)
        name = key.rstrip("/").rpartition("/")[2]
        is_archive = archive_stem(source.name) or archive_stem(name)
        if details and is_archive and wanted is not False:
            folder = os.path.join(root, archive_stem(source.name) or source.name).rstrip("/")
            self._unpack(source.uri, stamp_of(store, details.info), folder, name)
            return
        folder = os.path.join(root, source.name).rstrip("/")
        # A file that is named as it is called needs no folder of that name around it.
        result = copy(
            source.uri,
            f"{root if details and source.name == name else folder}/",
            config=self.config,
        )
        if result.files:
            say(f"Copied {result} to {folder}")
        if wanted and not details:
            self._unpack_those_in(folder, place.is_code)

    def _unpack_those_in(self, folder: str, is_code: bool) -> None:
        """Each into a folder of its name, except the repository, which has one inside."""
        for name in sorted(os.listdir(folder)):
            path, stem = os.path.join(folder, name), archive_stem(name)
            if stem and name[0] != "." and os.path.isfile(path) and not is_saved_by_torch(path):
                store, key = connect_to_copy(path, None)
                details = file_at(store, key)
                assert details
                is_repository = is_code and name.endswith("master.zip")
                inner = folder if is_repository else os.path.join(folder, stem)
                self._unpack(path, stamp_of(store, details.info), inner, name)

    def _unpack(self, uri: str, version: int, folder: str, name: str) -> None:
        """The note that it is ready is written last, and holds only while its files are there."""
        board = Board("archive", folder, name)
        with board.locked():
            note = board.read() or {"version": None, "entries": {}, "own": []}
            intact = _identities(folder, note["entries"]) == note["entries"]
            if note["version"] == version and intact and os.path.isdir(folder):
                return
            for entry in note["own"] if intact else ():  # or the old version's files would mix in
                _remove(os.path.join(folder, entry))
            os.makedirs(folder, exist_ok=True)
            before, entries = set(os.listdir(folder)), set[str]()
            ready: int | None = None

            def write_note() -> None:
                own = sorted(entries - before)
                identities = _identities(folder, entries if ready else ())
                board.write({"version": ready, "entries": identities, "own": own})

            write_note()
            try:
                self._fetch_and_unpack(uri, folder, name, entries)
                ready = version
            finally:
                write_note()

    def _fetch_and_unpack(self, uri: str, folder: str, name: str, entries: set[str]) -> None:
        is_local = os.path.isfile(uri)
        path = uri if is_local else os.path.join(folder, f".torchbucket-{name}")
        if not is_local:
            copy(uri, path, config=self.config)
        if is_saved_by_torch(path):
            (shutil.copyfile if is_local else os.replace)(path, os.path.join(folder, name))
            entries.add(name)
            return
        unpack(path, folder, self.max_expansion, uri, entries)
        if not is_local:
            os.unlink(path)  # kept until now, so that a killed job need not fetch it again
        say(f"Unpacked {uri} to {folder}")


def _identities(folder: str, names: Iterable[str]) -> dict[str, int]:
    found = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            found[name] = os.lstat(os.path.join(folder, name)).st_ino
    return found


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
