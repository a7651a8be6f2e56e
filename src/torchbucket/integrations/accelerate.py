"""Accelerate with torchbucket's loaders, and with its state in a bucket.

Importing this extends `Accelerator`. That happens by itself when you make a `tb.Loader` or a
`tb.ObjectStream` after importing Accelerate. All other objects and paths are treated as before.

- `prepare` takes a `tb.Loader`, or a DataLoader over a `tb.ObjectStream`, and returns a
  `PreparedLoader`. Left to itself, Accelerate would ignore the first, and would divide the second
  among the ranks again, which silently drops samples.
- `save_state` and `load_state` take a URI in a bucket, and include each loader's position. A save
  replaces the one before only once it is whole. A load raises `NotFoundError` if there is none.
- `skip_first_batches` reads nothing that it skips.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from torchbucket import storage
from torchbucket._errors import NotFoundError
from torchbucket._util.ddp_buckets import settle_buckets
from torchbucket.checkpoint import FileCheckpoints
from torchbucket.data import (
    Loader,
    ObjectStream,
    divide_evenly,
    index_batches,
    is_at_end,
    loader_like,
)
from torchbucket.storage import is_in_bucket

__all__ = ["PreparedLoader"]

_LAST_FILE = "complete"


class _Batches:
    """For Accelerate's own functions that build a DataLoader from a loader's batch sampler."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.split_batches = loader, True
        self.batch_size = loader.global_batch_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self._loader.epoch
        yield from index_batches(self._loader)
        self._loader.set_epoch(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class PreparedLoader(DataLoaderShard):  # type: ignore[misc]
    """What `accelerator.prepare` makes of a `tb.Loader`. You do not need to make one yourself.

    Its batches arrive on the device, `accumulate` steps at the end of an epoch, and
    `gather_for_metrics` gives each sample once.

    Args:
        loader: The loader that reads the data.
        device: Where to put each batch. None leaves it where it is.
        non_blocking: Whether the copy to the device is asynchronous.

    Attributes:
        loader: The `tb.Loader`, which holds the position.
    """

    _is_accelerate_prepared = True

    def __init__(self, loader: Loader, device: Any, non_blocking: bool) -> None:
        options = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
        batches = _Batches(loader)
        super().__init__(loader.dataset, device, batch_sampler=batches, **options)
        self.loader, self._non_blocking, self._skip = loader, non_blocking, 0
        self.use_stateful_dataloader = True  # so that save_state and load_state call ours

    def __iter__(self) -> Iterator[Any]:
        loader, (skip, self._skip) = self.loader, (self._skip, 0)
        if skip:
            loader.seek(loader.epoch, skip)
        self.begin()
        try:
            for batch in loader:
                self.end_of_dataloader = is_at_end(loader)
                self.remainder = loader._samples_in_last_batch()
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.end()

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedLoader, (self.loader, self.device, self._non_blocking)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, as `tb.Loader.set_epoch` does.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.loader.set_epoch(epoch)

    def _skip_first(self, count: int) -> PreparedLoader:
        """Start the next loop at that step of its epoch, without reading the earlier ones."""
        self._skip = count
        return self

    def state_dict(self) -> dict[str, Any]:
        """Describe how far the loader has come.

        Returns:
            Plain data for `load_state_dict`.
        """
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a saved position.

        Args:
            state: What `state_dict` has returned.

        Raises:
            DataError: The state belongs to other data, or to another order of it.
        """
        self.loader.load_state_dict(state)


def _extends(name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method of `Accelerator` by a function that is given the original first."""

    def replace(function: Callable[..., Any]) -> None:
        plain = getattr(Accelerator, name)
        setattr(Accelerator, name, wraps(plain)(lambda *a, **k: function(plain, *a, **k)))

    return replace


@_extends("_prepare_one")
def _prepare_one(plain: Any, self: Any, obj: Any, first_pass: bool = False, **options: Any) -> Any:
    if first_pass and isinstance(obj, Loader):
        return self.prepare_data_loader(obj, **options)
    return plain(self, obj, first_pass, **options)


@_extends("prepare_data_loader")
def _prepare_loader(
    plain: Any, self: Any, data_loader: Any, device_placement: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_stream = isinstance(getattr(data_loader, "dataset", None), ObjectStream)
    if not (is_stream or isinstance(data_loader, Loader)):
        return plain(self, data_loader, device_placement, *args, **kwargs)
    loader = loader_like(data_loader) if is_stream else data_loader
    # Under tensor parallelism some ranks share their data. A loader of its own shows which.
    shard = plain(self, DataLoader(range(self.num_processes), self.num_processes)).batch_sampler  # type: ignore[arg-type]
    self._dataloaders.pop()
    divide_evenly(loader, getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1))
    is_placed = self.device_placement if device_placement is None else device_placement
    prepared = PreparedLoader(loader, self.device if is_placed else None, self.non_blocking)
    return plain(self, prepared)


@_extends("prepare_model")
def _prepare_model(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    settle_buckets(model := plain(self, *args, **kwargs))
    return model


@_extends("skip_first_batches")
def _skip(plain: Any, self: Any, dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, PreparedLoader):
        return dataloader._skip_first(num_batches)
    return plain(self, dataloader, num_batches)


@_extends("save_state")
def _save_state(plain: Any, self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not is_in_bucket(output_dir):
        return plain(self, output_dir, *args, **kwargs)
    states = _states_at(self, output_dir)
    number = max(states.steps(), default=0) + 1  # the old one stays until the new one is whole
    plain(self, folder := states.folder(number), *args, **kwargs)
    with storage.open(os.path.join(folder, _LAST_FILE), "w") as file:
        file.write("1")
    states.upload(number, keep=())
    states.ranks.each(states.wait)
    shutil.rmtree(folder, ignore_errors=True)
    return output_dir


@_extends("load_state")
def _load_state(plain: Any, self: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not is_in_bucket(input_dir):
        return plain(self, input_dir, *args, **kwargs)
    states = _states_at(self, input_dir)
    if not (numbers := states.steps()):
        raise NotFoundError(f"there is no state in {states.uri}; save_state makes one")
    folder = states.download(numbers[-1])
    states.ranks.each(lambda: plain(self, folder, *args, **kwargs))
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _states_at(accelerator: Any, uri: str) -> FileCheckpoints:
    """One for each accelerator, since making one makes groups of ranks."""
    known: FileCheckpoints | None = vars(accelerator).get("_torchbucket")
    accelerator._torchbucket = known.at(uri) if known else FileCheckpoints(uri, _LAST_FILE, None)
    return accelerator._torchbucket  # type: ignore[no-any-return]
