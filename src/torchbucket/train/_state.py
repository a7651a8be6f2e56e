"""A run's whole state: saving it, and going on from it. Its format is in docs/formats.md.

No random state is saved, because every step seeds its own. Every rank must make each call.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from zlib_ng import zlib_ng

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, Error, NotFoundError
from torchbucket._util.progress import say
from torchbucket.checkpoint import Checkpoint, ShardsLike, is_sharded
from torchbucket.data import Cursor
from torchbucket.storage import StoreConfig
from torchbucket.train._changes import allowed_changes, flattened
from torchbucket.train._run_checkpoints import CheckpointsWithGoal
from torchbucket.train._task import Callback, Task
from torchbucket.train.feeding._feeds import Feed, identify
from torchbucket.train.feeding._run_splits import RunSplits
from torchbucket.train.reporting._history import Goal, History
from torchbucket.train.reporting._logs import Logs
from torchbucket.train.reporting._tables import to_json
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import Optimization

VERSION = 1
_RESULTS_FORMAT = {"format": "torchbucket.results", "version": 1}


@dataclass(kw_only=True, eq=False)
class Run:
    """
    Attributes:
        epoch: How many are finished, validation included.
        epoch_step: Steps taken in the epoch under way.
        weights_step: Which step the model's weights are from, once they are trained or loaded.
        changed: The settings that differed from the checkpoint's at the last resume.
    """

    output: str
    checkpoints: CheckpointsWithGoal
    logs: Logs
    passes: Passes
    optimization: Optimization
    goal: Goal
    tasks: Sequence[Task]
    feeds: Mapping[str, Feed]
    callbacks: Sequence[Callback]
    settings: Mapping[str, Any]
    description: Mapping[str, Any]
    splits: RunSplits
    trust: bool
    history: History = field(default_factory=History)
    step: int = 0
    epoch: int = 0
    epoch_step: int = 0
    weights_step: int | None = None
    changed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._replica, self._ranks = self.passes.replica, self.passes.replica.ranks
        self._at_first = self._replica.trainable()

    def save(self, scores: Mapping[str, float] | None = None) -> None:
        self._ranks.each(self._require_finite)
        self._replica.share_buffers()
        metrics, state = self.metrics_of(scores or {}), self._state()
        self._ranks.each(lambda: self.checkpoints.save(self.step, state, metrics=metrics))
        self._ranks.first(lambda: self.logs.write(self.history.rows))

    def wait(self) -> None:
        self.checkpoints.wait()
        self.logs.wait()

    def write_results(
        self, weights: Mapping[str, Any], scores: Mapping[str, float], config: StoreConfig | None
    ) -> None:
        """For rank 0 alone."""
        self.logs.write(self.history.rows)
        with storage.open(f"{self.output}model.pt", "wb", config=config) as file:
            torch.save(weights, file)  # type: ignore[arg-type]
            self.checkpoints.require_owner()  # last, since the upload may take long
        results = {**_RESULTS_FORMAT, "step": self.weights_step, "scores": scores}
        with storage.open(f"{self.output}results.json", "wb", config=config) as file:
            file.write(f"{to_json(results, 1)}\n".encode())
            self.checkpoints.require_owner()

    def resume(self, allowed: Iterable[str]) -> bool:
        """Go on from the newest checkpoint. False means that there is none."""
        self._ranks.each(self.wait)
        self.logs.start_over()
        self.changed = []
        checkpoint = self._read(None)
        if checkpoint is None:
            return False
        state, (run,) = checkpoint.state, checkpoint.state["run"]
        try:
            changed = allowed_changes(run, self._identity, allowed, self.splits.change_in)
            self._replica.load_weights(state["model"])
            moments = state.get("moments", {})
            self.optimization.load(moments, run["optimization"], checkpoint.step, changed)
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"cannot go on from step {checkpoint.step} in {self.output}: {error}"
            ) from error
        for name, feed in self.feeds.items():
            epoch, position = run["feeds"].get(name, (0, 0))
            bad_samples = self._own_count(run.get("bad_samples", {}).get(name, ()))
            feed.place(Cursor(epoch, position, bad_samples))
        for name, action in self._stateful_actions().items():
            if name in run["callbacks"]:
                action.load_state_dict(run["callbacks"][name])
        for name, parameter in self._replica.model.named_parameters():  # as callbacks left them
            parameter.requires_grad_(run["trainable"].get(name, self._at_first.get(name, True)))
        self._replica.set_modes(run.get("in_evaluation_mode", ()))
        self.history.load_state_dict(run["history"])
        self.step = self.weights_step = checkpoint.step
        self.epoch, self.epoch_step = run["epoch"], run["epoch_step"]
        self.passes.retries = run["retries"]
        self.changed = changed
        told = f", with changes to {', '.join(changed)}" if changed else ""
        say(f"Resuming from step {self.step} in {self.output}{told}")
        return True

    def load_weights(
        self, which: int | str, allowed: Iterable[str] | None, *, required: bool = True
    ) -> None:
        """Those of a step, of the "last" checkpoint or of the "best".

        Other data may be scored with them, but not under other classes or another description,
        unless that is `allowed`. None allows everything.
        """
        if which not in ("best", "last") and type(which) is not int:
            raise ConfigError(f"checkpoint must be 'best', 'last' or a step, not {which!r}")
        self._ranks.each(self.wait)
        step = which if isinstance(which, int) else None
        if which == "best" and self.goal.name:
            step = self._ranks.first(self.checkpoints.best_step)
        if step is not None and step == self.weights_step:
            return
        checkpoint = self._read(step, skip="moments")
        if checkpoint is None:
            if required:
                raise NotFoundError(f"{self.output} has no checkpoint; train first")
            return
        (run,) = checkpoint.state["run"]
        try:
            if allowed is not None:
                allowed_changes(_for_inference(run), _for_inference(self._identity), allowed)
            self._replica.load_weights(checkpoint.state["model"])
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"cannot use step {checkpoint.step} in {self.output}: {error}"
            ) from error
        self.weights_step = checkpoint.step

    def metrics_of(self, scores: Mapping[str, float]) -> dict[str, float]:
        goal = {self.goal.name: self.goal.value(scores)} if scores and self.goal.name else {}
        return {**scores, **goal}

    def _own_count(self, by_rank: Sequence[int]) -> int:
        """This rank's saved count, or with another number of ranks, an even share of all."""
        rank, size = self._ranks.rank, self._ranks.size
        return by_rank[rank] if len(by_rank) == size else len(range(rank, sum(by_rank), size))

    def _state(self) -> dict[str, Any]:
        cursors = {name: feed.cursor for name, feed in self.feeds.items()}
        counts = self._ranks.each(lambda: {name: at.bad_samples for name, at in cursors.items()})
        moments, optimization = self.optimization.state_dicts()
        model, run = self._replica.model.state_dict(), dict[str, Any]()

        def describe() -> dict[str, Any]:
            run.update(
                self._identity,
                epoch=self.epoch,
                epoch_step=self.epoch_step,
                retries=self.passes.retries,
                trainable=dict(sorted(self._replica.trainable().items() - self._at_first.items())),
                in_evaluation_mode=self._replica.in_evaluation_mode(),
                feeds={name: (at.epoch, at.position) for name, at in cursors.items()},
                bad_samples={name: [count[name] for count in counts] for name in self.feeds},
                optimization=optimization,
                callbacks={name: a.state_dict() for name, a in self._stateful_actions().items()},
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

    @cached_property
    def _identity(self) -> dict[str, dict[str, str]]:
        """What must not change unnoticed."""
        settings = {**self.settings, **self.optimization.settings}
        settings["task_names"] = [task.name for task in self.tasks]
        settings["callbacks"] = list(self._stateful_actions())
        settings["tasks"] = {
            task.name: {
                "train": identify(task.train),
                "valid": None if task.valid is None else identify(task.valid),
                "classes": task.classes,
                "weight": float(task.weight),
                "lengths": task.lengths is not None,
                "block_size": task.block_size,
                "teacher": None if task.teacher is None else _checksum(task.teacher),
            }
            for task in self.tasks
        }
        settings["best"], settings["mode"] = self.goal.name, self.goal.mode
        description = dict(self.description)
        own = description.pop("training", {})
        return {
            "settings": flattened(settings),
            "training": flattened(own if isinstance(own, dict) else {"training": own}),
            "description": flattened(description),
        }

    def _stateful_actions(self) -> dict[str, Any]:
        actions, seen = {}, Counter[str]()
        for action in (callback.action for callback in self.callbacks):
            if hasattr(action, "state_dict") and hasattr(action, "load_state_dict"):
                seen[name := type(action).__name__] += 1
                actions[f"{name} {seen[name]}"] = action
        return actions

    @torch.no_grad()
    def _require_finite(self) -> None:
        """The last step may have ruined the weights while its loss was still finite."""
        self.history.require_finite()
        parts = [p.to_local() if is_sharded(p) else p for p in self.optimization.parameters]  # type: ignore[attr-defined]
        # By the largest value, since a mask may hold minus infinity on purpose.
        peaks = [(p.abs() if p.is_complex() else p).max().float() for p in parts if p.numel()]
        if peaks and not torch.stack(peaks).max() < math.inf:
            raise Error(
                f"the weights are not finite after step {self.step}; stopping, so that the "
                "checkpoints stay good. Check the data and the learning rate"
            )


def _for_inference(identity: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    classes = {name: v for name, v in identity["settings"].items() if name.endswith(".classes")}
    return {"settings": classes, "training": {}, "description": identity["description"]}


def _checksum(model: nn.Module) -> str:
    checksum = 0
    for value in model.parameters():
        if not is_sharded(value):
            data: Tensor = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            checksum = zlib_ng.crc32(data.numpy().data, checksum)
    return f"{checksum:08x}"
