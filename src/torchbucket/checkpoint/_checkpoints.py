"""`Checkpoints`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchbucket._errors import DataError, NotFoundError, require_at_least
from torchbucket.checkpoint._checked_files import SummingWriter, VerifyingReader
from torchbucket.checkpoint._files import load_from
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import STATE_FILE, DamageError, Record
from torchbucket.storage import StoreConfig, Uri, run


class Checkpoint(NamedTuple):
    step: int
    state: Any
    metrics: dict[str, float]


class Checkpoints:
    """A run's checkpoints under `uri`. Each is whole or absent, wherever the job is killed.

    Args:
        keep: How many of the newest to keep; None keeps all.
    """

    def __init__(self, uri: Uri, *, keep: int | None = 3, config: StoreConfig | None = None):
        if keep is not None:
            require_at_least(1, keep=keep)
        self._folder, self._keep = CheckpointFolder(uri, config), keep

    def save(self, step: int, state: Any, *, metrics: Mapping[str, float] | None = None) -> None:
        require_at_least(0, step=step)
        folder, name = self._folder, self._folder.new_folder(step)
        with SummingWriter(folder.store, folder.key(name, STATE_FILE)) as file:
            torch.save(state, file)  # type: ignore[arg-type]
        numbers = {name: float(value) for name, value in (metrics or {}).items()}
        folder.commit(Record(step, name, {STATE_FILE: file.file_sum}, numbers))
        self._prune(step)

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first."""
        return list(self._folder.survey()[0])

    def load(self, step: int | None = None) -> Checkpoint | None:
        """Verify and load that step, or the newest; None if there is no checkpoint yet."""
        folder = self._folder
        records = folder.survey()[0]
        if step is not None and step not in records:
            raise NotFoundError(f"{folder.uri} has no step {step}; it has {list(records)}")
        for candidate in reversed(records) if step is None else [step]:
            try:
                record = run(folder.read_record, candidate, records[candidate])
                key = folder.key(record.folder, STATE_FILE)
                reader = VerifyingReader(folder.store, key, record.files[STATE_FILE])
                return Checkpoint(candidate, load_from(reader, "cpu", True), record.metrics)
            except DamageError as error:
                if step is not None:
                    raise
                warnings.warn(f"skipping step {candidate}: {error}", stacklevel=2)
        if records:
            raise DataError(f"all {len(records)} checkpoints in {folder.uri} are damaged")
        return None

    def _prune(self, step: int) -> None:
        folder = self._folder
        folder.abort_uploads()
        records, folders = folder.survey()
        old = [other for other in records if other <= step][: -self._keep] if self._keep else []
        kept = {f"step-{other:012}" for other in records if other not in old}
        folder.remove([records[other] for other in old], [f for f in folders if f[:17] not in kept])
