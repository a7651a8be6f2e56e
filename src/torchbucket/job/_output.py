"""Keeping a copy of the output folder at a URI.

- A file is uploaded when it differs from what this machine last sent or fetched. So another
  machine's newer copy is never replaced by one that we merely brought back.
- A file that is being written waits. Only a log may go early, and only if it extends its copy.
- One that may have been left half written goes under another name: nothing is lost either way.
- Only checkpoints that were rotated out are deleted, so a script may clean up its folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from torchbucket import storage
from torchbucket._errors import AccessError, ChangedError, ConfigError, CopyError, NotFoundError
from torchbucket._progress import say, warn
from torchbucket.job._ledger import Ledger
from torchbucket.job._machine import Board
from torchbucket.job._places import WORK_FOLDER
from torchbucket.job._writing import is_log, is_whole_zip, open_for_writing
from torchbucket.storage import ObjectInfo, StoreConfig, as_folder
from torchbucket.storage._copy import Copying
from torchbucket.storage._moxing import connect_to_copy
from torchbucket.storage._selection import Selection
from torchbucket.storage._store import seconds_of
from torchbucket.storage._transfer import File

Torn = Callable[[str], bool]

_UNFINISHED = ".unfinished"
_PROBE = ".torchbucket-probe"
_LARGEST_OPEN_LOG = 256 << 20
_LAST_MOMENTS_S = 60


class Output:
    def __init__(
        self, folder: str, uri: str, config: StoreConfig | None, *, keep_rotated: bool = False
    ) -> None:
        self.folder, self.uri, self._keep_rotated = folder, uri, keep_rotated
        self._disk, self._root = storage.connect(as_folder(folder))
        self._store, key = connect_to_copy(uri, config)
        self._prefix = as_folder(key)
        shorter, longer = sorted([self._prefix, self._root], key=len)
        if self._store.is_local and longer.startswith(shorter):
            raise ConfigError(f"the output {uri} and its folder {folder} must not hold each other")
        self.inherited: set[str] = set()  # open at a fork, so a loader's workers keep them open
        self._board = Board("output", folder, self._store.uri(self._prefix))

    def start(self, restore: Selection | None) -> None:
        self._board.join(partial(self._start, restore))

    def upload(self, *, settle_s: float = 0, torn: Torn | None = None, is_end: bool = False) -> int:
        """Upload what is new and finished. Returns how many files this job has uploaded so far.

        Args:
            settle_s: A file that changed more recently counts as being written.
            torn: Only if the job has failed or was cut off: whether a file was open just then.
            is_end: This process writes no more.
        """
        with self._board.locked():
            is_last = is_end and self._board.leave()
            ledger = Ledger(**self._board.read() or {})
            try:
                self._upload(ledger, settle_s, torn, is_end, is_last)
            finally:
                with contextlib.suppress(OSError):  # a full disk must not stop the upload too
                    self._board.write(dataclasses.asdict(ledger))
            return ledger.uploads

    def sizes_of_copies(self) -> dict[str, int]:
        with self._board.locked():
            ledger = Ledger(**self._board.read() or {})
        return {name: ledger.size_of(name) for name in ledger.copies}

    def _start(self, restore: Selection | None) -> None:
        before = Ledger(**self._board.read() or {})
        ledger = Ledger(torn=before.torn, left_alone=self._left_alone(before, restore))
        # Better to learn now than in ten hours that the output cannot be written.
        storage.run(self._store.put, self._prefix + _PROBE, b"")
        with contextlib.suppress(AccessError):
            storage.run(self._store.delete, self._prefix + _PROBE)
        if restore:
            copying = Copying(
                self._store, self._disk, self._root, progress=True, original_times=True
            )
            copying.on_done = lambda file: self._record(
                ledger, storage.run(self._disk.head, file.key)
            )
            files = copying.files_under(self._prefix, restore.accepts)
            is_due = partial(self._should_come_back, ledger, open_for_writing(self.folder))
            result = copying.run(filter(is_due, files))
            if result.files:
                say(f"Brought back {result} from {self.uri}")
        ledger.earlier = dict.fromkeys(ledger.copies)
        self._board.write(dataclasses.asdict(ledger))

    def _left_alone(self, before: Ledger, restore: Selection | None) -> dict[str, str]:
        """What an earlier job sent and is not brought back must not replace a newer copy."""
        sent = {
            file.key: (name, file.info.etag)
            for name, file in self._files()
            if before.has(name, file.info) and not (restore and restore.accepts(name))
        }
        with contextlib.suppress(AccessError, NotFoundError):
            pages = self._store.scan(self._prefix) if sent else ()
            return dict(sent[key] for page in pages for key in page.keys if key in sent)
        return {}

    def _should_come_back(self, ledger: Ledger, open_files: Collection[str], file: File) -> bool:
        """Not over a file that a killed job on this machine finished after the copy was made."""
        if file.key.endswith((_UNFINISHED, _PROBE)):
            return False
        if not os.path.isfile(file.key):
            return True
        own = storage.run(self._disk.inspect, file.key)
        if ledger.torn.get(name := self._name(own.info)) == own.info.etag:
            return True
        if name in open_files:  # its writer would go on writing to a file without a name
            warn(f"{name} is open already, so it is not brought back, and will replace its copy")
            return False
        if not own.info.size:
            return True
        copied_at = seconds_of(file.modified) or storage.run(self._store.inspect, file.info.key)[1]
        return own.modified_s <= copied_at + 1 or is_whole_zip(file.key) is False

    def _upload(
        self, ledger: Ledger, settle_s: float, torn: Torn | None, is_end: bool, is_last: bool
    ) -> None:
        # In this order: a write that begins after the look changes the file, and fails the read.
        files = dict(self._files())
        writers, now = open_for_writing(self.folder), time.time()
        ready, waiting = [], []
        for name, file in files.items():
            if ledger.has(name, file.info):
                continue
            holders = writers.get(name, set()) - (self._done_with(name) if is_end else set())
            age_s = abs(now - seconds_of(file.modified))
            is_torn = bool(torn and _is_torn(ledger, name, file.info, torn(name), age_s))
            if is_torn:
                ledger.torn[name] = file.info.etag
            is_busy = holders or age_s < settle_s or ledger.torn.get(name) == file.info.etag
            if is_busy and is_log(name) and self._send_log(ledger, name, is_last and not torn):
                continue
            is_emptied = not file.info.size and ledger.is_too_small(name, 0)
            if not is_busy and not is_emptied and is_whole_zip(file.info.key) is not False:
                ready.append(file)
                continue
            waiting.append(name)
            if is_torn or is_last:
                warn(f"{name} may be half written, so it is uploaded as {name}{_UNFINISHED}")
                ready.append(file._replace(key=file.key + _UNFINISHED))
        changed = self._send(ledger, ready)
        for name in changed:
            if is_log(name):
                self._send_log(ledger, name, False)
            elif is_last and name not in waiting and os.path.exists(self._root + name):
                raise ChangedError(f"{self._root}{name} changed while the last upload read it")
        if not self._keep_rotated:
            self._delete(ledger, ledger.rotated_out(files, waiting + changed))

    def _done_with(self, name: str) -> set[int | None]:
        """The processes that write no more to a file, once this one ends."""
        children = multiprocessing.active_children() if name in self.inherited else []
        return {os.getpid(), *(child.pid for child in children if child.daemon)}

    def _files(self) -> Iterator[tuple[str, File]]:
        for page in self._disk.scan(self._root):
            for info, modified in zip(page, page.times, strict=True):
                if f"/{WORK_FOLDER}/" not in f"/{(name := self._name(info))}":  # staged inputs
                    yield name, File(info, self._prefix + name, modified)

    def _send(self, ledger: Ledger, files: list[File]) -> list[str]:
        """Returns the names of those that changed or went meanwhile."""

        def on_done(file: File) -> None:
            ledger.uploads += 1
            if file.key == self._prefix + self._name(file.info):
                self._record(ledger, file.info)

        copying = Copying(self._disk, self._store, self._prefix, progress=False, compare=False)
        copying.on_done = on_done
        try:
            copying.run(files)
        except CopyError as error:
            if not all(map(_has_changed, error.failures.values())):
                raise
            return [path[len(self._root) :] for path in error.failures]
        return []

    def _send_log(self, ledger: Ledger, name: str, is_final: bool) -> bool:
        """Upload the log as it is now, if that extends its copy."""
        log = _read_log(self._root + name)
        if log is None or not (is_final or ledger.is_extended_by(name, log)):
            return False
        if is_final or len(log) > ledger.size_of(name):
            storage.run(self._store.put, self._prefix + name, log)
            ledger.record(name, "", len(log), log)
            ledger.uploads += 1
        return True

    def _record(self, ledger: Ledger, info: ObjectInfo) -> None:
        log = _read_log(info.key) if is_log(name := self._name(info)) else None
        ledger.record(name, info.etag, info.size, log and log[: info.size])

    def _delete(self, ledger: Ledger, names: Collection[str]) -> None:
        try:
            storage.run(self._store.delete_many, [self._prefix + name for name in names])
        except AccessError as error:
            warn(f"old checkpoints stay in {self.uri}: {error}")
        else:
            if names:
                warn(f"removed from {self.uri}, as the script did: {', '.join(sorted(names))}")
        for name in names:
            del ledger.copies[name]

    def _name(self, info: ObjectInfo) -> str:
        return info.key[len(self._root) :]


def _is_torn(ledger: Ledger, name: str, info: ObjectInfo, was_open: bool, age_s: float) -> bool:
    """A save that an exception broke off is closed, and shows only by its size."""
    if age_s < _LAST_MOMENTS_S and ledger.is_too_small(name, info.size):
        return True
    return was_open and not is_whole_zip(info.key)


def _read_log(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= _LARGEST_OPEN_LOG:
            return file.read()
    return None


def _has_changed(error: Exception) -> bool:
    return isinstance(error, ChangedError | NotFoundError) and not getattr(error, "status", None)
