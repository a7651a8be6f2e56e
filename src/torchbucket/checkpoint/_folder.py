"""The checkpoints under one URI: finding, committing and removing them.

Invariants: data goes to a folder that no other attempt uses; the record is written after all of
it, and removed before any of it. So a record always names whole data, wherever a job is killed.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from torchbucket import storage
from torchbucket._errors import AccessError, ChangedError, DataError, NotFoundError, StoreError
from torchbucket.checkpoint._record import (
    FOLDER_NAME,
    OWN_FILE,
    RECORD_NAME,
    DamageError,
    Record,
    record_name,
    step_of,
)
from torchbucket.checkpoint._retention import abandoned_steps
from torchbucket.storage import Future, ObjectInfo, Op, StoreConfig, Uri, run, run_all

_LARGEST_RECORD = 256 << 20


class Survey(NamedTuple):
    """What a folder held at one time. Steps are in order."""

    infos: dict[int, ObjectInfo]
    records: dict[int, Record | DataError]  # or why it cannot be read
    folders: list[str]

    @property
    def sound(self) -> list[Record]:
        return [record for record in self.records.values() if isinstance(record, Record)]

    @property
    def abandoned(self) -> set[int]:
        return abandoned_steps(self.sound)

    @property
    def steps(self) -> list[int]:
        """Those that are not abandoned."""
        return sorted(self.infos.keys() - self.abandoned)

    @property
    def live(self) -> list[Record]:
        abandoned = self.abandoned
        return [record for record in self.sound if record.step not in abandoned]


class CheckpointFolder:
    def __init__(self, uri: Uri, config: StoreConfig | None) -> None:
        self.store, key = storage.connect(uri, config)
        self.prefix = storage.as_folder(key)
        self.uri = self.store.uri(self.prefix)
        self._records: dict[ObjectInfo, Record] = {}

    @cached_property
    def inner(self) -> CheckpointFolder:
        """Where the checkpoints are, if this is an Executor's output."""
        return CheckpointFolder(f"{self.uri}checkpoints", self.store.config)

    def find(self) -> tuple[CheckpointFolder, Survey]:
        """For readers: this folder's checkpoints, or if it has none, those of `inner`."""
        own = self.survey()
        if own.infos:
            return self, own
        inner = self.inner.survey()
        return (self.inner, inner) if inner.infos or not own.folders else (self, own)

    def survey(self) -> Survey:
        infos, folders = self._list()
        while True:
            try:
                return Survey(infos, self._read_records(infos), folders)
            except (NotFoundError, ChangedError):  # the job that writes here may be pruning
                before, (infos, folders) = infos, self._list()
                if infos == before:
                    raise

    def _list(self) -> tuple[dict[int, ObjectInfo], list[str]]:
        """List the records by step, oldest first, and the names of the data folders."""
        records: dict[int, ObjectInfo] = {}
        folders: list[str] = []
        for page in self.store.scan(f"{self.prefix}step-", recursive=False):
            for info in page:
                if match := RECORD_NAME.fullmatch(info.key, len(self.prefix)):
                    records[int(match[1])] = info
            names = (folder[len(self.prefix) : -1] for folder in page.folders)
            folders += filter(FOLDER_NAME.fullmatch, names)
        return dict(sorted(records.items())), folders

    def read_record(self, step: int, info: ObjectInfo) -> Op[Record]:
        if info not in self._records:
            uri = self.store.uri(info.key)
            if info.size > _LARGEST_RECORD:
                raise DamageError(f"{uri} is too large to be a record")
            data = yield from self.store.read(info, 0, info.size)
            self._records[info] = Record.decode(data, step, uri)
        return self._records[info]

    def _read_records(self, infos: Mapping[int, ObjectInfo]) -> dict[int, Record | DataError]:
        def read(step: int) -> Op[Record | DataError]:
            try:
                return (yield from self.read_record(step, infos[step]))
            except DataError as error:
                return error

        return dict(zip(infos, run_all(Future(read, step) for step in infos), strict=True))

    def is_needed(self, folder: str, records: Mapping[int, Record | DataError]) -> bool:
        """Whether one of `records` names the folder, or might if it could be read."""
        record = records.get(step_of(folder))
        return record.folder == folder if isinstance(record, Record) else record is not None

    def new_folder(self, step: int) -> str:
        return f"step-{step:012}-{secrets.token_hex(4)}"

    def key(self, folder: str, name: str) -> str:
        return f"{self.prefix}{folder}/{name}"

    def commit(self, record: Record) -> None:
        run(self.store.put, self.prefix + record_name(record.step), record.encode())

    def remove(self, records: Collection[ObjectInfo], folders: Iterable[str]) -> None:
        store = self.store
        list(run_all(Future(store.delete, info.key) for info in records))
        for info in records:
            self._records.pop(info, None)
        for folder in folders:
            inside = self.key(folder, "")
            keys = [key for page in store.scan(inside) for key in page.keys]
            run(store.delete_many, [k for k in keys if OWN_FILE.fullmatch(k, len(inside))])
            if store.is_local:
                run(store.delete, inside)

    def abort_uploads(self, require_owner: Callable[[], None]) -> None:
        """Abort the uploads that killed saves left. Call it only while no save is running."""
        try:
            uploads = run(self.store.list_uploads, f"{self.prefix}step-")
        except StoreError as error:
            if isinstance(error, AccessError) or error.status in (400, 405, 501):
                return  # a permission and an API that saving does not otherwise need
            raise
        if uploads:
            require_owner()  # after the listing, which then holds no later job's upload
        for upload in uploads:
            folder, _, name = upload.key[len(self.prefix) :].partition("/")
            is_data = FOLDER_NAME.fullmatch(folder) and OWN_FILE.fullmatch(name)
            if is_data or RECORD_NAME.fullmatch(folder):
                run(self.store.abort_upload, upload)
