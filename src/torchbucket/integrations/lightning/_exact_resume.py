"""`ExactResume`."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from torchbucket._errors import ConfigError
from torchbucket._util.collectives import RankGroup
from torchbucket._util.ddp_buckets import settle_buckets
from torchbucket._util.preemption import Preemption, exit_once_saved, workers_shielded
from torchbucket._util.seeds import derive, seed_all_devices
from torchbucket.integrations.lightning._positions import KEY, Positions

_BATCH, _EPOCH, _EPOCH_END, _VALIDATION, _LOADERS = range(5)


class ExactResume(Positions):
    """A Lightning callback that makes a killed and resumed run equal to an unbroken one.

    Pass it as `Trainer(callbacks=[ExactResume()])`, and resume with `ckpt_path="last"`. It takes no
    arguments, and its methods are for Lightning to call. It seeds the random numbers of every
    batch. It also restores which weights are frozen, scheduled accumulation and, on one device or
    under DDP, gradients that are half accumulated.

    After SIGTERM or Ctrl-C, all ranks save at one step and exit with status 75. That checkpoint is
    the last one of a `ModelCheckpoint`, whose `save_last` is turned on unless you have set it.

    Raises:
        ConfigError: At the start of `fit`, if there is no `ModelCheckpoint` that saves more than
            the weights.
    """

    _seed, _looks_in_all_versions = 0, True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and (saver := _saver(trainer)).save_last is None:
            saver.save_last = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn == "fit" and trainer.early_stopping_callbacks:
            trainer.should_stop = (self._saved or {}).get("has_stopped", False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._ranks, self._preemption = RankGroup(alone=trainer.world_size == 1), Preemption()
        saved = self._saved or {}
        self._seed = (
            int(saved["seed"]) if "seed" in saved else self._ranks.first(torch.initial_seed)
        )
        # Lightning skips on_train_epoch_start in mid-epoch, which is where weights are frozen.
        self._at_start = {name: p.requires_grad for name, p in pl_module.named_parameters()}
        for name, parameter in pl_module.named_parameters():
            parameter.requires_grad = saved.get("requires_grad", {}).get(name, self._at_start[name])
            if name in saved.get("gradients", ()):
                parameter.grad = saved["gradients"][name].to(parameter.device)
        super().on_train_start(trainer, pl_module)
        settle_buckets(trainer.strategy.model)
        self._undo, self._saves = contextlib.ExitStack(), list[Any]()
        self._undo.enter_context(self._preemption)
        self._replace(trainer.fit_loop.epoch_loop, "advance", partial(self._advance, trainer))
        # Its checkpoints would miss what the module's own on_train_batch_end does, such as an EMA.
        for saver in trainer.checkpoint_callbacks:
            later = partial(self._later, saver.on_train_batch_end)
            self._replace(saver, "on_train_batch_end", later)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._seed_for(_EPOCH, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._seed_for(_EPOCH_END, trainer.current_epoch)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if hasattr(self, "_undo"):
            self._seed_for(_VALIDATION, trainer.fit_loop.total_batch_idx)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if not self._is_active or KEY not in checkpoint:
            return
        now = {name: parameter.requires_grad for name, parameter in pl_module.named_parameters()}
        checkpoint[KEY] |= {
            "seed": str(self._seed),
            "has_stopped": trainer.should_stop,
            "accumulate": trainer.accumulate_grad_batches,
            "requires_grad": dict(now.items() - self._at_start.items()),
        }
        is_whole = isinstance(trainer.strategy, SingleDeviceStrategy) or (
            type(trainer.strategy) is DDPStrategy
        )
        if is_whole and checkpoint[KEY]["batches"] and trainer.fit_loop._should_accumulate():
            gradients = {n: p.grad for n, p in pl_module.named_parameters() if p.grad is not None}
            checkpoint[KEY]["gradients"] = self._averaged(gradients, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish()

    def _finish(self) -> None:
        """Leave nothing that could not be pickled for the next spawned `fit`."""
        vars(self).pop("_undo", contextlib.ExitStack()).close()
        for name in ("_ranks", "_preemption", "_saves"):
            vars(self).pop(name, None)

    def _replace(self, owner: Any, name: str, method: Any) -> None:
        setattr(owner, name, method)
        self._undo.callback(delattr, owner, name)

    def _later(self, hook: Any, *args: Any, **kwargs: Any) -> None:
        self._saves.append(partial(hook, *args, **kwargs))

    def _seed_for(self, stage: int, number: int) -> None:
        seed_all_devices(derive(self._seed, stage, number, self._ranks.rank))

    def _start_epoch(self, trainer: Any, fetcher: Any) -> None:
        is_scheduled = any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)
        if is_scheduled and (saved := self._saved) and saved["batches"] and "accumulate" in saved:
            trainer.accumulate_grad_batches = saved["accumulate"]
        super()._start_epoch(trainer, fetcher)

    def _start_fetching(self, loop: Any, fetcher: Any, epoch: int) -> None:
        self._seed_for(_LOADERS, epoch)
        with workers_shielded():
            super()._start_fetching(loop, fetcher, epoch)

    def _advance(self, trainer: Any, fetcher: Any) -> None:
        loop = trainer.fit_loop.epoch_loop
        done = loop.batch_progress.current.ready
        if done % trainer.accumulate_grad_batches == 0 and self._preemption.is_agreed(self._ranks):
            saver = _saver(trainer)
            saver.save_last = True
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
            wait = trainer.strategy.checkpoint_io.teardown
            exit_once_saved(trainer.global_step, wait, self._ranks)
        self._seed_for(_BATCH, loop.batch_progress.total.ready)
        type(loop).advance(loop, fetcher)
        if done + 1 < trainer.num_training_batches and trainer.fit_loop._should_accumulate():
            self._saves.clear()  # averaging the ranks' gradients for it would change the last bits
        self._is_before_validation = True
        while self._saves:
            self._saves.pop(0)()
        self._is_before_validation = False

    def _averaged(self, gradients: dict[str, Any], module: Any) -> dict[str, Any]:
        """Each rank has its own so far. All go on from their mean, as a resumed run will."""
        if self._ranks.size == 1:
            return gradients
        names = set().union(*self._ranks.each(lambda: set(gradients)))
        for name, parameter in module.named_parameters():
            if name in names:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad.div_(self._ranks.size))
                gradients[name] = parameter.grad
        return gradients


def _saver(trainer: Any) -> Any:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    if savers := [saver for saver in savers if not saver.save_weights_only]:
        return max(savers, key=lambda saver: (bool(saver.save_last), saver.save_last is None))
    raise ConfigError("ExactResume needs a ModelCheckpoint that saves more than the weights")
