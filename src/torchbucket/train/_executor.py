"""`Executor`: the training loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, Error, require_at_least
from torchbucket._progress import Progress, say
from torchbucket._ranks import find_ranks
from torchbucket._seeds import derive, generators_restored
from torchbucket.checkpoint import Checkpoints, save
from torchbucket.data import Loader
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train._devices import choose_device, seed_device, to_device
from torchbucket.train._schedule import Schedule
from torchbucket.train._task import Task

_STATE_VERSION = 1


class Executor:
    """Trains one model on one or more tasks, and goes on from its newest checkpoint.

    Args:
        output: Gets `checkpoints/`, and the final weights as `model.pt`.
        batch_size: Samples in a step.
        epochs: An epoch has as many steps as all tasks have batches. Raise it to train on.
        tau: Each step draws a task in proportion to `batches ** tau`.
        seed: Of the order of tasks and samples, and of each step's random numbers.
        checkpoint_every_steps: A checkpoint is also written after each epoch.
        device: "auto" takes CUDA, then MPS, then the CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[Task],
        *,
        optimizer: torch.optim.Optimizer,
        output: Uri,
        batch_size: int,
        epochs: int = 1,
        tau: float = 1.0,
        seed: int = 0,
        num_workers: int = 0,
        checkpoint_every_steps: int = 500,
        keep_checkpoints: int | None = 3,
        device: str | torch.device = "auto",
        config: StoreConfig | None = None,
    ) -> None:
        require_at_least(
            1, batch_size=batch_size, epochs=epochs, checkpoint_every_steps=checkpoint_every_steps
        )
        require_at_least(0.0, tau=tau)
        require_at_least(0, seed=seed)
        names = [task.name for task in tasks]
        if not names or len(set(names)) != len(names):
            raise ConfigError(f"give one or more tasks with different names, not {names}")
        if find_ranks().world_size > 1:
            raise ConfigError("the Executor trains in one process; with several, use tb.Loader")

        self.device = choose_device(device)
        self.model, self.tasks, self.optimizer = model.to(self.device), list(tasks), optimizer
        self.step = 0
        self._epochs, self._seed, self._batch_size = epochs, seed, batch_size
        self._num_workers, self._checkpoint_every_steps = num_workers, checkpoint_every_steps
        self._settings = {"tasks": names, "batch_size": batch_size, "tau": tau, "seed": seed}
        self._output, self._config = storage.as_folder(str(storage.parse_uri(output))), config
        self._checkpoints = Checkpoints(
            f"{self._output}checkpoints", keep=keep_checkpoints, config=config
        )
        self._loaders = [
            self._loader(
                task,
                task.train,
                shuffle=True,
                seed=derive(seed, number) >> 1,
                persistent_workers=True,
            )
            for number, task in enumerate(tasks)
        ]
        self._schedule = Schedule([len(loader) for loader in self._loaders], tau, seed)

    def train(self) -> dict[str, float]:
        """Train to the last epoch, and return the final scores as `evaluate` does."""
        self._resume()
        steps_per_epoch = self._schedule.steps_per_epoch
        batches = [_endless(loader) for loader in self._loaders]
        scores = None
        with generators_restored(), contextlib.ExitStack() as stack:
            stack.callback(self._checkpoints.wait)
            for loader in self._loaders:
                stack.callback(loader.close)
            for epoch in range(self.step // steps_per_epoch + 1, self._epochs + 1):
                title = f"Epoch {epoch}/{self._epochs}"
                summary = self._train_until(epoch * steps_per_epoch, batches, title)
                scores = self.evaluate()
                self._save(scores)
                say("  ".join([title, summary, *(f"{n} {v:.4f}" for n, v in scores.items())]))
        save(self.model.state_dict(), f"{self._output}model.pt", config=self._config)
        return self.evaluate() if scores is None else scores

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """Score the model on every task's `valid`, under names such as "pos/loss"."""
        self.model.eval()
        scores: dict[str, float] = {}
        for task in self.tasks:
            if task.valid is not None:
                scores |= {f"{task.name}/{n}": value for n, value in self._score(task).items()}
        return scores

    def _train_until(self, last_step: int, batches: list[Iterator[Any]], title: str) -> str:
        self.model.train()
        meter = _Meter(self._batch_size)
        length = self._schedule.steps_per_epoch
        with Progress(title, total=length, done=self.step % length) as progress:
            while self.step < last_step:
                number = self._schedule.task_at(self.step)
                meter.add(self._train_step(self.tasks[number], next(batches[number])))
                self.step += 1
                if self.step % self._checkpoint_every_steps == 0 or self.step == last_step:
                    meter.require_finite(self.step)
                    if self.step < last_step:
                        self._save({})
                progress.advance(note=meter.summary() if progress.is_due else "")
        return meter.summary()

    def _train_step(self, task: Task, batch: Any) -> Tensor:
        seed_device(self.device, derive(self._seed, self.step, 0))
        loss = task.loss(self.model, to_device(batch, self.device))
        if isinstance(loss, tuple):
            loss = loss[0] / torch.as_tensor(loss[1]).clamp(min=1)
        self.optimizer.zero_grad(set_to_none=True)
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss.detach()

    def _score(self, task: Task) -> dict[str, float]:
        for metric in task.metrics.values():
            metric.to(self.device).reset()
        total = count = 0.0
        loader = self._loader(task, task.valid, tail="exact")
        with Progress(f"Validating {task.name}", total=len(loader)) as progress:
            for number, batch in enumerate(loader):
                batch = to_device(batch, self.device)
                loss = task.loss(self.model, batch)
                if not isinstance(loss, tuple):
                    size = min(self._batch_size, len(task.valid) - number * self._batch_size)
                    loss = loss * size, size
                total, count = total + float(loss[0]), count + float(loss[1])
                inputs = task.metric_inputs(self.model, batch) if task.metric_inputs else ()
                for metric in task.metrics.values():
                    metric.update(*inputs)
                progress.advance()
        scores = {name: float(metric.compute()) for name, metric in task.metrics.items()}
        return {"loss": total / max(count, 1), **scores}

    def _loader(self, task: Task, dataset: Any, **options: Any) -> Loader:
        return Loader(
            dataset,
            global_batch_size=self._batch_size,
            num_workers=self._num_workers,
            collate_fn=task.collate_fn,
            pin_memory=self.device.type == "cuda",
            **options,
        )

    def _save(self, scores: dict[str, float]) -> None:
        state = {
            "version": _STATE_VERSION,
            "settings": self._settings,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "loaders": [loader.state_dict() for loader in self._loaders],
        }
        self._checkpoints.save(self.step, state, metrics=scores)

    def _resume(self) -> None:
        checkpoint = self._checkpoints.load()
        if checkpoint is None:
            return
        state = checkpoint.state
        try:
            if not isinstance(state, dict) or state.get("version") != _STATE_VERSION:
                raise DataError("it was not written by this version of the Executor")
            for name, value in self._settings.items():
                if state["settings"][name] != value:
                    raise DataError(f"{name} was {state['settings'][name]!r}, and is now {value!r}")
            for loader, position in zip(self._loaders, state["loaders"], strict=True):
                loader.load_state_dict(position)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"cannot go on from step {checkpoint.step} in {self._output}: {error}. Undo the "
                "change, or choose another output to start afresh"
            ) from error
        self.step = checkpoint.step
        say(f"Resuming from step {self.step} in {self._output}")


class _Meter:
    """The mean loss and the speed. It sums on the device, so that a step need not wait for it."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._steps = batch_size, 0
        self._total: Tensor | float = 0.0
        self._started_at = time.perf_counter()

    def add(self, loss: Tensor) -> None:
        self._total = self._total + loss.float()
        self._steps += 1

    def require_finite(self, step: int) -> None:
        if not math.isfinite(self._total):
            raise Error(
                f"the loss became {float(self._total)} by step {step}; stopping, so that the "
                "checkpoints stay good. Check the data and the learning rate"
            )

    def summary(self) -> str:
        speed = self._steps * self._batch_size / (time.perf_counter() - self._started_at)
        return f"loss {float(self._total) / self._steps:.4f}  {speed:,.0f} samples/s"


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        yield from loader
