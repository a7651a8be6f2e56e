"""Saving a run and going on from it. Its format is in docs/formats.md.

Each part keeps its own state, and this gathers them. No random state is saved, because every step
seeds its own. Every rank must make each call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchbucket._errors import DataError, Error, NotFoundError
from torchbucket._util.progress import say
from torchbucket.checkpoint import Checkpoint, ShardsLike, is_sharded, summarize_checkpoints
from torchbucket.train._callbacks import Callbacks
from torchbucket.train._changes import allowed_changes, for_inference
from torchbucket.train._pretrained import Pretrained
from torchbucket.train._run_checkpoints import CheckpointsWithGoal
from torchbucket.train.export._run_weights import require_which
from torchbucket.train.feeding._feeding import Feeding
from torchbucket.train.feeding._waypoints import Waypoints
from torchbucket.train.reporting._history import History
from torchbucket.train.reporting._loggers import Loggers
from torchbucket.train.reporting._logs import Logs
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import Optimization

VERSION = 1


@dataclass
class Position:
    """
    Attributes:
        epoch: How many are finished, validation included.
        epoch_step: Steps taken in the epoch under way.
        weights_step: Which step the model's weights are from, once they are trained or loaded.
    """

    step: int = 0
    epoch: int = 0
    epoch_step: int = 0
    weights_step: int | None = None


@dataclass(kw_only=True, eq=False)
class RunState:
    """`identity` gives what must not change unnoticed, and `data_change` tells how data has."""

    output: str
    checkpoints: CheckpointsWithGoal
    logs: Logs
    loggers: Loggers
    position: Position
    passes: Passes
    optimization: Optimization
    feeding: Feeding
    waypoints: Waypoints
    callbacks: Callbacks
    history: History
    pretrained: Pretrained
    deployed: str  # JSON, so that a checkpoint alone gives a model
    identity: Callable[[], Mapping[str, Any]]
    data_change: Callable[[str], str]
    feeding_settings: Callable[[], Mapping[str, Any]]
    trust: bool

    def __post_init__(self) -> None:
        self._replica, self._ranks = self.passes.replica, self.passes.replica.ranks

    def save(self, scores: Mapping[str, float] | None = None) -> None:
        self._ranks.each(self._require_finite)
        self._replica.share_buffers()
        metrics, state = self.checkpoints.metrics_of(scores or {}), self._state()
        self._ranks.first(
            lambda: self.waypoints.write(self.checkpoints.require_owner, **self.feeding_settings())
        )
        self._ranks.each(lambda: self.checkpoints.save(self.position.step, state, metrics=metrics))
        self._ranks.first(lambda: self.logs.write(self.history.rows))

    def scores_at(self, step: int) -> dict[str, float]:
        """The validation scores of that step's weights, if it has any."""
        self._ranks.each(self.wait)

        def read() -> dict[str, float]:
            saved = summarize_checkpoints(f"{self.output}checkpoints", self.checkpoints.config)
            return saved.metrics.get(step, {}) if saved else {}

        return self._ranks.first(read)

    def prepare(self) -> None:
        moments = self.optimization.state_dicts()[0]
        self.checkpoints.prepare([self._replica.model.state_dict(), moments])

    def wait(self) -> None:
        self.checkpoints.wait()
        self.logs.wait()

    def resume(self, allowed: Iterable[str]) -> list[str] | None:
        """Go on from the newest checkpoint, and return the settings that changed; None if new."""
        self._ranks.each(self.wait)
        self.logs.start_over()
        self.waypoints.start()
        checkpoint = self._read(None)
        if checkpoint is None:
            return None
        checkpoint = self._before_new_skips(checkpoint, allowed)
        state, (run,) = checkpoint.state, checkpoint.state["run"]
        try:
            changed = allowed_changes(run, self.identity(), allowed, self.data_change, self.output)
            self._replica.load_weights(state["model"])
            moments = state.get("moments", {})
            self.optimization.load(moments, run["optimization"], checkpoint.step, changed)
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"cannot go on from step {checkpoint.step} in {self.output}: {error}"
            ) from error
        self.feeding.place(run, self._ranks, changed)
        self.callbacks.load_state_dict(run["callbacks"])
        self._replica.load_flags(run)
        self._ranks.each(lambda: self.history.load_state_dict(run["history"]))
        self.position.step = self.position.weights_step = checkpoint.step
        self.position.epoch, self.position.epoch_step = run["epoch"], run["epoch_step"]
        self.passes.retries = run["retries"]
        self.pretrained.record = dict(run.get("pretrained", {}))
        is_finished = checkpoint.step >= run["optimization"]["total_steps"]
        is_finished = is_finished or self.checkpoints.goal.has_stalled(self.history.validations)
        if "pretrained" not in allowed:
            self._ranks.first(lambda: self.pretrained.compare(self.output, is_finished))
        told = f", with changes to {', '.join(changed)}" if changed else ""
        say(f"Resuming from step {checkpoint.step} in {self.output}{told}")
        return changed

    def load_weights(
        self, which: int | str, allowed: Iterable[str] | None, *, required: bool = True
    ) -> None:
        """Those of a step, of the "last" checkpoint or of the "best".

        Other data may be scored with them, but not under other classes or another description,
        unless that is `allowed`. None allows everything.
        """
        require_which(which)
        self._ranks.each(self.wait)
        step = which if isinstance(which, int) else None
        if which == "best" and self.checkpoints.goal.name:
            step = self._ranks.first(self.checkpoints.best_step)
        if step is not None and step == self.position.weights_step:
            return
        checkpoint = self._read(step, skip="moments")
        if checkpoint is None:
            if required:
                raise NotFoundError(f"{self.output} has no checkpoint; train first")
            return
        (run,) = checkpoint.state["run"]
        try:
            if allowed is not None:
                allowed_changes(for_inference(run), for_inference(self.identity()), allowed)
            self._replica.load_weights(checkpoint.state["model"])
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"cannot use step {checkpoint.step} in {self.output}: {error}"
            ) from error
        self.position.weights_step = checkpoint.step

    def _before_new_skips(self, checkpoint: Checkpoint, allowed: Iterable[str]) -> Checkpoint:
        """The newest that has skipped just what `skip_steps` says of the steps before it."""
        then = checkpoint.state["run"][0].get("skip_steps", [])
        now = self.feeding.skips_within(checkpoint.step)
        if then == now:
            return checkpoint
        first = min(pair[0] for pair in (*then, *now) if (pair in then) != (pair in now))
        steps = self._ranks.first(self.checkpoints.steps)
        if not (earlier := [step for step in steps if step < first]):
            raise DataError(
                f"skip_steps has changed from step {first} on, and {self.output} has no checkpoint "
                f"before that, but only the steps {steps}"
            )
        if "skip_steps" not in allowed:
            raise DataError(
                f"skip_steps was {then} and is {now}, so the run would go back from step "
                f"{checkpoint.step} to {earlier[-1]}. To do that, pass --allow-change skip_steps, "
                "or allow_changes=['skip_steps'] in Python"
            )
        return self._read(earlier[-1])  # type: ignore[return-value]

    def _state(self) -> dict[str, Any]:
        bad_samples = self.feeding.bad_samples(self._ranks)
        moments, optimization = self.optimization.state_dicts()
        model, run = self._replica.model.state_dict(), dict[str, Any]()

        def describe() -> dict[str, Any]:
            run.update(
                {**self.identity(), **self.feeding.places(), **self._replica.flags()},
                bad_samples=bad_samples,
                skip_steps=self.feeding.skips_within(self.position.step),
                epoch=self.position.epoch,
                epoch_step=self.position.epoch_step,
                retries=self.passes.retries,
                pretrained=self.pretrained.record,
                deployed=self.deployed,
                optimization=optimization,
                callbacks=self.callbacks.state_dict(),
                history=self.history.state_dict(),
            )
            # A sharded save takes it from any rank, so all need rank 0's.
            return run if self._replica.is_sharded else {}

        run = self._ranks.first(describe) or run
        # In a tuple, which a sharded save keeps whole; it would turn a dict's keys into text.
        return {"version": VERSION, "model": model, "moments": moments, "run": (run,)}

    def _read(self, step: int | None, skip: str = "") -> Checkpoint | None:
        into = None
        if self._replica.is_sharded:
            likes = {("model", name): v for name, v in self._replica.model.state_dict().items()}
            likes |= {("moments", str(n)): p for n, p in enumerate(self.optimization.parameters)}
            into = ShardsLike({path: v for path, v in likes.items() if is_sharded(v)}, skip)
        found: list[Checkpoint | None] = []

        def read() -> int | None:
            found.append(checkpoint := self.checkpoints.load(step, into=into, trust=self.trust))
            return checkpoint.step if checkpoint else None

        steps, checkpoint = self._ranks.each(read), found[0]
        if len(set(steps)) > 1:
            raise DataError(
                f"the ranks find different checkpoints in {self.output} (steps {steps}); the "
                "output must be a bucket, or a folder that all machines share"
            )
        if checkpoint:
            state, place = checkpoint.state, f"step {checkpoint.step} in {self.output}"
            if not isinstance(state, dict) or not {"version", "run"} <= state.keys():
                raise DataError(f"{place} was not written by an Executor; choose another output")
            if state["version"] != VERSION:
                raise DataError(f"{place} has version {state['version']!r}; upgrade torchbucket")
        return checkpoint

    @torch.no_grad()
    def _require_finite(self) -> None:
        """The last step may have ruined the weights while its loss was still finite."""
        self.history.require_finite()
        parts = [p.to_local() if is_sharded(p) else p for p in self.optimization.parameters]  # type: ignore[attr-defined]
        # By the largest value, since a mask may hold minus infinity on purpose.
        peaks = [(p.abs() if p.is_complex() else p).max().float() for p in parts if p.numel()]
        if peaks and not torch.stack(peaks).max() < math.inf:
            raise Error(
                f"the weights are not finite after step {self.position.step}; stopping, so that "
                "the checkpoints stay good. Check the data and the learning rate"
            )
