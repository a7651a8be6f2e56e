"""How far a folder of checkpoints has come, from its records alone."""

from __future__ import annotations

from typing import NamedTuple

from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._retention import best_by, latest_ranking
from torchbucket.storage import StoreConfig, Uri


class CheckpointSummary(NamedTuple):
    """`best` is the newest, if no checkpoint has the score that they are ranked by."""

    newest: int
    best: int
    goal: str | None
    metrics: dict[int, dict[str, float]]  # by step


def summarize_checkpoints(uri: Uri, config: StoreConfig | None) -> CheckpointSummary | None:
    """None if there is no checkpoint."""
    if not (records := CheckpointFolder(uri, config).find()[1].live):
        return None
    newest, ranking = records[-1].step, latest_ranking(records)
    best = best_by(ranking, records) if ranking else None
    metrics = {record.step: record.metrics for record in records}
    return CheckpointSummary(
        newest, newest if best is None else best, ranking[0] if ranking else None, metrics
    )
