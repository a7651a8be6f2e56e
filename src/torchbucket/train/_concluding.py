"""The end of a run: its best weights, their scores, and the files that it leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchbucket._util.progress import say
from torchbucket.train._state import RunState
from torchbucket.train.reporting._classes import Confusion, confusions_of
from torchbucket.train.reporting._results import say_confusions, say_results, write_results


def conclude(
    run: RunState, score: Callable[[str], dict[str, float]]
) -> tuple[dict[str, float], dict[str, Confusion]]:
    """`score` takes a split's name. Every rank must call this."""
    replica, tasks, checkpoints = run.passes.replica, run.feeding.tasks, run.checkpoints
    if checkpoints.goal.name:
        run.load_weights("best", None)
    step = run.position.weights_step
    valid = run.history.validations.get(step or 0)
    if valid is None or confusions_of(tasks):  # the history has only single numbers
        valid = score("valid") | (valid or {})
    confusion = confusions_of(task for task in tasks if task.valid is not None)
    test = score("test")
    of_test = confusions_of(task for task in tasks if task.test is not None)
    confusion |= {f"test/{name}": each for name, each in of_test.items()}
    test_scores = {f"test/{name}": value for name, value in test.items()}
    scores = valid | test_scores
    run.loggers.send(
        [*run.history.rows[:-1], *(row | test_scores for row in run.history.rows[-1:])]
    )

    weights = replica.whole_weights()
    results: dict[str, Any] = {"step": step, "scores": scores}
    results |= {"confusion": confusion} if confusion else {}
    replica.ranks.first(lambda: run.logs.write(run.history.rows))
    replica.ranks.first(
        lambda: write_results(
            run.output, weights, results, checkpoints.require_owner, checkpoints.config
        )
    )
    say_results(f"Step {step}", {"valid": valid, "test": test})
    say_confusions(confusion, scores)
    say(f"Weights: {run.output}model.pt")
    return scores, confusion
