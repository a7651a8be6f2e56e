"""Sharded state for `Checkpoints`: every rank does its part, and all share one outcome."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

from torchbucket._errors import ConfigError, DataError, Error
from torchbucket._util.collectives import RankGroup
from torchbucket._util.versions import require_torch_for
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import FileSum, Record
from torchbucket.checkpoint.layouts._sharded_states import ShardsLike, unwrap_dicts, wrap_dicts
from torchbucket.checkpoint.layouts.dcp import StorageReader, StorageWriter

require_torch_for("sharded state")
warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable", module="torch")


def write_shards(
    ranks: RankGroup, folder: CheckpointFolder, name: str, state: Any
) -> dict[str, FileSum]:
    writer = StorageWriter(folder.store.uri(folder.key(name, "")), config=folder.store.config)
    writer.per_thread_copy_ahead = 0  # all is on the CPU; copying ahead would open CUDA's card 0
    with _failure_unwrapped():
        dcp.save(state, storage_writer=writer, process_group=ranks.group, no_dist=not ranks.group)
    return {
        name: sum_ for sums in ranks.each(lambda: writer.fs.sums) for name, sum_ in sums.items()
    }


def read_shards(folder: CheckpointFolder, record: Record, into: Any, trust: bool) -> Any:
    """Fill `into` in place. Without it, put the shards together into whole tensors."""
    uri = folder.store.uri(folder.key(record.folder, ""))
    reader = StorageReader(uri, trust=trust, config=folder.store.config)
    reader.fs.expected = record.files
    metadata = reader.read_metadata()  # here, because torch would hide why it failed
    state, planner = into, None
    is_in_place = into is not None and not isinstance(into, ShardsLike)
    if is_in_place:
        for path in metadata.planner_data.values():
            _require_place(into, path)
    else:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        likes = into.tensors if into else {}
        state = {
            name: _empty(kind, likes.get(metadata.planner_data[name][:2]))
            for name, kind in metadata.state_dict_metadata.items()
            if not (into and into.skip) or metadata.planner_data[name][0] != into.skip
        }
    try:
        with _failure_unwrapped():
            dcp.load(
                wrap_dicts(state, "into"), storage_reader=reader, planner=planner, no_dist=True
            )
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"step {record.step} in {folder.uri} does not fit `into`: {error}"
        ) from error
    finally:
        unwrap_dicts(state)
    return into if is_in_place else unflatten_state_dict(state, metadata.planner_data)


def _empty(kind: Any, like: torch.Tensor | None) -> torch.Tensor | None:
    if not isinstance(kind, dcp.TensorStorageMetadata):
        return None
    if like is not None and like.shape == kind.size:
        return torch.empty_like(like, dtype=kind.properties.dtype)
    return torch.empty(kind.size, dtype=kind.properties.dtype)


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
