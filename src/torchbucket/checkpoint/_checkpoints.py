"""`Checkpoints`: the order of a run's saves and loads, and what each rank does in them."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

from torchbucket._errors import ConfigError, Error, NotFoundError, require_at_least, require_one_of
from torchbucket._util.collectives import RankGroup
from torchbucket._util.ranks import find_ranks
from torchbucket.checkpoint._background import Background
from torchbucket.checkpoint._committing import Retention, commit
from torchbucket.checkpoint._editing import delete, record_of, rewind
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._loadable import require_loadable
from torchbucket.checkpoint._owner import Claim, TakenOverError, claim_on, note_load
from torchbucket.checkpoint._reading import Checkpoint, read_checkpoint
from torchbucket.checkpoint._record import LAST_STEP, STATE_FILE, Record
from torchbucket.checkpoint._retention import best_by, best_step, latest_ranking
from torchbucket.checkpoint._sharing import Sharing
from torchbucket.checkpoint._snapshot import Snapshots
from torchbucket.checkpoint.layouts._sharded_states import has_shards, wrap_dicts
from torchbucket.checkpoint.layouts._torch_pieces import torch_pieces
from torchbucket.storage import StoreConfig, Uri

# By URI, so that a second `Checkpoints` in this process neither misses a save nor prunes it.
_last_saves: weakref.WeakValueDictionary[str, Background] = weakref.WeakValueDictionary()
# How long `save` waits to learn of a later job. The upload always waits for the answer.
_OWNER_WAIT_S = 1.0


class Checkpoints:
    """The checkpoints of one training run, numbered by step, in a folder at any URI.

    A checkpoint is whole or absent, wherever the job is killed, and every byte is verified as it
    is loaded. One save is in flight at a time. Every method first waits for it and raises its
    failure. The interpreter waits for it at exit too, and exits with status 1 if it failed.

    After each save, all but the last `keep` and the best are removed, with whatever killed saves
    have left. If that fails you get a warning, and the next save tries again. Other files in the
    folder are never touched.

    If two jobs save to one URI, the one that began later takes over, and the other's next save
    fails without changing anything. A job is a process, and it begins with its first `load` or
    `save`. A job that only reads takes nothing over.

    Args:
        uri: The folder. It may also be the `output` of a training run: as long as that has no
            checkpoints of its own, those in its `checkpoints/` are read. Saves always go to `uri`.
        keep: How many of the newest checkpoints to keep, at least 1. None keeps all.
        best: The name of a metric that `save` is given. The checkpoint with its best value is
            kept too. The folder remembers this, so a later job keeps that checkpoint even if it
            names another metric. None ranks by no metric.
        mode: "min" if the lowest value of `best` is best, and "max" if the highest is. Give it
            if and only if you give `best`.
        per_rank: Whether this rank has `uri` to itself, and saves its own state there. Otherwise
            a state without DTensors is taken from rank 0.
        config: How to reach the store. None uses the defaults and the environment.

    Raises:
        ConfigError: `uri` or `keep` is not valid, or only one of `best` and `mode` is given.
    """

    def __init__(
        self,
        uri: Uri,
        *,
        keep: int | None = 3,
        best: str | None = None,
        mode: Literal["min", "max"] | None = None,
        per_rank: bool = False,
        config: StoreConfig | None = None,
    ) -> None:
        if keep is not None:
            require_at_least(1, keep=keep)
        if best is not None:
            require_one_of(("min", "max"), mode=mode)
        elif mode is not None:
            raise ConfigError("mode needs best, the name of a metric")
        self._folder, self._keep = CheckpointFolder(uri, config), keep
        self._best, self._mode, self._per_rank = best, mode, per_rank
        self._snapshots = Snapshots()
        self._saving: Background | None = None
        self._may_have_leftovers = self._may_share = True
        self._last_metrics: dict[int, dict[str, float]] = {}
        self._loaded_step: int | None = None  # since the last complete save
        self._calls: list[object] = []  # of `save`, under way
        self._claim: Claim | None = None  # from the first save on

    def save(self, step: int, state: Any, *, metrics: Mapping[str, float] | None = None) -> None:
        """Copy `state` to the CPU, return, and upload the copy in the background.

        Training may change `state` at once. The copy's memory is kept for the next save, and tied
        weights stay tied. A failure of the upload is raised by the next call of any method.

        Saving a step again replaces it. Saving a step below the newest is a roll-back: it abandons
        the checkpoints after `step`, and those after the step that was just loaded. An abandoned
        checkpoint can be loaded only by its step, and is pruned once training reaches that step.

        With several ranks, the checkpoint is rank 0's state, and other ranks that call this upload
        a share of what they have in common with it. If `state` holds DTensors, as under FSDP2,
        every rank must call this, and writes its own shards. That needs PyTorch 2.7 or later, and
        a call of `wait` before `destroy_process_group`.

        Args:
            step: The checkpoint's number, from 0 to 10**12 - 1.
            state: Tensors and plain data, nested in any way: whatever `torch.load` accepts with
                `weights_only=True`.
            metrics: Numbers to store with the checkpoint, by name. With None, a step that was
                just saved or loaded keeps the metrics that it had, and any other has none.

        Raises:
            ConfigError: `step` is out of range, a metric is not one number, or `state` holds
                something that `load` would refuse, such as a NumPy scalar or a `Path`. After the
                first save, that check may run in the background, and the next call raises.
            DataError: A later job has taken over the folder. If the store takes over a second to
                say so, the next call raises this instead.
            StoreError: The save before this one has failed.
        """
        # A signal's handler can call this in the middle of another call, whose memory is in use.
        is_nested = bool(self._calls)
        self._calls = [call := object()]
        try:
            snapshots = Snapshots(may_share=False) if is_nested else self._snapshots
            self._save(step, state, metrics, snapshots, lambda: self._calls == [call])
        finally:
            self._calls = [object()] if is_nested else []

    def _save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, float] | None,
        snapshots: Snapshots,
        is_latest: Callable[[], bool],
    ) -> None:
        is_first_save = self._saving is None
        self.wait()
        require_at_least(0, step=step)
        if step > LAST_STEP:
            raise ConfigError(f"step must be at most {LAST_STEP}, not {step}")
        step, numbers = int(step), self._checked_metrics(metrics or {})
        if metrics is None:  # saved again, as on a signal, the best must stay the best
            numbers = self._last_metrics.get(step, {})
        self._last_metrics = {step: numbers}
        is_sharded = has_shards(state)
        sharing = None if is_sharded else self._sharing(step)
        if not (is_sharded or self._is_writer):
            if sharing and (send := snapshots.help_with(state, sharing, self._folder.store)):
                self._saving = Background(lambda: setattr(self, "_may_share", send()))
            return
        ranks = self._ranks if is_sharded else RankGroup(alone=True)
        copies = []  # not returned, since ranks send each other what they return

        def take_copy() -> tuple[str, str]:
            if is_sharded or is_first_save:  # otherwise the background does it
                require_loadable(state)
            copy = snapshots.take(state)
            copies.append(wrap_dicts(copy) if is_sharded else copy)
            return self._folder.new_folder(step), f"step {step} in {self._folder.uri}"

        try:
            names, places = zip(*ranks.each(take_copy), strict=True)
        except BaseException:
            if sharing:  # the other ranks may be waiting to hear of it
                sharing.close()
            raise
        if len(set(places)) > 1:
            raise ConfigError(f"ranks must save shards to one place, not {sorted(set(places))}")
        record = Record(step, names[0], {}, numbers)
        write = partial(self._write, record, copies.pop(), snapshots, is_sharded, ranks, sharing)
        if is_latest():
            self._start(write, ranks, sharing)
        else:  # it would count as a roll-back of the later one
            warnings.warn(
                f"step {step} is not saved, since another save interrupted it", stacklevel=3
            )

    def prepare(self, state: Any) -> None:
        """Get the memory for a copy of `state` ready, in the background.

        This is optional. It spares the first `save` about a second for each GiB.

        Args:
            state: A state whose tensors have the sizes of those that will be saved.
        """
        self.wait()
        if self._is_writer or has_shards(state):
            self._snapshots.prepare(state)
        elif sharing := self._sharing(0):
            self._snapshots.prepare(state, sharing.own_share)

    def wait(self) -> None:
        """Return once the last save is complete. At exit this happens by itself.

        It also waits for a save that another `Checkpoints` in this process makes to the same URI.
        For other ranks to see rank 0's checkpoint at once, call this and then a barrier.

        Raises:
            StoreError: The upload has failed. The earlier checkpoints are as they were.
            ConfigError: The state holds something that `load` would refuse.
            DataError: A later job has taken over the folder.
        """
        if last := _last_saves.get(self._folder.uri):
            last.join()
        if self._saving:
            self._saving.wait()

    def steps(self) -> list[int]:
        """List the complete checkpoints.

        Returns:
            Their steps, oldest first, without those that a roll-back has abandoned.

        Raises:
            StoreError: The folder cannot be listed.
        """
        self.wait()
        return self._folder.find()[1].steps

    def best_step(self) -> int | None:
        """Find the checkpoint with the best value of the metric `best`.

        Without `best`, it uses the metric that the folder was last saved with.

        Returns:
            Its step, or None if no checkpoint has that metric. Of equal values the earliest wins.
                NaN and abandoned checkpoints never do.

        Raises:
            ConfigError: Neither this object nor any checkpoint in the folder names a `best`.
        """
        self.wait()
        records = self._folder.find()[1].live
        if self._best is not None:
            return self._best_of(records)
        if ranking := latest_ranking(records):
            return best_by(ranking, records)
        raise ConfigError("best_step needs Checkpoints(best=..., mode=...)")

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """Read the metrics that a checkpoint was saved with. No tensor is downloaded.

        Args:
            step: The checkpoint's step. None means the newest whose metrics can be read.

        Returns:
            The numbers by name.

        Raises:
            NotFoundError: There is no such checkpoint.
            DataError: The stored metrics are damaged, or are from a later version of torchbucket.
        """
        self.wait()
        folder, survey = self._folder.find()
        if step is None:
            if not survey.steps:
                raise NotFoundError(f"{self._folder.uri} has no checkpoint")
            # If no record can be read, the newest one's error is raised.
            step = max((record.step for record in survey.live), default=survey.steps[-1])
        return dict(record_of(folder, survey, step).metrics)

    def delete(self, step: int) -> None:
        """Remove one checkpoint for good, even if it is the best, abandoned or damaged.

        Args:
            step: The checkpoint's step.

        Raises:
            NotFoundError: There is no such step.
            ConfigError: It is the only checkpoint that counts, and without it abandoned ones would
                count again. Delete those first.
        """
        self.wait()
        delete(*self._folder.find(), step)

    def rewind(self, step: int) -> list[int]:
        """Make `step` the newest checkpoint, by abandoning all later ones.

        Nothing is deleted: an abandoned checkpoint can be loaded by its step until training
        reaches that step again. Another job that still writes to the folder fails at its next save.

        Args:
            step: The checkpoint that training is to go on from.

        Returns:
            The steps that this call has abandoned, oldest first.

        Raises:
            NotFoundError: There is no such step.
            ConfigError: That step is itself abandoned.
            DataError: That step is damaged.
        """
        self.wait()
        return rewind(*self._folder.find(), step)

    def load(
        self, step: int | None = None, *, into: Any = None, trust: bool = False
    ) -> Checkpoint | None:
        """Load a checkpoint onto the CPU, verifying every byte.

        Args:
            step: The checkpoint's step, which may be an abandoned one. None means the newest that
                is undamaged, with a warning for each that is skipped.
            into: A state whose tensors are filled in place, on any device, which spares a second
                copy of them. Each must be in the checkpoint under the same keys and with the same
                shape. If it holds DTensors, every rank must call this with its own shards, at any
                world size. None makes new tensors, and puts shards together into whole ones.
            trust: Whether to load objects of any class, which lets the checkpoint run code.
                Otherwise only what `weights_only=True` allows is loaded.

        Returns:
            The checkpoint, or None if `step` is None and the folder has none yet.

        Raises:
            NotFoundError: There is no such step.
            DataError: That step is damaged, or every one is; or the checkpoint does not fit
                `into`, or needs `trust`.
            ConfigError: `into` holds DTensors and the checkpoint does not, or it holds a module or
                an optimizer in place of its `state_dict()`.
            StoreError: The store cannot be reached. That is never taken for an empty folder.
        """
        self.wait()
        ranks = self._ranks if has_shards(into) else RankGroup(alone=True)
        ranks.each(lambda: None if self._claim else note_load(self._folder))  # only rank 0 has one
        if loaded := read_checkpoint(self._folder, step, into, trust, ranks):
            self._loaded_step = loaded.step
            self._last_metrics[loaded.step] = dict(loaded.metrics)
        return loaded

    @cached_property
    def _ranks(self) -> RankGroup:
        return RankGroup()

    @property
    def _is_writer(self) -> bool:
        return self._per_rank or find_ranks().rank == 0

    def _sharing(self, step: int) -> Sharing | None:
        may_share = self._may_share and not self._per_rank
        return Sharing.find(self._folder.store, f"{self._folder.uri} {step}") if may_share else None

    def _require_owner(self) -> None:
        """Take over the first time. After that, raise if a later job has."""
        self._claim = self._claim or claim_on(self._folder)
        self._claim.hold(self._folder)

    def _start(self, write: Callable[[], None], ranks: RankGroup, sharing: Sharing | None) -> None:
        """Return once it is known that this job may write, or the store is slow to say so."""
        is_known, is_taken = threading.Event(), threading.Event()

        def work() -> None:
            try:
                with _explaining_a_lost_group(ranks):
                    ranks.first(self._require_owner)
                    is_known.set()
                    write()
            except TakenOverError:
                if not is_known.is_set():
                    is_taken.set()
                raise
            finally:
                is_known.set()
                if sharing:  # the other ranks may be waiting to hear of it
                    sharing.close()

        self._saving = _last_saves[self._folder.uri] = Background(work)
        is_known.wait(_OWNER_WAIT_S)
        if is_taken.is_set():
            self._saving.wait()

    def _checked_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        try:
            numbers = {str(name): float(value) for name, value in metrics.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"each metric must be one number: {error}") from error
        if numbers and self._best and self._best not in numbers:
            warnings.warn(
                f"best={self._best!r} is not among the metrics {list(numbers)}", stacklevel=4
            )
        return numbers

    def _write(
        self,
        record: Record,
        state: Any,
        snapshots: Snapshots,
        is_sharded: bool,
        ranks: RankGroup,
        sharing: Sharing | None,
    ) -> None:
        folder, has_leftovers = self._folder, self._may_have_leftovers
        self._may_have_leftovers = True  # until this save has ended well
        if is_sharded:
            from torchbucket.checkpoint.layouts._sharded import write_shards  # slow to import

            files = write_shards(ranks, folder, record.folder, state, snapshots)
        else:
            require_loadable(state)
            key = folder.key(record.folder, STATE_FILE)
            pieces = torch_pieces(state, snapshots.piece_of)
            files = {STATE_FILE: snapshots.write(folder.store, key, pieces, sharing)}
        ranking = (self._best, self._mode) if self._best and self._mode else None
        is_pruned = ranks.first(
            lambda: commit(
                folder,
                replace(record, files=files),
                Retention(self._keep, ranking, self._best_of),
                loaded_step=self._loaded_step,
                has_leftovers=has_leftovers,
                require_owner=self._require_owner,
            )
        )
        self._loaded_step, self._may_have_leftovers = None, not is_pruned

    def _best_of(self, records: Sequence[Record]) -> int | None:
        scores = {r.step: score for r in records if (score := self._score(r.metrics)) is not None}
        return best_step(scores, self._mode)

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        return None if self._best is None else metrics.get(self._best)


@contextlib.contextmanager
def _explaining_a_lost_group(ranks: RankGroup) -> Iterator[None]:
    """Name the cause if the work inside fails because the group is gone."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if ranks.group is None or isinstance(error, Error):
            raise
        raise Error(
            f"a sharded save broke off ({error}). If a rank was ending, call "
            "Checkpoints.wait() before destroy_process_group()"
        ) from error
