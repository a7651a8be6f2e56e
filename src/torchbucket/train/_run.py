"""`Run`: a training loop of the user's own that can be killed anywhere.

A checkpoint says which epoch is under way, how many of its loops over batches are finished, and
where each loader stands. On a resume the epoch's body runs again from its top: the finished loops
give no batches, and the next one gives the rest of its own. So that the code after an epoch's last
loop never meets an empty one, a save that is due at the end of a loop waits for what follows it.
"""

from __future__ import annotations

import contextlib
import warnings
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
_LONGEST_ACCUMULATION = 256  # batches; gradients that stay longer are taken for leftovers


class Run:
    """Restores `objects` from the newest checkpoint at `uri`, and saves them while you train.

    Write the loops as `for epoch in run.epochs(10): for batch in run.batches(loader):`. After
    SIGTERM or Ctrl-C it saves, and exits with 75. Every rank makes the same calls.

    Args:
        uri: The folder for the checkpoints.
        objects: By name, all that has `state_dict` and `load_state_dict`: the model, the optimizer,
            the scheduler, the scaler and the loader.
        every_steps: Save after every so many batches, or with None only by time. A save waits
            until accumulated gradients have reached the optimizer, for up to 256 batches.
        every_s: Save once this many seconds have passed, or with None only by steps.
        keep: How many checkpoints to keep. None keeps all.
        config: How to reach the store. None uses the defaults and the environment.

    Attributes:
        step: How many batches have been trained on.
        batch_index: The number of the batch in hand within its loop, from 0. `enumerate` would
            count from 0 again after a resume.

    Raises:
        ConfigError: An object lacks `state_dict` or `load_state_dict`.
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
        self._saving = Saving(
            self._save, self._checkpoints.wait, self._ranks, every_steps, every_s, self._prepare
        )
        self._seed = self._ranks.first(torch.initial_seed)
        self.step = self._epoch = self._loops_done = self._loops_begun = 0
        self.batch_index = self._waited = 0
        self._is_due = self._should_stop = self._is_finished = False
        self._is_in_epochs = self._is_in_batches = False
        self._unstepped: list[torch.optim.Optimizer] = []  # in the latest batch
        self._positions: dict[str, Any] = {}  # the loaders' states from before the batch in hand
        self._restore(uri)
        self._saved_step = self.step
        for value in objects.values():
            settle_buckets(value)

    def epochs(self, count: int) -> Iterator[int]:
        """Loop over the epochs that are left. After the last, it saves and waits for the upload.

        Args:
            count: How many epochs the whole run has.

        Yields:
            Each epoch's number, from 0. After a resume the first is the one that was under way.

        Raises:
            SystemExit: With code 75, after SIGTERM or Ctrl-C, once a checkpoint is safe.
            StoreError: A checkpoint could not be saved.
        """
        require_at_least(0, count=count)
        if self._epoch >= count or self._is_finished:
            return
        with self._saving.preemption, self._watching_optimizers():
            while self._epoch < count and not self._is_finished:
                self._loops_begun = 0
                self._seed_for(_BETWEEN_EPOCHS - 2 * self._epoch)
                try:
                    yield self._epoch
                except GeneratorExit:  # a `break`, or an exception after which a save could harm
                    self._warn_of_unsaved_steps()
                    raise
                self._epoch, self._loops_done = self._epoch + 1, 0
                if self._epoch < count and self._is_time_to_save():
                    self._save_or_stop()
            if not self._is_finished:
                self._save_and_wait()

    def finish(self) -> None:
        """Save, and wait. Call it before a `break` that ends training, as in early stopping.

        The same command then restores the objects and trains no further.
        """
        self._is_finished = True
        self._save_and_wait()

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Loop over the batches that are left of this epoch. Each step's random numbers are seeded.

        Args:
            loader: A `tb.Loader` among the objects, or something made of such, as by `zip`.

        Returns:
            An iterator over the batches.

        Raises:
            ConfigError: The call is outside the loop over `epochs` or inside another `batches`, or
                the loader is not among the objects.
        """
        if not self._is_in_epochs:
            raise ConfigError("call run.batches(loader) inside `for epoch in run.epochs(count)`")
        if self._is_in_batches:
            raise ConfigError(
                "run.batches is inside another. To validate, loop over that loader itself"
            )
        inner = getattr(loader, "iterable", loader)  # of a progress bar
        is_known = any(inner is value for value in self._objects.values())
        is_loader = isinstance(inner, Loader | DataLoader)
        if not is_known and (is_loader or not any(map(_is_loader, self._objects.values()))):
            raise ConfigError(
                "this loader would not resume. Use a tb.Loader, and put it among Run's objects"
            )
        self._loops_begun += 1
        return self._batches(loader, self._loops_begun)

    def _batches(self, loader: Iterable[T], number: int) -> Iterator[T]:
        if number <= self._loops_done or self._is_finished:
            return self._seed_for(_AFTER_BATCHES - 2 * self.step)
        try:
            batches, self._is_in_batches = iter(loader), True
            while True:
                self._seed_for(self.step)
                # A save waits for the next batch, since only that shows whether the loop is over.
                will_save = self._is_time_to_save()
                positions = self._states(of_loaders=True) if will_save else {}
                if (batch := next(batches, _DONE)) is _DONE:
                    return None
                if will_save:
                    self._positions = positions
                    self._save_or_stop()
                self._unstepped = self._optimizers()
                self._seed_for(self.step)
                try:
                    yield batch  # type: ignore[misc]
                finally:
                    self.step, self.batch_index = self.step + 1, self.batch_index + 1
                if not self._unstepped:
                    self._saving.prepare()
                self._meet()
        finally:
            self._loops_done, self.batch_index, self._is_in_batches = number, 0, False
            self._seed_for(_AFTER_BATCHES - 2 * self.step)

    def _meet(self) -> None:
        """Note whether a save is due, and whether any rank has had a signal."""
        saving = self._saving
        own = [saving.preemption.is_requested, saving.is_overdue]
        stops, overdue = self._ranks.add_up(lambda: own, 2)
        self._is_due = self._is_due or bool(overdue or stops) or saving.is_due(self.step)
        self._should_stop = bool(stops)

    def _is_time_to_save(self) -> bool:
        """Not while gradients are on their way to an optimizer."""
        if not self._is_due:
            return False
        self._waited += 1
        groups = (group for optimizer in self._unstepped for group in optimizer.param_groups)
        gradients = (p.grad for group in groups for p in group["params"] if p.grad is not None)
        is_pending = any(g.is_sparse or has_shards(g) or bool(g.any()) for g in gradients)
        (ranks_pending,) = self._ranks.add_up(lambda: [is_pending], 1)
        return not ranks_pending or self._waited > _LONGEST_ACCUMULATION

    def _save_or_stop(self) -> None:
        self._saving.stop(self.step) if self._should_stop else self._saving.save()

    def _save_and_wait(self) -> None:
        self._saving.save()
        self._ranks.each(self._checkpoints.wait)

    def _warn_of_unsaved_steps(self) -> None:
        if not self._is_finished and self.step > self._saved_step:
            warnings.warn(
                f"the steps after {self._saved_step} are not saved. To end training early, call "
                "run.finish() before leaving the loop over run.epochs()",
                stacklevel=3,
            )

    def _seed_for(self, step: int) -> None:
        seed_all_devices(seed_of_step(self._seed, step, self._ranks.rank))

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """Accelerate's stand for the real ones, which they step only at the end of accumulating."""
        found = [v for v in self._objects.values() if isinstance(v, torch.optim.Optimizer)]
        return [getattr(optimizer, "optimizer", optimizer) for optimizer in found]

    @contextlib.contextmanager
    def _watching_optimizers(self) -> Iterator[None]:
        def note_step(stepped: torch.optim.Optimizer, *_: object) -> None:
            self._unstepped = [each for each in self._unstepped if each is not stepped]

        with contextlib.ExitStack() as hooks:
            for optimizer in self._optimizers():
                hooks.enter_context(optimizer.register_step_post_hook(note_step))
            hooks.callback(setattr, self, "_is_in_epochs", False)
            self._is_in_epochs = True
            yield

    def _states(self, *, of_loaders: bool) -> dict[str, Any]:
        chosen = {n: v for n, v in self._objects.items() if _is_loader(v) == of_loaders}
        return {name: value.state_dict() for name, value in chosen.items()}

    def _prepare(self) -> None:
        self._checkpoints.prepare(self._states(of_loaders=False))

    def _save(self) -> None:
        loaders, self._positions = self._positions or self._states(of_loaders=True), {}
        state = self._state(self._states(of_loaders=False) | loaders)
        self._ranks.each(lambda: self._checkpoints.save(self.step, state))
        self._is_due, self._waited, self._saved_step = False, 0, self.step

    def _state(self, objects: dict[str, Any]) -> dict[str, Any]:
        # The seed as text, since it may not fit the 63 bits that some formats allow.
        position = {"epoch": self._epoch, "loops_done": self._loops_done, "seed": str(self._seed)}
        position |= {"batch_index": self.batch_index, "is_finished": self._is_finished}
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
        self._loops_done, self.batch_index = state["loops_done"], state.get("batch_index", 0)
        self._is_finished = state.get("is_finished", False)
        say(f"Resuming from {place}")


def _is_loader(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, torch.nn.Module)


def _stateful(name: str, value: Any) -> Any:
    """Without the wrappers that put their names on all weights, which one rank may not have."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise ConfigError(f"{name!r} has no state_dict and load_state_dict, so it cannot be saved")
    while isinstance(value, DistributedDataParallel) or hasattr(value, "_orig_mod"):
        value = value._orig_mod if hasattr(value, "_orig_mod") else value.module
    return value
