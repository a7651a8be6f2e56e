"""`Executor`: its settings and its verbs. The loop itself is in `_loop.py`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from torchbucket import storage
from torchbucket._errors import ConfigError, require_at_least, require_one_of
from torchbucket._util.preemption import EXIT_CODE
from torchbucket._util.seeds import generators_restored
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train._announcing import announcing
from torchbucket.train._callbacks import Callbacks
from torchbucket.train._changes import identity_of
from torchbucket.train._check import CheckReport, read_split, restoring_weights, try_one_step
from torchbucket.train._concluding import conclude
from torchbucket.train._evaluation import score
from torchbucket.train._loop import Loop
from torchbucket.train._peek import data_of
from torchbucket.train._predicting import predict, rows_of_output
from torchbucket.train._pretrained import Pretrained
from torchbucket.train._rescoring import record_data
from torchbucket.train._run_checkpoints import CheckpointsWithGoal
from torchbucket.train._saving import Saving
from torchbucket.train._state import Position, RunState
from torchbucket.train._task import SPLITS, Callback, Task, choose_task, is_loader, require_samples
from torchbucket.train._time_spent import TimeSpent
from torchbucket.train.export._deploying import Onnx, deploy, require_exportable
from torchbucket.train.export._deployment import model_document
from torchbucket.train.export._run_weights import Which
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.feeding._feeding import Feeding, with_lengths
from torchbucket.train.feeding._feeds import Reading
from torchbucket.train.feeding._run_splits import RunSplits
from torchbucket.train.feeding._waypoints import Waypoints
from torchbucket.train.reporting._classes import Confusion, confusions_of
from torchbucket.train.reporting._history import Goal, History, Mode
from torchbucket.train.reporting._log_pages import LogPages
from torchbucket.train.reporting._loggers import Logger
from torchbucket.train.reporting._logs import Logs, formats_and_loggers
from torchbucket.train.reporting._tables import to_json
from torchbucket.train.step._devices import choose_device
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import MakeScheduler, Optimization
from torchbucket.train.step._parallel import Replica, abandon_ranks, join_ranks
from torchbucket.train.step._step import Stepper, freeze_teacher


class Executor:
    """Trains one model on one or more tasks, and goes on exactly from its newest checkpoint.

    Under torchrun, every rank makes the same calls. `evaluate`, `predict` and `deploy` use the
    weights that are in the model, unless you name a `checkpoint`. An Executor that has not trained
    yet first loads the output's best checkpoint, if there is one.

    Args:
        model: The module to train. It may be compiled, or sharded with FSDP2.
        tasks: What it is to learn. Each step trains one of them.
        optimizer: The optimizer. It must have every parameter that will ever be trained.
        output: The folder for the checkpoints, the logs and `run.json`. At the end it also gets
            `model.pt` and `results.json`.
        batch_size: The samples in a step, over all ranks.
        micro_batch_size: The most samples that a rank takes at once. A larger share is divided, and
            its gradients are accumulated. By default it is divided only when memory runs out.
        drop_last: Whether to leave out an epoch's last batch if it is short. BatchNorm cannot train
            on a single sample.
        epochs: How many epochs to train. The run validates and saves after each.
        steps: How many steps to train, in place of `epochs`. The last epoch may then be short.
        skip_steps: Pairs of a first and a last step whose data is passed over, as after a spike in
            the loss.
        steps_per_epoch: The steps in an epoch. By default it is the number of all tasks' batches.
        tau: Each step draws a task in proportion to `batches ** tau`. So 1 follows the tasks'
            sizes, and 0 treats them equally.
        seed: Decides the order of tasks and samples, and the random numbers of each step.
        scheduler: "constant", "linear", "cosine", or a function of `(optimizer, total_steps)` that
            returns a scheduler. It is stepped after each step, except that `ReduceLROnPlateau` is
            stepped after each epoch, with the score `best`.
        warmup: The steps in which the rate of a named scheduler rises from 0. A number below 1 is
            a share of all steps.
        clip_grad_norm: The largest norm of a step's gradient. By default it is not clipped.
        precision: "fp32", or "bf16" or "fp16" for mixed precision. "fp16" needs PyTorch 2.3.
        pretrained: A file of weights, a deployed model or another run's output to start from.
            Tensors whose names and shapes fit are loaded, and a known class keeps its weights.
        pretrained_checkpoint: Which of that run's checkpoints to take: "best", "last" or a step.
            By default it is the best.
        best: The validation score that picks the final weights, such as "pos/loss". Several names
            stand for their mean. Without it, the last checkpoint counts as the best.
        mode: Whether "min" or "max" of `best` is best. Losses and most metrics know this.
        patience: Stop after this many epochs without a better score. By default it never stops
            early.
        callbacks: Functions to call every so many steps or epochs.
        logs: Where the log goes. "jsonl", "csv" and "tensorboard" are files in the output, which
            are uploaded every minute and with each checkpoint. "wandb", "mlflow" and "swanlab"
            are those services. From Python, an entry may also be a `Logger`.
        log_every_steps: The steps between two rows of the log.
        checkpoint_every_steps: The steps between two checkpoints. There is also one after each
            epoch.
        keep_checkpoints: How many of the newest checkpoints to keep, besides the best. From
            Python, None keeps all.
        allow_changes: The names of settings that may differ from the checkpoint's, or the starts
            of such names. The error about a change tells its name.
        description: Plain data about the model, such as its vocabulary. It is deployed with the
            weights, and must not change. What is under "training" is compared only on a resume,
            and is not deployed.
        notes: Plain data that `torchbucket runs` shows, and that may change. It is deployed too,
            except for what is under "config".
        num_workers: How many processes read each task's data on each rank. With 0, the rank does.
        max_bad_samples: How many training samples may fail in an epoch on each rank. Each is
            replaced by another, with a warning.
        device: A device such as "cpu" or "cuda:1". "auto" takes CUDA, then a vendor's plug-in,
            then MPS, then the CPU.
        fsdp: Whether to shard the model over the ranks with FSDP2, which needs PyTorch 2.7.
        trust: Whether the output's checkpoints may hold objects of any class, which can run code.
        config: How to reach the store. None uses the defaults and the environment.

    Attributes:
        model: The module that it trains.
        optimizer: The optimizer.
        tasks: The tasks.
        device: The device of this rank.
        confusion: By task, the confusion matrix of the latest scoring. See `class_metrics`.

    Raises:
        ConfigError: A setting is out of range, or does not go with the others.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[Task],
        *,
        optimizer: torch.optim.Optimizer,
        output: Uri,
        batch_size: int,
        micro_batch_size: int | None = None,
        drop_last: bool = False,
        epochs: int = 1,
        steps: int | None = None,
        skip_steps: Sequence[Sequence[int]] = (),
        steps_per_epoch: int | None = None,
        tau: float = 1.0,
        seed: int = 0,
        scheduler: str | MakeScheduler = "constant",
        warmup: float = 0,
        clip_grad_norm: float | None = None,
        precision: str = "fp32",
        pretrained: Uri | None = None,
        pretrained_checkpoint: Which = None,
        best: str | Sequence[str] | None = None,
        mode: Mode | None = None,
        patience: int | None = None,
        callbacks: Sequence[Callback] = (),
        logs: Sequence[str | Logger] = ("jsonl",),
        log_every_steps: int = 50,
        checkpoint_every_steps: int = 500,
        keep_checkpoints: int | None = 3,
        allow_changes: Sequence[str] = (),
        description: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        num_workers: int = 0,
        max_bad_samples: int = 0,
        device: str | torch.device = "auto",
        fsdp: bool = False,
        trust: bool = False,
        config: StoreConfig | None = None,
    ) -> None:
        optional = {"micro_batch_size": micro_batch_size, "steps_per_epoch": steps_per_epoch}
        optional |= {"keep_checkpoints": keep_checkpoints, "steps": steps}
        require_at_least(1, **{name: size for name, size in optional.items() if size is not None})
        require_at_least(1, batch_size=batch_size, epochs=epochs, log_every_steps=log_every_steps)
        require_at_least(1, checkpoint_every_steps=checkpoint_every_steps)
        require_at_least(0.0, tau=tau)
        require_at_least(0, seed=seed)
        _require_parts(tasks, callbacks)
        formats, loggers = formats_and_loggers(logs)
        if steps and epochs != 1:
            raise ConfigError("give epochs or steps; steps_per_epoch sets how often to validate")
        sized = partial(with_lengths, is_in_steps=bool(steps), max_bad_samples=max_bad_samples)
        tasks, steps = list(map(sized, tasks)), steps and int(steps)
        # NumPy's integers overflow in seeds, and could not be saved.
        batch_size, epochs, seed = int(batch_size), int(epochs), int(seed)
        steps_per_epoch = steps_per_epoch and int(steps_per_epoch)
        micro_batch_size = micro_batch_size and int(micro_batch_size)
        self.model, self.tasks, self.optimizer = model, list(tasks), optimizer
        self._by_name = {task.name: task for task in tasks}
        self._output, self._config = storage.as_folder(str(storage.parse_uri(output))), config
        self._checkpoint_every_steps = checkpoint_every_steps
        self._is_training, self.confusion = False, dict[str, Confusion]()
        self._allowed = [allow_changes] if isinstance(allow_changes, str) else list(allow_changes)
        goal = Goal(tasks, best, mode, patience)

        self._splits = RunSplits(self.tasks, self._output, config, trust)
        self._splits.follow_run()

        chosen = choose_device(device)
        self.device, self._ranks = chosen.place, join_ranks(chosen)
        self._replica = Replica(model, chosen, self._ranks, precision=precision, fsdp=fsdp)
        for task in tasks:
            freeze_teacher(task, model, self.device)
        self._reading = Reading(
            ranks=self._ranks,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            num_workers=num_workers,
            card=self.device if self.device.type == "cuda" else None,
        )
        training = replace(
            self._reading, shuffle=True, drop_last=drop_last, max_bad_samples=max_bad_samples
        )
        feeding = Feeding(self.tasks, training, seed=seed, tau=tau, skip_steps=skip_steps)
        settings: dict[str, Any] = {
            "batch_size": batch_size,
            "drop_last": bool(drop_last),
            "steps_per_epoch": steps_per_epoch,
            "tau": float(tau),
            "seed": seed,
            "precision": precision,
        }
        of_feeding = {key: settings[key] for key in ("batch_size", "drop_last", "seed", "tau")}
        of_feeding |= {"skip_steps": list(feeding.skips.items()), "is_in_steps": bool(steps)}
        steps_per_epoch = steps_per_epoch or sum(feeding.lengths)
        optimization = Optimization(
            self._replica,
            optimizer,
            total_steps=steps or epochs * steps_per_epoch,
            scheduler=scheduler,
            warmup=warmup,
            clip_grad_norm=clip_grad_norm,
            mode=goal.mode,
        )
        if optimization.follows_scores and not goal.name:
            raise ConfigError("ReduceLROnPlateau needs best, the name of the score to follow")

        folder = f"{self._output}checkpoints/"
        checkpoints = CheckpointsWithGoal(folder, goal, keep_checkpoints, config)
        self._position, classes = Position(), {task.name: task.classes or () for task in tasks}
        described, noted = (json.loads(to_json(dict(d or {}))) for d in (description, notes))
        deployed = {
            "classes": classes,
            "description": {key: v for key, v in described.items() if key != "training"},
            "notes": {key: v for key, v in noted.items() if key != "config"},
        }
        parts: dict[str, Any] = {
            "position": self._position,
            "passes": (passes := Passes(self._replica)),
            "optimization": optimization,
            "feeding": feeding,
            "waypoints": Waypoints(self._output, config),
            "callbacks": Callbacks(callbacks, lambda callback: callback.action(self)),
            "history": History(LogPages(f"{folder}log/", checkpoints.require_owner, config)),
            "logs": Logs(self._output, formats, checkpoints.require_owner, config),
            "loggers": loggers,
        }
        settings |= {"callbacks": list(parts["callbacks"].stateful()), **optimization.settings}
        settings |= {"best": goal.name, "mode": goal.mode}
        self._run = RunState(
            **parts,
            output=self._output,
            checkpoints=checkpoints,
            identity=cache(partial(identity_of, settings, self.tasks, described)),
            pretrained=Pretrained(pretrained, pretrained_checkpoint, classes, config),
            deployed=json.dumps(deployed),
            data_change=self._splits.change_in,
            feeding_settings=cache(lambda: of_feeding | {"data": data_of(tasks)}),
            trust=trust,
        )
        shown = {
            **settings,
            "epochs": epochs,
            "steps": steps,
            "pretrained": self._run.pretrained.name,
        }
        del shown["optimizer.parameters"]
        self._status = {"total_steps": optimization.total_steps, "settings": shown, "notes": noted}
        saving = Saving(
            self._run.save,
            self._run.wait,
            self._ranks,
            checkpoint_every_steps,
            None,
            self._run.prepare,
        )
        preemption = saving.preemption
        self._loop = Loop(
            **parts,
            saving=saving,
            goal=goal,
            stepper=Stepper(passes, optimization, preemption, batch_size),
            validate=lambda: self._score("valid", self.tasks, lambda: preemption.is_requested),
            epochs=epochs,
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            seed=seed,
            log_every_steps=log_every_steps,
        )

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._position.epoch

    @property
    def rank(self) -> int:
        """The number of this process among all that train, from 0."""
        return self._ranks.rank

    def train(self) -> dict[str, float]:
        """Train to the end, and leave the best weights in the model.

        Returns:
            Their scores, named like "pos/loss" for validation and "test/pos/loss" for test data.

        Raises:
            SystemExit: With code 75, after SIGTERM or Ctrl-C, once a checkpoint is safe.
            DataError: The data or a setting differs from the checkpoint's, or a later job has
                taken over the output.
            Error: The loss or a weight is not finite, or a logger cannot start for a new run.
        """
        run, preemption = self._run, self._loop.saving.preemption
        with generators_restored(), contextlib.ExitStack() as stack:
            stack.callback(run.wait)
            self.model.train()
            self._splits.forget()
            if (changed := run.resume(self._allowed)) is None:
                self._start_afresh()
            self._ranks.first(lambda: self._splits.require_apart(self.tasks))
            self._ranks.first(run.checkpoints.take_over)
            spent = self._loop.spent = TimeSpent()
            announced = announcing(run, spent, self._status, self._checkpoint_every_steps)
            self._ranks.first(lambda: stack.enter_context(announced))
            record_data(run, self._splits, changed or (), lambda: self._score("valid", self.tasks))
            with preemption, self._training():
                self._loop.train()
                self._ranks.each(run.wait)
            # From here on nothing can be lost, so a signal may have its usual effect.
            if any(self._ranks.each(lambda: preemption.is_requested)):
                raise SystemExit(EXIT_CODE)
            scores, self.confusion = conclude(run, lambda split: self._score(split, self.tasks))
            self._ranks.each(stack.close)
            return scores

    def evaluate(
        self, split: str = "valid", *, task: str | None = None, checkpoint: Which = None
    ) -> dict[str, float]:
        """Score the model on one split. Each sample counts once, on any number of ranks.

        Args:
            split: "train", "valid" or "test".
            task: The name of the task to score. None means all that have this split.
            checkpoint: "best", "last" or a step, to load those weights first.

        Returns:
            The losses and the metrics, under names such as "pos/loss".

        Raises:
            ConfigError: There is no such task, or no such data.
            NotFoundError: There is no such checkpoint.
            DataError: The validation data has samples that the output's run has trained on, or the
                checkpoint has other classes or another description.
        """
        require_one_of(SPLITS, split=split)
        tasks = self.tasks if task is None else [choose_task(self._by_name, task)]
        if all(getattr(task, split) is None for task in tasks):
            raise ConfigError(f"there is no {split} data in {[task.name for task in tasks]}")
        if split == "valid" and not self._is_training:
            self._ranks.first(lambda: self._splits.check_for_scoring(tasks))
        self._choose_weights(checkpoint)
        return self._score(split, tasks)

    def predict(
        self,
        inputs: Any,
        output: Uri | None = None,
        *,
        task: str | None = None,
        checkpoint: Which = None,
        **options: Any,
    ) -> list[Any]:
        """Predict a result for each sample.

        Args:
            inputs: A map-style dataset. With one rank it may also be a loader.
            output: A file for the results, or None to return them. A name that ends in ".jsonl"
                gives JSON Lines, ".csv" gives CSV, and any other gives tab-separated lines.
            task: The task's name. None means the only one.
            checkpoint: "best", "last" or a step, to load those weights first.
            **options: Further arguments for the task's `predict`, such as `top_k` for pictures.

        Returns:
            The results in the order of the inputs, or with `output` only those that have an error.

        Raises:
            ConfigError: There is no such task, or `inputs` is no dataset.
            NotFoundError: There is no such checkpoint.
        """
        chosen = choose_task(self._by_name, task)
        require_samples(inputs, "inputs")
        if is_loader(inputs) and self._ranks.size > 1:
            raise ConfigError("with several ranks, inputs must be a dataset, to keep their order")
        self._choose_weights(checkpoint)
        function = chosen.predict or partial(rows_of_output, chosen.model_inputs)
        feed = self._feed(inputs, chosen, "inputs")
        return predict(self._run.passes, function, options, feed, output, self._config)

    def deploy(
        self,
        uri: Uri | None = None,
        *,
        onnx: Onnx = False,
        checkpoint: Which = None,
    ) -> str:
        """Write the weights with their classes, description and scores, for `load_model`.

        Args:
            uri: The folder. None means `deployed/` in the output.
            onnx: True also exports the model, traced with the first task's `model_inputs`. Nothing
                is written unless onnxruntime gives the model's own results. With "int8" it then
                gets 8-bit weights, and the validation scores before and after are printed.
            checkpoint: "best", "last" or a step, to load those weights first.

        Returns:
            The folder's URI.

        Raises:
            ConfigError: A package or a PyTorch version that ONNX needs is missing.
            NotFoundError: There is no such checkpoint.
        """
        require_exportable(self._replica, onnx)
        folder = f"{self._output}deployed" if uri is None else str(storage.parse_uri(uri))
        self._choose_weights(checkpoint)
        run, step, task = self._run, self._position.weights_step or 0, self.tasks[0]
        feed = self._feed(task.train, task, task.name)

        def example() -> tuple[Any, ...]:
            with contextlib.closing(feed):
                return task.model_inputs(feed.take().pieces[0].data)

        is_current = self._is_training and step in run.history.validations  # and not yet saved
        scores = run.history.validations[step] if is_current else run.scores_at(step)
        deploy(
            self._replica,
            folder,
            model_document(step, json.loads(run.deployed), self._output, scores),
            onnx=onnx,
            example=example,
            file_makers=[task.deployed_files for task in self.tasks],
            scored=(self.tasks, self._reading),
            require_owner=run.checkpoints.require_owner if self._is_training else bool,
            config=self._config,
        )
        return folder

    def check(self) -> CheckReport:
        """Read every split, and try one step of each task. Nothing is written or changed.

        Returns:
            The counts of samples and labels, the bad samples, and each task's loss.

        Raises:
            DataError: The validation data has samples that are, or have been, trained on.
        """
        self._ranks.first(lambda: self._splits.require_apart(self.tasks))
        report = CheckReport()
        for task in self.tasks:
            for split in SPLITS:
                if getattr(task, split) is not None:
                    report.splits[f"{split}/{task.name}"] = read_split(task, split, self._reading)
        with generators_restored(), restoring_weights(self._replica, self._run.optimization):
            if self._position.weights_step is None:
                self._run.pretrained.load_into(self._replica)
            for task in self.tasks:
                found = report.splits[f"train/{task.name}"]
                if found.bad < found.samples:
                    reading = replace(self._reading, max_bad_samples=1 << 30 if found.bad else 0)
                    report.losses[task.name] = try_one_step(
                        task, reading, self._run.passes, self._loop.stepper
                    )
        return report

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._is_training = True
        try:
            yield
        except Exception:
            abandon_ranks()
            raise
        finally:
            self._is_training = False

    def _start_afresh(self) -> None:
        self._run.pretrained.start(self._replica)
        self._position.weights_step = self._position.step

    def _choose_weights(self, checkpoint: Which) -> None:
        if checkpoint is not None and self._is_training:
            raise ConfigError("a callback cannot name a checkpoint; training would go on from it")
        if checkpoint is not None:
            self._run.load_weights(checkpoint, self._allowed)
        elif self._position.weights_step is None:
            self._run.load_weights("best", self._allowed, required=False)
            if self._position.weights_step is None:
                self._start_afresh()

    def _feed(self, data: Any, task: Task, what: str) -> Feed:
        for other in self.tasks:
            if other.train is data and is_loader(data):  # which serves one loop at a time
                self._run.feeding.feeds[other.name].close()
        return self._reading.feed(data, task.collate_fn, what)

    def _score(
        self, split: str, tasks: Sequence[Task], should_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        scores: dict[str, float] = {}
        for task in tasks:
            if (data := getattr(task, split)) is not None:
                feed = self._feed(data, task, f"{split}/{task.name}")
                scores |= score(self._run.passes, task, feed, should_stop)
        self.confusion = confusions_of(t for t in tasks if getattr(t, split) is not None)
        return scores


def _require_parts(tasks: Sequence[Task], callbacks: Sequence[Callback]) -> None:
    for name, kind, values in [("tasks", Task, tasks), ("callbacks", Callback, callbacks)]:
        if not isinstance(values, Sequence) or not all(isinstance(v, kind) for v in values):
            raise ConfigError(f"{name} must be a list of tb.{kind.__name__}")
    names = [task.name for task in tasks]
    if not names or len(set(names)) != len(names):
        raise ConfigError(f"give one or more tasks with different names, not {names}")
