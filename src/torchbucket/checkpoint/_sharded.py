"""Sharded state for `Checkpoints`: every rank does its part, and all share one outcome."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

from torchbucket._errors import ConfigError, DataError, Error
from torchbucket.checkpoint._dcp import StorageReader, StorageWriter
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import FileSum, Record

T = TypeVar("T")

warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable", module="torch")


class Team:
    """All ranks, on a group of their own: a save's collectives must not mix with training's."""

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.group: Any = dist.new_group(backend="gloo") if is_distributed else None
        self.is_first = not is_distributed or dist.get_rank() == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank and return all results. If any rank fails, all raise."""
        if self.group is None:
            return [work()]
        result, failure, told = None, None, None
        try:
            result = work()
        except Exception as error:
            failure = error
            kind = type(error) if isinstance(error, Error) else Error
            told = kind(f"rank {dist.get_rank()}: {error}")
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, (result, told), self.group)
        # The first rank's error decides on every rank, so that all react to it alike.
        for rank, (_, error_there) in enumerate(outcomes):
            if error_there:
                raise failure if failure and rank == dist.get_rank() else error_there
        return [result for result, _ in outcomes]

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Name the cause if the work inside fails because the group is gone."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if self.group is None or isinstance(error, Error):
                raise
            raise Error(
                f"a sharded save broke off ({error}). If a rank was ending, call "
                "Checkpoints.wait() before destroy_process_group()"
            ) from error

    def write(self, folder: CheckpointFolder, name: str, state: Any) -> dict[str, FileSum]:
        writer = StorageWriter(folder.store.uri(folder.key(name, "")), config=folder.store.config)
        with _failure_unwrapped():
            dcp.save(state, storage_writer=writer, process_group=self.group, no_dist=not self.group)
        return {
            name: sum_ for sums in self.each(lambda: writer.fs.sums) for name, sum_ in sums.items()
        }


def read_shards(folder: CheckpointFolder, record: Record, into: Any) -> Any:
    """Fill `into` in place. Without it, put the shards together into whole tensors."""
    reader = StorageReader(
        folder.store.uri(folder.key(record.folder, "")), config=folder.store.config
    )
    reader.fs.expected = record.files
    metadata = reader.read_metadata()  # here, because torch would hide why it failed
    state, planner = into, None
    if into is None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        state = {
            name: torch.empty(kind.size, dtype=kind.properties.dtype)
            if isinstance(kind, dcp.TensorStorageMetadata)
            else None
            for name, kind in metadata.state_dict_metadata.items()
        }
    for path in metadata.planner_data.values() if into is not None else ():
        _require_place(into, path)
    try:
        with _failure_unwrapped():
            dcp.load(state, storage_reader=reader, planner=planner, no_dist=True)
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"step {record.step} in {folder.uri} does not fit `into`: {error}"
        ) from error
    return into if into is not None else unflatten_state_dict(state, metadata.planner_data)


def _require_place(into: Any, path: tuple[Any, ...]) -> None:
    """torch fills only the keys that are there, so a fresh optimizer would silently stay fresh."""
    for depth, key in enumerate(path):
        if not isinstance(into, Mapping):
            return
        if not into:
            raise ConfigError(
                f"into has nothing under {list(path[:depth])}, where the checkpoint has {key!r}. "
                "Make it with torch.distributed.checkpoint.state_dict.get_state_dict"
            )
        into = into.get(key)


@contextlib.contextmanager
def _failure_unwrapped() -> Iterator[None]:
    """torch wraps every rank's errors in one that `except Exception` does not even catch."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None
