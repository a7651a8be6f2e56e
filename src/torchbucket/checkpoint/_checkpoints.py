"""`Checkpoints`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch

from torchbucket._errors import (
    ChangedError,
    ConfigError,
    DataError,
    NotFoundError,
    StoreError,
    require_at_least,
    require_one_of,
)
from torchbucket._ranks import find_ranks
from torchbucket._team import Team
from torchbucket.checkpoint._background import Background
from torchbucket.checkpoint._checked_files import SummingWriter, VerifyingReader
from torchbucket.checkpoint._files import load_from
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import LAST_STEP, STATE_FILE, DamageError, Record
from torchbucket.checkpoint._retention import best_step, steps_to_remove
from torchbucket.checkpoint._snapshot import ShardsLike, Snapshots, has_shards, require_loadable
from torchbucket.checkpoint._whole import wrap_dicts
from torchbucket.storage import ObjectInfo, StoreConfig, Uri, run

# By URI, so that a second `Checkpoints` in this process neither misses a save nor prunes it.
_last_saves: weakref.WeakValueDictionary[str, Background] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Checkpoint:
    """What `Checkpoints.load` returns."""

    step: int
    state: Any
    metrics: dict[str, float]


class Checkpoints:
    """A run's checkpoints under `uri`. Each is whole or absent, wherever the job is killed.

    One job writes to a URI. Every method waits for the save in flight, and raises its failure.

    Args:
        keep: How many of the newest to keep; None keeps all.
        best: The name of a metric. The checkpoint with the best value is kept too.
        mode: Whether "min" or "max" is best.
        per_rank: This rank has `uri` to itself. Otherwise only rank 0 saves unsharded state.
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
        self._may_have_leftovers = True
        self._last_metrics: dict[int, dict[str, float]] = {}

    def save(self, step: int, state: Any, *, metrics: Mapping[str, float] | None = None) -> None:
        """Copy `state`, return, and upload the copy in the background.

        If it holds DTensors, as under FSDP2, every rank must call this, and writes its own shards.

        Raises:
            ConfigError: `state` holds something that `load` would refuse.
        """
        is_first_save = self._saving is None
        self.wait()
        require_at_least(0, step=step)
        if step > LAST_STEP:
            raise ConfigError(f"step must be at most {LAST_STEP}, not {step}")
        step, numbers = int(step), self._numbers(metrics or {})
        if metrics is None:  # saved again, as on a signal, the best must stay the best
            numbers = self._last_metrics.get(step, {})
        self._last_metrics = {step: numbers}
        if has_shards(state):
            taken = []

            def prepare() -> tuple[str, str]:
                require_loadable(state)
                taken.append(wrap_dicts(self._snapshots.take(state)))
                return self._folder.new_folder(step), f"step {step} in {self._folder.uri}"

            names, places = zip(*self._team.each(prepare), strict=True)
            if len(set(places)) > 1:
                raise ConfigError(f"ranks must save shards to one place, not {sorted(set(places))}")
            name = names[0]
            self._start(partial(self._write_shards, step, name, taken[0], numbers))
        elif self._per_rank or find_ranks().rank == 0:
            if is_first_save:
                require_loadable(state)  # later ones are checked in the background
            self._start(partial(self._write, step, self._snapshots.take(state), numbers))

    def wait(self) -> None:
        """Return once the last save is complete. At exit this happens by itself."""
        if last := _last_saves.get(self._folder.uri):
            last.join()
        if self._saving:
            self._saving.wait()

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first."""
        self.wait()
        return list(self._folder.survey()[0])

    def best_step(self) -> int | None:
        """The step with the best value of the metric `best`, if any has it."""
        if self._best is None:
            raise ConfigError("best_step needs Checkpoints(best=..., mode=...)")
        self.wait()
        return self._best_of(self._folder.read_records(self._folder.survey()[0]))

    def load(self, step: int | None = None, *, into: Any = None) -> Checkpoint | None:
        """Verify and load a checkpoint, onto the CPU. None means that there is none yet.

        Args:
            step: By default the newest that is undamaged, with a warning for each that is skipped.
            into: A state with this job's own sharding, which a sharded checkpoint fills in place.
                Every rank must then call this. Without it, shards are put together.

        Raises:
            StoreError: The store cannot tell what there is.
            DataError: That step is damaged, or every one is.
        """
        self.wait()
        folder = self._folder

        def together(work: Any) -> Any:
            return self._team.each(work)[0] if has_shards(into) else work()

        loaded: list[Checkpoint] = []
        damaged: set[ObjectInfo] = set()
        while not loaded:
            records = together(lambda: folder.survey()[0])
            if step is not None and step not in records:
                raise NotFoundError(f"{folder.uri} has no step {step}; it has {list(records)}")
            if not records:
                return None
            newest = max((s for s in records if records[s] not in damaged), default=None)
            if newest is None:
                raise DataError(f"all {len(records)} checkpoints in {folder.uri} are damaged")
            chosen = newest if step is None else step
            try:
                together(partial(self._read, chosen, records[chosen], into, loaded))
            except (DamageError, NotFoundError, ChangedError) as error:
                loaded.clear()
                if together(lambda: folder.survey()[0]).get(chosen) != records[chosen]:
                    continue  # the job that writes here has pruned it meanwhile
                if step is not None or not isinstance(error, DamageError):
                    raise
                warnings.warn(f"skipping the checkpoint of step {chosen}: {error}", stacklevel=2)
                damaged.add(records[chosen])
        return loaded[0]

    @cached_property
    def _team(self) -> Team:
        return Team()

    def _start(self, write: Callable[[], None]) -> None:
        self._saving = _last_saves[self._folder.uri] = Background(write)

    def _numbers(self, metrics: Mapping[str, float]) -> dict[str, float]:
        try:
            numbers = {str(name): float(value) for name, value in metrics.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"each metric must be one number: {error}") from error
        if numbers and self._best and self._best not in numbers:
            warnings.warn(
                f"best={self._best!r} is not among the metrics {list(numbers)}", stacklevel=3
            )
        return numbers

    def _read(self, step: int, info: ObjectInfo, into: Any, loaded: list[Checkpoint]) -> None:
        folder = self._folder
        record = run(folder.read_record, step, info)
        if STATE_FILE in record.files:
            if into is not None and not isinstance(into, ShardsLike):
                raise ConfigError(
                    f"step {step} in {folder.uri} is not sharded; load it without into"
                )
            key = folder.key(record.folder, STATE_FILE)
            state = load_from(
                VerifyingReader.open(folder.store, key, record.files[STATE_FILE]), "cpu", True
            )
        else:
            from torchbucket.checkpoint._sharded import read_shards

            state = read_shards(folder, record, into)
        loaded.append(Checkpoint(step, state, record.metrics))

    def _write(self, step: int, state: Any, metrics: dict[str, float]) -> None:
        require_loadable(state)
        folder, name = self._folder, self._folder.new_folder(step)
        has_leftovers, self._may_have_leftovers = self._may_have_leftovers, True
        key = folder.key(name, STATE_FILE)
        with SummingWriter(folder.store, key, size_hint_bytes=self._snapshots.size) as file:
            torch.save(state, file)  # type: ignore[arg-type]
        self._commit(Record(step, name, {STATE_FILE: file.file_sum}, metrics), has_leftovers)

    def _write_shards(self, step: int, name: str, state: Any, metrics: dict[str, float]) -> None:
        from torchbucket.checkpoint._sharded import kept_alive, write_shards  # slow to import

        team = self._team
        has_leftovers, self._may_have_leftovers = self._may_have_leftovers, True
        with kept_alive(team):
            record = Record(step, name, write_shards(team, self._folder, name, state), metrics)
            team.first(lambda: self._commit(record, has_leftovers))

    def _commit(self, record: Record, has_leftovers: bool) -> None:
        self._folder.commit(record)
        try:
            self._prune(record, has_leftovers)
        except StoreError as error:
            # No reason to end a run: nothing is lost, and the next save tries again.
            warnings.warn(f"step {record.step} is saved, but pruning failed: {error}", stacklevel=1)

    def _prune(self, record: Record, has_leftovers: bool) -> None:
        folder = self._folder
        infos, names = folder.survey()
        records = folder.read_records(infos)
        # One that a later version wrote is not ours to judge.
        ours = [s for s, r in records.items() if isinstance(r, Record | DamageError)]
        old = steps_to_remove(ours, record.step, self._keep, self._best_of(records))
        kept = {step: found for step, found in records.items() if step not in old}
        kept[record.step] = record  # even if the listing lags behind
        folder.remove(
            [infos[step] for step in old], [n for n in names if not folder.is_needed(n, kept)]
        )
        if has_leftovers:
            folder.abort_uploads()
        self._may_have_leftovers = False

    def _best_of(self, records: Mapping[int, Record | DataError]) -> int | None:
        sound = (record for record in records.values() if isinstance(record, Record))
        scores = {r.step: score for r in sound if (score := self._score(r.metrics)) is not None}
        return best_step(scores, self._mode)

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        return None if self._best is None else metrics.get(self._best)
