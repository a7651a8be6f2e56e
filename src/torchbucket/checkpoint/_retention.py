"""Which checkpoints count and which to keep, as pure functions.

A save of step 10 where step 100 exists is a roll-back. Its record lists step 100 as abandoned, so
one write both adds the new checkpoint and withdraws the old. Later records repeat the list.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from torchbucket.checkpoint._record import Ranking, Record


def best_step(scores: Mapping[int, float], mode: str | None) -> int | None:
    """Of equal scores the earliest wins; NaN never does."""
    sign = -1 if mode == "max" else 1
    ranked = [(sign * score, step) for step, score in scores.items() if not math.isnan(score)]
    return min(ranked)[1] if ranked else None


def best_by(ranking: Ranking, records: Iterable[Record]) -> int | None:
    metric, mode = ranking
    return best_step({r.step: r.metrics[metric] for r in records if metric in r.metrics}, mode)


def abandoned_steps(records: Collection[Record]) -> set[int]:
    folders = {folder for record in records for folder in record.abandoned}
    return {record.step for record in records if record.folder in folders}


def abandoned_by(step: int, loaded: int | None, records: Collection[Record]) -> tuple[str, ...]:
    """The folders that are abandoned once `step` is saved, by a job that has just `loaded` one.

    With steps 10, 50 and 100, saving 60 abandons 100. After loading 10, it abandons 50 too.
    """
    gone, last_kept = abandoned_steps(records), step
    if loaded is not None and any(r.step > step and r.step not in gone for r in records):
        last_kept = min(loaded, step)
    others = (record for record in records if record.step != step)
    return tuple(r.folder for r in others if r.step > last_kept or r.step in gone)


def rankings_after(records: Iterable[Record], own: Ranking | None) -> tuple[Ranking, ...]:
    """Every ranking that was ever asked for in a folder; the latest comes last."""
    found = [ranking for record in records for ranking in record.rankings or ()]
    return tuple(reversed(dict.fromkeys(reversed([*found, own] if own else found))))


def latest_ranking(records: Iterable[Record]) -> Ranking | None:
    return next(reversed(rankings_after(records, None)), None)


def possibly_best(records: Iterable[Record]) -> set[int | None]:
    """Of records that do not say what was ranked, the best by each metric, in each direction."""
    silent = [record for record in records if record.rankings is None]
    metrics = {metric for record in silent for metric in record.metrics}
    return {best_by((metric, mode), silent) for metric in metrics for mode in ("min", "max")}


def steps_to_remove(
    steps: Iterable[int],
    saved: int,
    keep: int | None,
    best: Collection[int | None],
    abandoned: Collection[int],
) -> list[int]:
    """An abandoned step stays until training passes it, in case the roll-back was a mistake."""
    so_far = sorted(step for step in steps if step <= saved)
    if keep is None:
        return []
    last = [step for step in so_far if step not in abandoned][-keep:]
    return sorted(set(so_far).difference(last, best))
