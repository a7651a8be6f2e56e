"""The training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchbucket._errors import ConfigError
from torchbucket._util.progress import Progress, say
from torchbucket._util.seeds import derive
from torchbucket.train._preemption import EXIT_CODE, Preempted, Preemption
from torchbucket.train._schedule import Schedule
from torchbucket.train._state import Run
from torchbucket.train._task import Callback
from torchbucket.train.reporting._history import in_a_line
from torchbucket.train.step._step import Stepper


@dataclass(kw_only=True, eq=False)
class Loop:
    run: Run
    schedule: Schedule
    stepper: Stepper
    preemption: Preemption
    validate: Callable[[], dict[str, float]]
    call: Callable[[Callback], Any]
    epochs: int
    steps_per_epoch: int
    seed: int
    log_every_steps: int
    checkpoint_every_steps: int

    def train(self) -> None:
        run = self.run
        run.passes.replica.watch_gradients()
        try:
            with contextlib.ExitStack() as workers:
                for feed in run.feeds.values():
                    workers.callback(feed.close)
                while run.epoch < self.epochs and not run.goal.has_stalled(run.history.validations):
                    summary = self._train_epoch()
                    scores = self.validate()
                    self._finish_epoch(scores)
                    say(f"Epoch {run.epoch}/{self.epochs}  {summary}  {in_a_line(scores)}".rstrip())
        except Preempted:
            run.save()
            run.passes.replica.ranks.each(
                run.wait
            )  # no rank may leave early, or torchrun kills all
            say(f"Stopped and saved at step {run.step}; run the same command to go on")
            raise SystemExit(EXIT_CODE) from None
        if run.epoch < self.epochs:
            say(f"Stopping early, since {run.goal.name} no longer improves")

    def _train_epoch(self) -> str:
        run, history, length = self.run, self.run.history, self.steps_per_epoch
        history.restart_clocks()
        with Progress(
            f"Epoch {run.epoch + 1}/{self.epochs}", total=length, done=run.epoch_step
        ) as bar:
            while run.epoch_step < length:
                should_stop = self._step()
                self._call_back("every_steps", run.step, run.epoch + 1)
                is_last = run.epoch_step == length
                if run.step % self.log_every_steps == 0 or is_last:
                    self._log()
                if should_stop:
                    raise Preempted
                if run.step % self.checkpoint_every_steps == 0 and not is_last:
                    run.save()
                note = f"{self._summary()}  {in_a_line(history.shown)}" if bar.is_due else ""
                bar.advance(note=note)
        return self._summary()

    def _step(self) -> bool:
        run = self.run
        task = run.tasks[self.schedule.task_at(run.step)]
        feed = run.feeds[task.name]
        seed = derive(self.seed, run.step, run.passes.replica.ranks.rank)
        outcome = self.stepper.step(task, feed, seed, run.step / run.optimization.total_steps)
        feed.advance()
        run.step = run.weights_step = run.step + 1
        run.epoch_step += 1
        run.history.add(run.step, task.name, outcome)
        return outcome.should_stop

    def _finish_epoch(self, scores: dict[str, float]) -> None:
        run = self.run
        run.epoch, run.epoch_step = run.epoch + 1, 0
        run.history.note(run.step, run.epoch, scores)
        run.history.finish_epoch(run.step, scores)
        if run.optimization.follows_scores:
            run.optimization.scheduler.step(run.goal.value(scores))
        # Seeded afresh, since a run that resumed into validation has not made the last step.
        run.passes.replica.device.seed(derive(self.seed, run.step, -1))
        self._call_back("every_epochs", run.epoch, run.epoch)
        run.save(scores)

    def _call_back(self, unit: str, count: int, epoch: int) -> None:
        history, replica = self.run.history, self.run.passes.replica
        for callback in self.run.callbacks:
            every = getattr(callback, unit)
            if not every or count % every:
                continue
            modes = replica.in_evaluation_mode()
            if isinstance(values := self.call(callback), Mapping):
                numbers = _numbers(values)
                history.note(self.run.step, epoch, numbers)
                history.shown |= numbers
            if not replica.model.training:  # a part may be meant to stay so, but never the whole
                replica.set_modes(modes)
            self.run.optimization.require_same_groups()
            replica.watch_gradients()

    def _log(self) -> None:
        run = self.run
        lr = float(run.optimization.optimizer.param_groups[0].get("lr") or 0)
        retries = {"out_of_memory": run.passes.retries} if run.passes.retries else {}
        run.history.note_training(run.step, run.epoch + 1, {"lr": lr, **retries})
        if run.logs.is_due and run.passes.replica.ranks.rank == 0:
            run.logs.write(run.history.rows)

    def _summary(self) -> str:
        return self.run.history.summary(self.run.passes.retries, len(self.run.tasks) > 1)


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in values.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"a callback returned {list(values)}, which must each be one number: {error}"
        ) from error
