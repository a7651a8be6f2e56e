"""The record of which files staging has put in a folder, so that only those are ever removed.

- A file is ours while it has the size and time that we gave it. An edited one is the user's.
- A name is recorded before its file is written, so a killed job leaves no file unrecorded.
- The record lies beside the folder: scripts list the folder, and it may outlive the temporary one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from torchbucket._errors import DataError
from torchbucket._util.progress import count_of, say, warn
from torchbucket.job._machine import SharedNote
from torchbucket.storage import Destination, partial_path

_FORMAT, _VERSION = "torchbucket.staged", 1
_BEGUN = ""  # in place of a size and time


@dataclass
class Part:
    """One source, or one archive that was found in the folder.

    Attributes:
        kind: "dataset", "pretrainmodel" or "code". A platform may give them one folder.
        user: Which request staged it last.
        has_source: False for an archive of the user's own, whose files may be the only copy.
        unpacked: The archive's version and the encoding of its names, once it is unpacked whole.
    """

    key: str
    kind: str = ""
    user: str = ""
    has_source: bool = False
    unpacked: list[Any] | None = None


class Staged:
    """Names are relative to the folder, and those of folders end in a slash."""

    def __init__(self, folder: str, path: str) -> None:
        self.folder, self._path = folder, path
        self.parts: dict[str, Part] = {}
        self.is_complete = False  # whether files that were there before the record were looked at
        self._files: dict[str, tuple[str, str]] = {}  # the key of its part, and its size and time
        self._others: dict[str, tuple[str, os.stat_result]] = {}  # ours once they are replaced
        self._journal: IO[bytes] | None = None
        self._current: Part | None = None
        self._read()
        self._settle(is_late=True)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names_of(self, part: Part) -> list[str]:
        return [name for name, (key, _) in self._files.items() if key == part.key]

    def begin(self, part: Part, name: str) -> None:
        """Before a file is written, or compared with its source."""
        status = self._status_of(name)
        if status and not self._is_ours(name, status):
            self._files.pop(name, None)
            self._others[name] = part.key, status
            return
        self._files[name] = part.key, _BEGUN
        if not self._journal:
            self.save()
            self._journal = open(self._path, "ab", 0)  # noqa: SIM115
        lines: list[Any] = [dataclasses.asdict(part)] * (part is not self._current)
        self._current = part
        self._journal.write(b"".join(map(_line, [*lines, [name, _BEGUN]])))

    def adopt(self, part: Part, name: str) -> None:
        """A file that is known to be ours in some other way."""
        if status := self._status_of(name):
            self._files[name] = part.key, _described(status)

    def mark_as_unpacked(self, part: Part, unpacked: list[Any] | None) -> None:
        part.unpacked = unpacked
        self.save()

    def remove(self, names: Collection[str], *, reason: str = "") -> None:
        """With the folders that this leaves empty. Only a `reason` is reported."""
        destination, removed, edited = Destination(self.folder), 0, []
        files, parents = {name: self._status_of(name) for name in names}, set[str]()
        for name, status in files.items():
            path = f"{self.folder}/{name}"
            if not destination.holds(os.path.dirname(path.rstrip("/"))):
                continue
            with contextlib.suppress(OSError):  # of a killed job
                os.unlink(partial_path(path, "0" * 16))
            if status and not self._is_ours(name, status):
                edited.append(name)
            elif status and not name.endswith("/"):
                os.unlink(path)
                removed += 1
            while name := name.rpartition("/")[0]:
                parents.add(name)
        for name in names:
            del self._files[name]
        for name in sorted(parents, reverse=True):
            if f"{name}/" not in self._files:
                with contextlib.suppress(OSError):  # it is not empty
                    os.rmdir(f"{self.folder}/{name}")
        if removed and reason:
            say(f"Removed {count_of(removed, 'file')} from {self.folder}, {reason}")
        if edited and reason:
            warn(f"left in {self.folder}, since they were edited there: {sorted(edited)[:5]}")

    def save(self) -> None:
        if self._journal:
            self._journal.close()
        self._journal = self._current = None
        self._settle()
        if not self.parts and not os.path.exists(self._path):
            return
        names: dict[str, list[list[str]]] = {key: [] for key in self.parts}
        for name, (key, described) in self._files.items():
            names[key].append([name, described])
        with open(f"{self._path}.new", "wb") as file:
            file.write(
                _line({"format": _FORMAT, "version": _VERSION, "is_complete": self.is_complete})
            )
            for key, part in self.parts.items():
                file.writelines(map(_line, [dataclasses.asdict(part), *names[key]]))
        os.replace(f"{self._path}.new", self._path)

    def _is_ours(self, name: str, status: os.stat_result) -> bool:
        if name not in self._files or stat.S_ISDIR(status.st_mode) != name.endswith("/"):
            return False
        return self._files[name][1] in (_BEGUN, _described(status))

    def _status_of(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self.folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _settle(self, *, is_late: bool = False) -> None:
        """Learn what has become of the files that were begun. If late, others may have written."""
        for name, (key, described) in list(self._files.items()):
            if described == _BEGUN and (status := self._status_of(name)):
                is_plain = stat.S_ISREG(status.st_mode) and not has_a_given_time(status)
                if self._is_ours(name, status) and not (is_late and is_plain):
                    self._files[name] = key, _described(status)
                else:
                    del self._files[name]
        for name, (key, before) in self._others.items():
            if (status := self._status_of(name)) and not os.path.samestat(status, before):
                self._files[name] = key, _described(status)
        self._others.clear()

    def _read(self) -> None:
        """As far as it makes sense: a kill may have cut it off."""
        version, part = _VERSION, Part("")
        errors = FileNotFoundError, ValueError, KeyError, TypeError
        with contextlib.suppress(*errors), open(self._path, "rb") as file:
            header = json.loads(file.readline())
            version = int(header["version"])
            for line in map(json.loads, file) if version == _VERSION else ():
                if isinstance(line, dict):
                    self.parts[line["key"]] = part = Part(**line)
                else:
                    name, described = line
                    self._files[name] = self.parts[part.key].key, described
            self.is_complete = header["is_complete"]
        if version > _VERSION:
            raise DataError(
                f"{self._path} has version {version}, which is too new; upgrade torchbucket"
            )


@contextlib.contextmanager
def staged_in(folder: str) -> Iterator[Staged]:
    shared = SharedNote("staged", os.path.realpath(folder))
    parent, name = os.path.split(folder)
    if not os.access(parent, os.W_OK):
        parent = shared.make_folder()
    with shared.locked():
        staged = Staged(folder, os.path.join(parent, f".{name}.torchbucket"))
        try:
            yield staged
        except BaseException:
            with contextlib.suppress(OSError):  # which must not hide the cause
                staged.save()
            raise
        staged.save()


def has_a_given_time(status: os.stat_result) -> bool:
    """Each of our files gets its source's time. A file that was only written has one time."""
    return status.st_mtime_ns != status.st_ctime_ns


def _described(status: os.stat_result) -> str:
    return "folder" if stat.S_ISDIR(status.st_mode) else f"{status.st_size} {status.st_mtime_ns}"


def _line(value: object) -> bytes:
    return f"{json.dumps(value)}\n".encode()
