"""The training loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torchbucket._util.preemption import Preempted
from torchbucket._util.progress import Progress, say
from torchbucket._util.seeds import derive
from torchbucket.train._callbacks import Callbacks
from torchbucket.train._saving import Saving, seed_of_step
from torchbucket.train._state import Position
from torchbucket.train._time_spent import TimeSpent
from torchbucket.train.feeding._feeding import Feeding
from torchbucket.train.feeding._waypoints import Waypoints
from torchbucket.train.reporting._history import Goal, History, in_a_line
from torchbucket.train.reporting._loggers import Loggers
from torchbucket.train.reporting._logs import Logs
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import Optimization
from torchbucket.train.step._step import Stepper


@dataclass(kw_only=True, eq=False)
class Loop:
    saving: Saving
    position: Position
    feeding: Feeding
    waypoints: Waypoints
    passes: Passes
    optimization: Optimization
    callbacks: Callbacks
    history: History
    logs: Logs
    loggers: Loggers
    goal: Goal
    stepper: Stepper
    validate: Callable[[], dict[str, float]]
    epochs: int
    steps: int | None  # which end the run, in place of `epochs`
    steps_per_epoch: int
    seed: int
    log_every_steps: int
    spent: TimeSpent = field(default_factory=TimeSpent)

    def train(self) -> None:
        at = self.position
        self.passes.replica.watch_gradients()
        try:
            with contextlib.ExitStack() as workers:
                for feed in self.feeding.feeds.values():
                    workers.callback(feed.close)
                while at.epoch < self._epochs and not self.goal.has_stalled(
                    self.history.validations
                ):
                    summary = self._train_epoch()
                    with self.spent.on("validation"):
                        scores = self.validate()
                    self._finish_epoch(scores)
                    say(f"Epoch {at.epoch}/{self._epochs}  {summary}  {in_a_line(scores)}".rstrip())
        except Preempted:
            self.saving.stop(at.step)
        if at.epoch < self._epochs:
            say(f"Stopping early, since {self.goal.name} no longer improves")

    @property
    def _epochs(self) -> int:
        if self.steps is None:
            return self.epochs
        at = self.position
        left = max(at.epoch_step, self.steps - at.step + at.epoch_step)
        return at.epoch + math.ceil(left / self.steps_per_epoch)

    def _train_epoch(self) -> str:
        at, history, length = self.position, self.history, self.steps_per_epoch
        if self.steps is not None:
            length = min(length, self.steps - at.step + at.epoch_step)
        history.restart_clocks()
        with Progress(
            f"Epoch {at.epoch + 1}/{self._epochs}", total=length, done=at.epoch_step
        ) as bar:
            while at.epoch_step < length:
                self.loggers.send(history.rows)  # only now is the last step's row complete
                should_stop = self._step()
                self.saving.prepare()
                self._call_back("every_steps", at.step, at.epoch + 1)
                is_last = at.epoch_step == length
                if at.step % self.log_every_steps == 0 or is_last:
                    self._log()
                if should_stop:
                    raise Preempted
                if self.saving.is_due(at.step) and not is_last:
                    with self.spent.on("saving"):
                        self.saving.save()
                note = f"{self._summary()}  {in_a_line(history.shown)}" if bar.is_due else ""
                bar.advance(note=note)
        return self._summary()

    def _step(self) -> bool:
        at = self.position
        if not self.passes.replica.ranks.rank:
            self.waypoints.note(at.step, self.feeding)
        task, feed = self.feeding.at(at.step)
        seed = seed_of_step(self.seed, at.step, self.passes.replica.ranks.rank)
        with self.spent.on("step"):
            outcome = self.stepper.step(task, feed, seed, at.step / self.optimization.total_steps)
        self.spent.note_wait(outcome.waited_s)
        feed.advance()
        at.step = at.weights_step = at.step + 1
        at.epoch_step += 1
        self.history.add(at.step, task.name, outcome, feed.tokens_a_sample)
        return outcome.should_stop

    def _finish_epoch(self, scores: dict[str, float]) -> None:
        at = self.position
        at.epoch, at.epoch_step = at.epoch + 1, 0
        self.history.note(at.step, at.epoch, scores)
        self.history.finish_epoch(at.step, scores)
        if self.optimization.follows_scores:
            self.optimization.scheduler.step(self.goal.value(scores))
        # Seeded afresh, since a run that resumed into validation has not made the last step.
        self.passes.replica.device.seed(derive(self.seed, at.step, -1))
        self._call_back("every_epochs", at.epoch, at.epoch)
        with self.spent.on("saving"):
            self.saving.save(scores)

    def _call_back(self, unit: str, count: int, epoch: int) -> None:
        replica = self.passes.replica
        for call in self.callbacks.due(unit, count):
            modes = replica.in_evaluation_mode()
            if (numbers := call()) is not None:
                self.history.note(self.position.step, epoch, numbers)
                self.history.shown |= numbers
            if not replica.model.training:  # a part may be meant to stay so, but never the whole
                replica.set_modes(modes)
            self.optimization.require_same_groups()
            replica.watch_gradients()

    def _log(self) -> None:
        at = self.position
        lr = float(self.optimization.optimizer.param_groups[0].get("lr") or 0)
        retries = {"out_of_memory": self.passes.retries} if self.passes.retries else {}
        self.history.note_training(at.step, at.epoch + 1, {"lr": lr, **retries})
        if self.logs.is_due and self.passes.replica.ranks.rank == 0:
            self.logs.write(self.history.rows)

    def _summary(self) -> str:
        return self.history.summary(self.passes.retries, len(self.feeding.tasks) > 1)
