"""Making an uploaded checkpoint count, and then removing those that are no longer kept."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchbucket._errors import AccessError, StoreError
from torchbucket.checkpoint._folder import CheckpointFolder, Survey
from torchbucket.checkpoint._record import DamageError, Ranking, Record
from torchbucket.checkpoint._retention import (
    abandoned_by,
    best_by,
    possibly_best,
    rankings_after,
    steps_to_remove,
)


class Retention(NamedTuple):
    """What a job keeps: the last `keep`, and the step that `best_of` finds by its `ranking`."""

    keep: int | None
    ranking: Ranking | None
    best_of: Callable[[Sequence[Record]], int | None]


def commit(
    folder: CheckpointFolder,
    record: Record,
    retention: Retention,
    *,
    loaded_step: int | None,
    has_leftovers: bool,
    require_owner: Callable[[], None],
) -> bool:
    """Write the record, prune, and tell whether pruning got to its end.

    Args:
        loaded_step: The step that the job has loaded since its last commit, if any.
        has_leftovers: Whether an earlier save may have left unfinished uploads.
    """
    failure: StoreError | None = None
    try:
        before = folder.survey()
    except AccessError as error:  # keys that may only write must still save
        before, failure = Survey({}, {}, []), error
    require_owner()  # after the survey, which then holds nothing of a later job's
    record = replace(
        record,
        rankings=rankings_after(before.live, retention.ranking),
        abandoned=abandoned_by(record.step, loaded_step, before.sound),
    )
    folder.commit(record)
    is_pruned = False
    try:
        _prune(folder, record, before, retention)
        if has_leftovers:
            folder.abort_uploads(require_owner)
        is_pruned = True
    except StoreError as error:
        failure = error
    if failure:
        # No reason to end a run: nothing is lost, and the next save tries again.
        warnings.warn(f"step {record.step} is saved, but pruning failed: {failure}", stacklevel=1)
    return is_pruned


def _prune(folder: CheckpointFolder, record: Record, before: Survey, retention: Retention) -> None:
    records = before.records | {record.step: record}
    after = before._replace(records=records)
    # One that a later version wrote is not ours to judge.
    ours = [step for step, found in records.items() if isinstance(found, Record | DamageError)]
    best = _best_steps(after.live, record, retention)
    old = steps_to_remove(ours, record.step, retention.keep, best, after.abandoned)
    kept = {step: found for step, found in records.items() if step not in old}
    folder.remove(
        [before.infos[step] for step in old],
        [name for name in before.folders if not folder.is_needed(name, kept)],
    )


def _best_steps(records: Sequence[Record], newest: Record, retention: Retention) -> set[int | None]:
    """What pruning keeps beside the last few: the best by each ranking that the folder had."""
    if not newest.rankings:
        return possibly_best(records)
    earlier = (ranking for ranking in newest.rankings if ranking != retention.ranking)
    return {retention.best_of(records), *(best_by(ranking, records) for ranking in earlier)}
