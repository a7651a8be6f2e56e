"""Choosing a checkpoint and reading it, in either layout."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchbucket._errors import ChangedError, ConfigError, DataError, NotFoundError
from torchbucket._util.collectives import RankGroup
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import STATE_FILE, DamageError
from torchbucket.checkpoint.layouts._checked_files import VerifyingReader
from torchbucket.checkpoint.layouts._sharded_states import ShardsLike, has_shards
from torchbucket.checkpoint.layouts._torch_file import load_from
from torchbucket.storage import ObjectInfo, run


@dataclass(frozen=True)
class Checkpoint:
    """One loaded checkpoint, as `Checkpoints.load` returns it.

    Attributes:
        step: The step that it was saved as.
        state: What was saved. Its tensors are on the CPU, apart from those that were filled in
            place through `into`.
        metrics: The numbers that it was saved with, by name. It is empty if there were none.
    """

    step: int
    state: Any
    metrics: dict[str, float]


def read_checkpoint(
    given: CheckpointFolder, step: int | None, into: Any, trust: bool, ranks: RankGroup
) -> Checkpoint | None:
    """Read `step`, or the newest that is undamaged. All ranks follow rank 0's listing."""

    def look() -> tuple[bool, dict[int, ObjectInfo], list[int]]:
        folder, survey = given.find()
        return folder is given, survey.infos, survey.steps

    damaged: set[ObjectInfo] = set()
    while True:
        is_given, infos, steps = ranks.each(look)[0]
        folder = given if is_given or not infos else given.inner
        if step is not None and step not in infos:
            raise NotFoundError(f"{folder.uri} has no step {step}; it has {steps}")
        if not infos:
            return None
        chosen = step
        if chosen is None:
            chosen = max((each for each in steps if infos[each] not in damaged), default=None)
        if chosen is None:
            raise DataError(f"all {len(steps)} checkpoints in {folder.uri} are damaged")
        loaded: list[Checkpoint] = []
        try:
            ranks.each(partial(_read_step, folder, chosen, infos[chosen], into, trust, loaded))
            return loaded[0]
        except (DamageError, NotFoundError, ChangedError) as error:
            if ranks.each(look)[0][1].get(chosen) != infos[chosen]:
                continue  # the job that writes here has pruned it meanwhile
            if step is not None or not isinstance(error, DamageError):
                raise
            warnings.warn(f"skipping the checkpoint of step {chosen}: {error}", stacklevel=3)
            damaged.add(infos[chosen])


def _read_step(
    folder: CheckpointFolder,
    step: int,
    info: ObjectInfo,
    into: Any,
    trust: bool,
    loaded: list[Checkpoint],
) -> None:
    """The result goes into `loaded`, since ranks would send each other one that is returned."""
    record = run(folder.read_record, step, info)
    if STATE_FILE in record.files:
        into = None if isinstance(into, ShardsLike) else into
        if has_shards(into):
            raise ConfigError(f"step {step} in {folder.uri} is not sharded; load it without into")
        key = folder.key(record.folder, STATE_FILE)
        file = VerifyingReader.open(folder.store, key, record.files[STATE_FILE])
        state = load_from(file, "cpu", not trust, "pass trust=True", into)
    else:
        from torchbucket.checkpoint.layouts._sharded import read_shards

        state = read_shards(folder, record, into, trust)
    loaded.append(Checkpoint(step, state, dict(record.metrics)))
