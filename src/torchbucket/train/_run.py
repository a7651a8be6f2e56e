"""`Run`: a training loop of the user's own that can be killed anywhere.

A checkpoint says which epoch is under way, how many of its loops over batches are finished, and
where each loader stands. On a resume the epoch's body runs again from its top: the finished loops
give no batches, and the next one gives the rest of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from torchbucket._errors import ConfigError, DataError, require_at_least
from torchbucket._util.collectives import RankGroup
from torchbucket._util.ddp_buckets import settle_buckets
from torchbucket._util.progress import say
from torchbucket._util.seeds import seed_all_devices
from torchbucket.checkpoint import Checkpoints, has_shards
from torchbucket.data import Loader
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train._saving import Saving, seed_of_step

T = TypeVar("T")

_FORMAT, _VERSION = "torchbucket.run", 1
_BETWEEN_EPOCHS, _AFTER_BATCHES, _DONE = -1, -2, object()


class Run:
    """Restores `objects` from the newest checkpoint at `uri`, and saves them while you train.

    Write the loops as `for epoch in run.epochs(10): for batch in run.batches(loader):`. After
    SIGTERM or Ctrl-C it saves, and exits with 75. Every rank makes the same calls.

    Args:
        objects: By name, all that has `state_dict` and `load_state_dict`: the model, the optimizer,
            the scheduler, the scaler and the loader.
        every_steps: Save after this many batches. Gradients that are being accumulated are first
            allowed to reach the optimizer.
        every_s: Save once this many seconds have passed.
        keep: How many checkpoints to keep; None keeps all.

    Attributes:
        step: How many batches have been trained on.

    Raises:
        DataError: The checkpoint is of other objects, or of other data.
    """

    def __init__(
        self,
        uri: Uri,
        objects: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_s: float | None = 600,
        keep: int | None = 3,
        config: StoreConfig | None = None,
    ) -> None:
        if every_steps is not None:
            require_at_least(1, every_steps=every_steps)
        if every_s is not None:
            require_at_least(0.0, every_s=every_s)
        self._objects = {name: _stateful(name, value) for name, value in dict(objects).items()}
        self._checkpoints, self._ranks = Checkpoints(uri, keep=keep, config=config), RankGroup()
        self._saving = Saving(self._save, self._checkpoints.wait, self._ranks, every_steps, every_s)
        self._seed = self._ranks.first(torch.initial_seed)
        self.step = self._epoch = self._loops_done = self._loops_begun = 0
        self._is_due = self._is_accumulating = self._is_in_epochs = False
        self._positions: dict[str, Any] = {}  # the loaders' states from before the batch in hand
        self._restore(uri)
        for value in objects.values():
            settle_buckets(value)

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs that are left of `count`. After the last, it saves and waits."""
        require_at_least(0, count=count)
        if self._epoch >= count:
            return
        with self._saving.preemption, self._watching_optimizers():
            while self._epoch < count:
                self._loops_begun = 0
                self._seed_for(_BETWEEN_EPOCHS - 2 * self._epoch)
                yield self._epoch
                self._epoch, self._loops_done = self._epoch + 1, 0
            self._saving.save()
            self._ranks.each(self._checkpoints.wait)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The batches that are left of this epoch. Each step's random numbers are seeded.

        Args:
            loader: A `tb.Loader` among the objects, or something made of such, as by `zip`.
        """
        if not self._is_in_epochs:
            raise ConfigError("call run.batches(loader) inside `for epoch in run.epochs(count)`")
        is_known = any(loader is value for value in self._objects.values())
        if not is_known and isinstance(loader, Loader | DataLoader):
            raise ConfigError(
                "this loader would not resume. Use a tb.Loader, and put it among Run's objects"
            )
        self._loops_begun += 1
        return self._batches(loader, self._loops_begun)

    def _batches(self, loader: Iterable[T], number: int) -> Iterator[T]:
        try:
            batches, should_stop = iter(loader if number > self._loops_done else ()), False
            while True:
                self._seed_for(self.step)
                # A save waits for the next batch, since only that shows whether the loop is over.
                will_save = (self._is_due or should_stop) and not self._is_accumulating
                positions = self._states(of_loaders=True) if will_save else {}
                if (batch := next(batches, _DONE)) is _DONE:
                    positions, self._loops_done = {}, max(number, self._loops_done)
                if will_save:
                    self._positions = positions
                    self._saving.stop(self.step) if should_stop else self._saving.save()
                if batch is _DONE:
                    return
                self._is_accumulating = bool(self._optimizers())
                self._seed_for(self.step)
                try:
                    yield batch  # type: ignore[misc]
                finally:
                    self.step += 1
                should_stop = self._meet()
        finally:
            self._loops_done = max(number, self._loops_done)
            self._seed_for(_AFTER_BATCHES - 2 * self.step)

    def _meet(self) -> bool:
        """Note whether a save is due, and tell whether any rank has had a signal."""
        saving = self._saving
        own = [saving.preemption.is_requested, saving.is_overdue]
        stops, overdue = self._ranks.add_up(lambda: own, 2)
        self._is_due = self._is_due or bool(overdue) or saving.is_due(self.step)
        return bool(stops)

    def _seed_for(self, step: int) -> None:
        seed_all_devices(seed_of_step(self._seed, step, self._ranks.rank))

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """Accelerate's stand for the real ones, which they step only at the end of accumulating."""
        found = [v for v in self._objects.values() if isinstance(v, torch.optim.Optimizer)]
        return [getattr(optimizer, "optimizer", optimizer) for optimizer in found]

    @contextlib.contextmanager
    def _watching_optimizers(self) -> Iterator[None]:
        def note_step(*_: object) -> None:
            self._is_accumulating = False

        with contextlib.ExitStack() as hooks:
            for optimizer in self._optimizers():
                hooks.enter_context(optimizer.register_step_post_hook(note_step))
            hooks.callback(setattr, self, "_is_in_epochs", False)
            self._is_in_epochs = True
            yield

    def _states(self, *, of_loaders: bool) -> dict[str, Any]:
        chosen = {n: v for n, v in self._objects.items() if isinstance(v, Iterable) == of_loaders}
        return {name: value.state_dict() for name, value in chosen.items()}

    def _save(self) -> None:
        loaders, self._positions = self._positions or self._states(of_loaders=True), {}
        state = self._state(self._states(of_loaders=False) | loaders)
        self._ranks.each(lambda: self._checkpoints.save(self.step, state))
        self._is_due = False

    def _state(self, objects: dict[str, Any]) -> dict[str, Any]:
        # The seed as text, since it may not fit the 63 bits that some formats allow.
        position = {"epoch": self._epoch, "loops_done": self._loops_done, "seed": str(self._seed)}
        return {"format": _FORMAT, "version": _VERSION, **position, "objects": objects}

    def _restore(self, uri: Uri) -> None:
        present, found = self._states(of_loaders=False), []
        into = self._state(present | self._states(of_loaders=True)) if has_shards(present) else None

        def load() -> int | None:
            found.append(checkpoint := self._checkpoints.load(into=into))
            return checkpoint.step if checkpoint else None

        if len(set(steps := self._ranks.each(load))) > 1:
            raise DataError(f"the ranks find different checkpoints in {uri} (steps {steps})")
        if (checkpoint := found[0]) is None:
            return
        state, place = checkpoint.state, f"step {checkpoint.step} in {uri}"
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise DataError(f"{place} was not written by a Run; choose another place")
        if state["version"] != _VERSION:
            raise DataError(f"{place} has version {state['version']!r}; upgrade torchbucket")
        if state["objects"].keys() != self._objects.keys():
            names = f"{sorted(state['objects'])}, not of {sorted(self._objects)}"
            raise DataError(f"{place} has the states of {names}")
        for name, value in self._objects.items():
            try:
                value.load_state_dict(state["objects"][name])
            except (ValueError, RuntimeError, KeyError) as error:
                raise DataError(f"cannot restore {name!r} from {place}: {error}") from error
        self.step, self._epoch, self._seed = checkpoint.step, state["epoch"], int(state["seed"])
        self._loops_done = state["loops_done"]
        say(f"Resuming from {place}")


def _stateful(name: str, value: Any) -> Any:
    """Without the wrappers that put their names on all weights, which one rank may not have."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise ConfigError(f"{name!r} has no state_dict and load_state_dict, so it cannot be saved")
    while isinstance(value, DistributedDataParallel) or hasattr(value, "_orig_mod"):
        value = value._orig_mod if hasattr(value, "_orig_mod") else value.module
    return value
