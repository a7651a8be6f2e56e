"""A run's checkpoints, ranked by its goal."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torchbucket.checkpoint import Checkpoints, claim_on
from torchbucket.storage import StoreConfig
from torchbucket.train.reporting._history import Goal


class CheckpointsWithGoal(Checkpoints):
    """Works the goal out from each one's scores, so that `best` can be changed at a resume."""

    def __init__(self, uri: str, goal: Goal, keep: int | None, config: StoreConfig | None) -> None:
        super().__init__(uri, keep=keep, best=goal.name or None, mode=goal.mode, config=config)
        self.goal, self.config = goal, config

    def take_over(self) -> None:
        """At the start of training, and not at the first save, since logs come before that."""
        self._claim = claim_on(self._folder)
        self._claim.take(self._folder)

    def require_owner(self) -> None:
        """Before each write to the output: raise if a later job has taken over."""
        self._require_owner()

    def metrics_of(self, scores: Mapping[str, float]) -> dict[str, float]:
        goal = {self.goal.name: self.goal.value(scores)} if scores and self.goal.name else {}
        return {**scores, **goal}

    def ranked(self) -> list[int]:
        """The steps that have a score, the best first."""
        scores = {r.step: self._score(r.metrics) for r in self._folder.survey().live}
        sign = -1 if self._mode == "max" else 1
        known = {
            step: sign * n for step, n in scores.items() if n is not None and not math.isnan(n)
        }
        return sorted(known, key=known.__getitem__)

    def folders_after(self, step: int) -> list[str]:
        """The names of the later checkpoints, which a run that goes on from `step` abandons."""
        return [record.folder for record in self._folder.survey().sound if record.step > step]

    def revise_metrics(self, revise: Callable[[int, dict[str, float]], dict[str, float]]) -> None:
        for record in self._folder.survey().sound:
            if (metrics := revise(record.step, record.metrics)) != record.metrics:
                self.require_owner()
                self._folder.commit(replace(record, metrics=metrics))

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        return self.goal.value(metrics) if self.goal.is_among(metrics) else None


def described_names(output: str, config: StoreConfig | None) -> list[str] | None:
    """The dotted names in the description of the run in `output`, if there is one."""
    checkpoint = Checkpoints(f"{output}checkpoints", config=config).load()
    state = checkpoint.state if checkpoint else None
    is_run = isinstance(state, dict) and "run" in state
    return list(state["run"][0]["description"]) if state and is_run else None
