"""Keeping a copy of the output folder at a URI.

- A file is uploaded when it differs from what this machine last sent or fetched. So another
  machine's newer copy is never replaced by one that we merely brought back.
- A file that is being written waits. Only a log may go early, and only if it extends its copy.
- A file gets its own name only once it is known to be whole: its writer has closed it and gone on
  without an error, or its content proves it. What is still in doubt when the job ends goes under
  another name, so that nothing is lost either way.
- Only checkpoints that were rotated out are deleted, so a script may clean up its folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from torchbucket import storage
from torchbucket._errors import AccessError, ChangedError, ConfigError, CopyError, NotFoundError
from torchbucket._util.progress import say, warn
from torchbucket.job._doubts import Doubt, Doubts, Notes
from torchbucket.job._ledger import Ledger
from torchbucket.job._machine import SharedNote
from torchbucket.job._places import WORK_FOLDER
from torchbucket.job._writing import is_log, is_whole, open_for_writing
from torchbucket.storage import (
    Copying,
    File,
    ObjectInfo,
    Selection,
    StoreConfig,
    as_folder,
    connect_to_copy,
    seconds_of,
)

Torn = Callable[[str], bool]

_UNFINISHED = ".unfinished"
_PROBE = ".torchbucket-probe"
_LARGEST_OPEN_LOG = 256 << 20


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
        self._shared = SharedNote("output", folder, self._store.uri(self._prefix))
        self.notes = Notes(self._shared.make_folder(), folder)
        self.is_in_doubt: Torn = lambda name: False  # for now, and beside what the notes say

    def start(self, restore: Selection | None) -> None:
        self._shared.join(partial(self._start, restore))

    def upload(self, *, settle_s: float = 0, torn: Torn | None = None, is_end: bool = False) -> int:
        """Upload what is new and finished. Returns how many files this job has uploaded so far.

        Args:
            settle_s: A file that changed more recently counts as being written.
            torn: Only if the job has failed or was cut off: whether a file may be half written,
                beside those that the notes tell of.
            is_end: This process writes no more.
        """
        with self._shared.locked():
            is_last = is_end and self._shared.leave()
            ledger, started_at = Ledger(**self._shared.read() or {}), time.time()
            judged_at = 0.0
            try:
                files, ready, waiting = self._classify(ledger, settle_s, torn, is_end, is_last)
                judged_at = started_at
                self._upload(ledger, files, ready, waiting, is_last)
            finally:
                with contextlib.suppress(OSError):  # a full disk must not stop the upload too
                    self._shared.write(dataclasses.asdict(ledger))
                    self.notes.forget(judged_at)
            return ledger.uploads

    def restore_for_restart(self) -> None:
        """For a script that starts again within the job: what a new job would find in the folder.

        A file in doubt stays until its copy is here, so after an error this can be done again.
        """
        with self._shared.locked():
            ledger = Ledger(**self._shared.read() or {})
            in_doubt = self._left_torn(ledger).keys() - open_for_writing(self.folder).keys()
            torn = self._set_aside(in_doubt)
            gone = {name for name in ledger.copies if not os.path.lexists(self._root + name)}
            wanted = gone | (torn & ledger.copies.keys())

            def on_done(file: File) -> None:
                info = storage.run(self._disk.head, file.key)
                name = self._name(info)  # which keeps its place in the order of rotation
                ledger.copies[name] = info.etag, *ledger.copies[name][1:]
                torn.discard(name)

            copying = self._copying_back(on_done)
            try:
                copying.run(copying.files_under(self._prefix, wanted.__contains__))
                for name in torn:
                    os.unlink(self._root + name)
            finally:
                self._shared.write(dataclasses.asdict(ledger))
            self.notes.failed.clear()

    def _start(self, restore: Selection | None) -> None:
        before = Ledger(**self._shared.read() or {})
        ledger = Ledger(torn=self._left_torn(before), left_alone=self._left_alone(before, restore))
        # Better to learn now than in ten hours that the output cannot be written.
        storage.run(self._store.put, self._prefix + _PROBE, b"")
        with contextlib.suppress(AccessError):
            storage.run(self._store.delete, self._prefix + _PROBE)
        if restore:
            open_files = open_for_writing(self.folder)
            for name in self._set_aside(set(filter(restore.accepts, ledger.torn)) - {*open_files}):
                os.unlink(self._root + name)
                del ledger.torn[name]
            copying = self._copying_back(
                lambda file: self._record(ledger, storage.run(self._disk.head, file.key))
            )
            files = copying.files_under(self._prefix, restore.accepts)
            is_due = partial(self._should_come_back, before, open_files)
            result = copying.run(filter(is_due, files))
            if result.files:
                say(f"Brought back {result} from {self.uri}")
        ledger.earlier = dict.fromkeys(ledger.copies)
        self._shared.write(dataclasses.asdict(ledger))
        self.notes.clear()

    def _left_torn(self, before: Ledger) -> dict[str, str]:
        """What an earlier job on this machine may have left half written."""
        self.notes.notice_ends(is_late=True)
        doubts = self.notes.read(0)
        return {
            name: file.info.etag
            for name, file in self._files()
            if not before.has(name, file.info)
            and self._judge(before, doubts, name, file.info, False) > Doubt.FOR_NOW
            and not self._has_only_grown(before, name)
        }

    def _has_only_grown(self, ledger: Ledger, name: str) -> bool:
        log = _read_log(self._root + name) if is_log(name) else None
        return log is not None and ledger.is_extended_by(name, log)

    def _set_aside(self, names: Collection[str]) -> set[str]:
        """Returns those now in the bucket, which must go, or the script would go on from one."""
        files = [
            file._replace(key=file.key + _UNFINISHED)
            for name, file in (self._files() if names else ())
            if name in names
        ]
        sent = {self._name(file.info) for file in files} - set(self._send(Ledger(), files))
        for name in sorted(sent):
            warn(f"{name} may be half written, so it is moved to {name}{_UNFINISHED} in {self.uri}")
        return sent

    def _copying_back(self, on_done: Callable[[File], None]) -> Copying:
        copying = Copying(self._store, self._disk, self._root, progress=True, original_times=True)
        copying.on_done = on_done
        return copying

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

    def _should_come_back(self, before: Ledger, open_files: Collection[str], file: File) -> bool:
        """Not over a file that a killed job on this machine finished after the copy was made."""
        if file.key.endswith((_UNFINISHED, _PROBE)):
            return False
        if not os.path.isfile(file.key):
            return True
        own = storage.run(self._disk.inspect, file.key)
        if (name := self._name(own.info)) in open_files:
            if before.size_of(name) != file.info.size or not self._has_only_grown(before, name):
                self._keep_earlier_copy(name, file)
            return False  # its writer would go on writing to a file without a name
        if not own.info.size:
            return True
        copied_at = seconds_of(file.modified) or storage.run(self._store.inspect, file.info.key)[1]
        return own.modified_s <= copied_at + 1 or is_whole(file.key) is False

    def _keep_earlier_copy(self, name: str, file: File) -> None:
        """Of a file that is open already, such as a log that the shell sends the output to."""
        keys = (f"{file.info.key}.earlier-{number}" for number in itertools.count(1))
        key = next(key for key in keys if not self._exists(key))
        Copying(self._store, self._store, None, progress=False).run([file._replace(key=key)])
        say(f"{name} is open already, so its earlier copy is kept as {self._store.uri(key)}")

    def _exists(self, key: str) -> bool:
        with contextlib.suppress(NotFoundError):
            return bool(storage.run(self._store.head, key))
        return False

    def _judge(
        self, ledger: Ledger, doubts: Doubts, name: str, info: ObjectInfo, is_torn: bool
    ) -> Doubt:
        """How doubtful a file is. A lasting doubt goes in the ledger, since notes are removed."""
        if ledger.torn.get(name) == info.etag:
            return Doubt.FOR_GOOD
        doubt = max(
            doubts.about(info.key),
            Doubt.FOR_GOOD if is_torn else Doubt.FOR_NOW if self.is_in_doubt(name) else Doubt.NONE,
            Doubt.UNLESS_THE_JOB_SUCCEEDS
            if ledger.unconfirmed.get(name) == info.etag
            else Doubt.NONE,
        )
        if doubt and (doubts.was_finished(info.key) or is_whole(info.key)):
            return Doubt.NONE
        if doubt > Doubt.FOR_NOW:
            (ledger.torn if doubt is Doubt.FOR_GOOD else ledger.unconfirmed)[name] = info.etag
        return doubt

    def _classify(
        self, ledger: Ledger, settle_s: float, torn: Torn | None, is_end: bool, is_last: bool
    ) -> tuple[Collection[str], list[File], list[str]]:
        """Returns the names of all files, those to upload, and the names of those that wait."""
        # In this order: a write that begins after the look changes the file, and fails the read.
        files = dict(self._files())
        writers, now = open_for_writing(self.folder), time.time()
        new = {name: file for name, file in files.items() if not ledger.has(name, file.info)}
        doubts, has_succeeded = self.notes.read(now if new else 0), is_last and not torn
        ready, waiting = [], []
        for name, file in new.items():
            doubt = self._judge(ledger, doubts, name, file.info, bool(torn and torn(name)))
            if has_succeeded and doubt is Doubt.UNLESS_THE_JOB_SUCCEEDS:
                doubt = Doubt.NONE
            holders = writers.get(name, set()) - (self._done_with(name) if is_end else set())
            is_busy = doubt or holders or abs(now - seconds_of(file.modified)) < settle_s
            is_final = has_succeeded and doubt is not Doubt.FOR_GOOD
            if is_busy and is_log(name) and self._send_log(ledger, name, is_final):
                continue
            if not is_busy and is_whole(file.info.key) is not False:
                ready.append(file)
                continue
            waiting.append(name)
            if is_last or (is_end and doubt is Doubt.FOR_GOOD):
                warn(f"{name} may be half written, so it is uploaded as {name}{_UNFINISHED}")
                ready.append(file._replace(key=file.key + _UNFINISHED))
                ledger.torn[name] = file.info.etag
        return files, ready, waiting

    def _upload(
        self,
        ledger: Ledger,
        files: Collection[str],
        ready: list[File],
        waiting: list[str],
        is_last: bool,
    ) -> None:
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


def _read_log(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= _LARGEST_OPEN_LOG:
            return file.read()
    return None


def _has_changed(error: Exception) -> bool:
    return isinstance(error, ChangedError | NotFoundError) and not getattr(error, "status", None)
