"""Resuming Lightning's loop at the very place where a checkpoint was taken.

Lightning works that place out from its counters. It loses a loader's state at an epoch's end and
with `estimated_stepping_batches`, and it leaves out the work that follows a batch. So a checkpoint
gets a note of its own here, and the loop is put in that place.

| Taken in | What is still to do there |
|---|---|
| `on_train_batch_end`, or during a validation | "validation", if one is due, and then as below |
| `on_validation_end` | "step": schedulers that follow a score by the step |
| `on_train_epoch_end` | "epoch": schedulers that follow a score by the epoch |
| Anywhere else between two batches | Nothing |

Installing torchbucket gives every Trainer this callback, through Lightning's entry point. It does
nothing unless the training data is a `tb.Loader` or an `ObjectStream`.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loops.loop import _Loop

from torchbucket._errors import DataError
from torchbucket.integrations.lightning._checkpoint_io import (
    CheckpointIO,
    find_checkpoints_in_buckets,
)
from torchbucket.integrations.lightning._loggers import remove_stray_folders

KEY, _VERSION = "torchbucket", 1
_STAGES = ("ready", "started", "processed", "completed")


def callbacks() -> list[Callback]:
    """What the entry point names."""
    if tuple(map(int, lightning.__version__.split(".")[:2])) < (2, 2):
        return []
    find_checkpoints_in_buckets()
    return [Positions()]


class Positions(Callback):
    """Notes in each checkpoint where the loop and its loaders are, and puts them back there."""

    _is_active = _is_before_validation = False
    _saved: dict[str, Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        remove_stray_folders(trainer.loggers if trainer.is_global_zero else [])
        self._saved = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(KEY)
        if self._saved and self._saved["version"] != _VERSION:
            raise DataError(
                f"the checkpoint has version {self._saved['version']}; upgrade torchbucket"
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if type(trainer.strategy.checkpoint_io) is CheckpointIO:
            trainer.strategy.checkpoint_io._is_training = True
        others = [each for each in trainer.callbacks if isinstance(each, Positions)]
        self._is_active = self is max(others, key=lambda each: type(each) is not Positions) and (
            type(self) is not Positions or any(map(_is_ours, _loaders(trainer)))
        )
        if not self._is_active:
            return
        if self._saved:
            _place_epoch(trainer, self._saved)
        # The first hook after the loop has reset its counters and made its iterators.
        loop = trainer.fit_loop.epoch_loop
        loop.on_run_start = lambda fetcher: self._start_epoch(trainer, fetcher)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer.fit_loop.epoch_loop).pop("on_run_start", None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = trainer.fit_loop.epoch_loop
        epochs, batches = trainer.fit_loop.epoch_progress.current, loop.batch_progress.current
        if not self._is_active or trainer.interrupted or batches.ready > batches.processed:
            return  # in the middle of a batch, where Lightning's own guess is as good as any
        epoch, done, pending = epochs.processed, batches.processed, ""
        if epochs.started == epochs.processed:  # it has ended, or has not begun
            if done and not loop._num_ready_batches_reached() and epochs.ready == epoch:
                epoch -= 1  # it was cut short, as by max_steps
            else:
                done, pending = 0, "epoch" if epochs.completed < epoch else ""
        elif batches.completed < done or self._is_before_validation:
            pending = "validation"
        elif trainer.validating:
            pending = "step" if loop.val_loop._has_run else "validation"
        metrics = {name: torch.as_tensor(v).cpu() for name, v in trainer.callback_metrics.items()}
        checkpoint[KEY] = {
            "version": _VERSION,
            "epoch": epoch,
            "batches": done,
            "pending": pending,
            "metrics": metrics,
            "loaders": [_state_of(loader, trainer, epoch, done) for loader in _loaders(trainer)],
        }

    def _start_epoch(self, trainer: Any, fetcher: Any) -> None:
        loop, (saved, self._saved) = trainer.fit_loop.epoch_loop, (self._saved, None)
        loaders, epoch = _loaders(trainer), trainer.current_epoch
        done = saved["batches"] if saved else 0
        if not saved and loop.restarting and loop.batch_progress.current.ready:
            return type(loop).on_run_start(loop, fetcher)  # type: ignore[no-any-return]
        if done and saved and len(saved["loaders"]) != len(loaders):
            raise DataError(f"the checkpoint is of {len(saved['loaders'])} training loaders")
        if saved or epoch == 0:
            fetcher.combined_loader.reset()  # workers that have started at another place
        for number, loader in enumerate(loaders):
            if saved and done:
                _place_loader(loader, saved["loaders"][number], epoch, done, trainer)
            elif _is_ours(loader):
                (_stream_in(loader) or loader).set_epoch(epoch)
        is_resumed = bool(done)
        if done and len(loaders) == 1 and _is_ours(loaders[0]) and not _stream_in(loaders[0]):
            done = loaders[0].step  # another number of ranks may have changed the batches' size
        self._start_fetching(loop, fetcher, epoch)
        if saved and is_resumed:
            _place_batch(trainer, fetcher, done, saved)

    def _start_fetching(self, loop: Any, fetcher: Any, epoch: int) -> None:
        iter(fetcher)
        fetcher._start_profiler = loop._on_before_fetch
        fetcher._stop_profiler = loop._on_after_fetch


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _stream_in(loader: Any) -> Any:
    data: Any = sys.modules.get("torchbucket.data")
    candidates = (loader, getattr(loader, "dataset", None)) if data else ()
    return next((each for each in candidates if isinstance(each, data.ObjectStream)), None)


def _is_ours(loader: Any) -> bool:
    data: Any = sys.modules.get("torchbucket.data")
    return bool(data) and (isinstance(loader, data.Loader) or _stream_in(loader) is not None)


def _state_of(loader: Any, trainer: Any, epoch: int, done: int) -> Any:
    if (stream := _stream_in(loader)) is not None:
        return stream._layout(loader)
    if done and _is_ours(loader) and trainer.fit_loop._data_fetcher.length is None:
        data = sys.modules["torchbucket.data"]  # without a length, Lightning has taken a batch more
        cursor = data.Cursor(epoch, data.position_after(loader, epoch, done))
        return data.state_at(loader, cursor)
    return loader.state_dict() if hasattr(loader, "load_state_dict") else None


def _place_loader(loader: Any, state: Any, epoch: int, done: int, trainer: Any) -> None:
    if (stream := _stream_in(loader)) is not None:
        stream._seek(loader, state, epoch, done)
    elif state is not None:
        loader.load_state_dict(state)
        if _is_ours(loader):
            loader.set_epoch(state["epoch"])  # so that at its end it gives nothing more
    else:
        warnings.warn(
            f"a {type(loader).__name__} cannot resume in the middle of an epoch, so some samples "
            "come twice and others not at all. Use a tb.Loader",
            stacklevel=1,
        )


def _place_epoch(trainer: Any, saved: dict[str, Any]) -> None:
    """Make the loop take the saved epoch for its next, and forget that it has restarted."""
    fit, epoch = trainer.fit_loop, saved["epoch"]
    device = trainer.strategy.root_device
    trainer.callback_metrics.update({name: v.to(device) for name, v in saved["metrics"].items()})
    _Loop.restarting.fset(fit, False)  # type: ignore[attr-defined]
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
        if hasattr(loop, "on_iteration_done"):  # not in older versions
            loop.on_iteration_done()
    if saved["pending"] == "epoch":
        _set(fit.epoch_progress.current, epoch - 1)
        fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
        _set(tracker, epoch)
        # From version 2.5, Lightning does not call on_train_epoch_start twice for one epoch.
        if saved["batches"] and hasattr(fit, "restarted_mid_epoch"):
            tracker.ready = tracker.started = epoch + 1
            fit._restart_stage = "restarted_mid_epoch"
    total = fit.epoch_loop.batch_progress.total
    _set(total, total.processed)


def _place_batch(trainer: Any, fetcher: Any, done: int, saved: dict[str, Any]) -> None:
    loop = trainer.fit_loop.epoch_loop
    _set(loop.batch_progress.current, done)
    fetcher.fetched = done + len(getattr(fetcher, "batches", ()))
    fetcher.done = fetcher.done or done >= trainer.num_training_batches
    loop.batch_progress.is_last_batch = fetcher.done
    if saved["pending"] == "validation":
        loop.on_advance_end(fetcher)
    elif saved["pending"] == "step":
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        loop._batches_that_stepped += not loop._should_accumulate()


def _set(tracker: Any, count: int) -> None:
    vars(tracker).update(dict.fromkeys(_STAGES, count))
