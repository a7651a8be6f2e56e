"""The state of each checkpoint under a URI. Nothing is changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchbucket._errors import NotFoundError
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import DamageError, Record, step_of
from torchbucket.checkpoint._retention import best_by, latest_ranking
from torchbucket.checkpoint.layouts._checked_files import VerifyingReader
from torchbucket.storage import StoreConfig, Uri


class Health(NamedTuple):
    step: int
    state: str  # "complete", "verified", "abandoned", "incomplete", "damaged" or "unreadable"
    size: int | None = None
    metrics: dict[str, float] | None = None
    reason: str = ""
    is_best: bool = False


def check_health(uri: Uri, config: StoreConfig | None, *, verify: bool) -> Iterator[Health]:
    """Check that files exist and have their sizes; with `verify`, read and check every byte.

    Raises:
        NotFoundError: There is no checkpoint, nor any part of one.
    """
    folder, survey = (given := CheckpointFolder(uri, config)).find()
    records, names, abandoned = survey.records, survey.folders, survey.abandoned
    if not records and not names:
        raise NotFoundError(
            f"there are no checkpoints in {given.uri} of tb.Run, tb.Checkpoints or the Executor. "
            "Those of Lightning and Hugging Face are plain files, which `torchbucket ls` shows"
        )
    ranking = latest_ranking(survey.live)
    best = best_by(ranking, survey.live) if ranking else None
    for step, record in records.items():
        if isinstance(record, Record):
            health = _health_of(folder, record, verify)._replace(is_best=step == best)
            if step in abandoned and health.state != "damaged":
                health = health._replace(state="abandoned", reason="from before a roll-back")
            yield health
        else:
            state = "damaged" if isinstance(record, DamageError) else "unreadable"
            yield Health(step, state, reason=str(record))
    for name in names:
        if not folder.is_needed(name, records):
            yield Health(
                step_of(name), "incomplete", reason="being saved, or left by a killed save"
            )


def _health_of(folder: CheckpointFolder, record: Record, verify: bool) -> Health:
    size = sum(file.size for file in record.files.values())
    scratch = bytearray(8 << 20)
    try:
        for name, expected in record.files.items():
            with VerifyingReader.open(
                folder.store, folder.key(record.folder, name), expected
            ) as file:
                while verify and file.readinto(scratch):
                    pass
    except DamageError as error:
        return Health(record.step, "damaged", size, record.metrics, str(error))
    return Health(record.step, "verified" if verify else "complete", size, record.metrics)
