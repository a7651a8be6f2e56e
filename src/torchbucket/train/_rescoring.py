"""Replacing a run's scores when its validation data changes, so that like is ranked with like."""

from __future__ import annotations

from collections.abc import Callable, Collection

from torchbucket._util.progress import say
from torchbucket.train._state import RunState
from torchbucket.train.feeding._run_splits import RunSplits
from torchbucket.train.reporting._history import in_a_line

_MOST_RESCORED = 5


def record_data(
    run: RunState,
    splits: RunSplits,
    changed: Collection[str],
    validate: Callable[[], dict[str, float]],
) -> None:
    """Note today's samples before training starts. Every rank must call this.

    If validation data has changed, the best few checkpoints are scored again, and the others leave
    the ranking.
    """
    ranks = run.passes.replica.ranks
    now = splits.valid_fingerprints()
    tasks = ranks.first(splits.rescored_tasks)
    tasks += [name for name in now if f"tasks.{name}.valid" in changed]
    if not tasks:
        return ranks.first(lambda: splits.write(now))

    fresh: dict[int, dict[str, float]] = {}
    if _is_of(tasks, run.checkpoints.goal.name):
        for step in ranks.first(run.checkpoints.ranked)[:_MOST_RESCORED]:
            run.load_weights(step, None)
            fresh[step] = validate()
            say(f"Step {step} on the new validation data: {in_a_line(fresh[step])}")
        run.load_weights(run.position.step, None)

    def others(scores: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in scores.items() if not _is_of(tasks, name)}

    validations = run.history.validations
    validations |= {step: fresh.get(step) or others(old) for step, old in validations.items()}

    def write() -> None:
        splits.write(now | dict.fromkeys(tasks, "unfinished"))  # so that a kill repeats all this
        run.checkpoints.revise_metrics(
            lambda step, old: run.checkpoints.metrics_of(fresh.get(step, {})) or others(old)
        )
        splits.write(now)

    ranks.first(write)


def _is_of(tasks: Collection[str], name: str) -> bool:
    """Whether a score such as "pos/loss" or "mean(a/f1, b/f1)" depends on one of the tasks."""
    scores = name.removeprefix("mean(").split(", ") if name.startswith("mean(") else [name]
    return any(score.partition("/")[0] in tasks for score in scores)
