"""Sharded state for `Checkpoints`: every rank does its part, and all share one outcome."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from torchbucket._errors import ConfigError, DataError, Error
from torchbucket._util.collectives import RankGroup
from torchbucket._util.tensor_bytes import memory_of
from torchbucket._util.versions import require_torch_for
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import FileSum, Record
from torchbucket.checkpoint._snapshot import Snapshots
from torchbucket.checkpoint._state_tensors import is_plain
from torchbucket.checkpoint.layouts._sharded_states import ShardsLike, unwrap_dicts, wrap_dicts
from torchbucket.checkpoint.layouts._torch_index import Foreign
from torchbucket.checkpoint.layouts._torch_pieces import torch_pieces
from torchbucket.checkpoint.layouts.dcp import StorageReader, StorageWriter
from torchbucket.storage import Piece, StoreConfig

_BYTES_AT_ONCE = 128 << 20

require_torch_for("sharded state")
warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable", module="torch")


def write_shards(
    ranks: RankGroup, folder: CheckpointFolder, name: str, state: Any, snapshots: Snapshots
) -> dict[str, FileSum]:
    """`state` is the latest of `snapshots`."""
    writer = _FromSnapshot(folder.store.uri(folder.key(name, "")), config=folder.store.config)
    writer.snapshots = snapshots
    with _failure_unwrapped():
        dcp.save(state, storage_writer=writer, process_group=ranks.group, no_dist=not ranks.group)
    return {
        name: sum_ for sums in ranks.each(lambda: writer.fs.sums) for name, sum_ in sums.items()
    }


class _FromSnapshot(StorageWriter):
    """Writes the file that torch would, in which each tensor is a `torch.save` file of its own."""

    snapshots: Snapshots

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future[Any]:
        name, pieces, results, offset = f"{plan.storage_data.prefix}0.distcp", list[Piece](), [], 0
        for item in plan.items:
            if isinstance(data := planner.resolve_data(item), io.BytesIO):
                own = [Piece(len(value := data.getvalue()), value)]
            else:
                own = torch_pieces(_alone(data.detach()), self.snapshots.piece_of)
            size = sum(piece.size for piece in own)
            results.append(WriteResult(item.index, size, _StorageInfo(name, offset, size)))
            pieces += own
            offset += size
        store, key = self.fs.connect(self.fs.concat_path(self.path, name))
        self.fs.sums[name] = self.snapshots.write(store, key, pieces)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(results)
        return done


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """With a storage that holds nothing else, and where possible in the same memory."""
    if not is_plain(tensor) or not tensor.is_contiguous():
        return tensor.clone()
    data = torch.frombuffer(memory_of(tensor), dtype=torch.uint8)
    return data.view(tensor.dtype).view(tensor.shape)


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


class ShardedTensors:
    """A sharded checkpoint's values, each put together when it is asked for. Until then, one that
    is no tensor is a `Foreign`.
    """

    def __init__(
        self, uri: str, sums: Mapping[str, FileSum] | None, config: StoreConfig | None
    ) -> None:
        self._reader = StorageReader(uri, config=config)
        self._reader.fs.expected = sums
        self._metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda *_, **__: self._metadata  # type: ignore[method-assign]
        kinds = self._metadata.state_dict_metadata.items()
        self._unread: dict[str, Any] = {
            name: torch.empty(kind.size, dtype=kind.properties.dtype, device="meta")
            if isinstance(kind, dcp.TensorStorageMetadata)
            else Foreign()
            for name, kind in kinds
        }
        self._names = {id(tensor): name for name, tensor in self._unread.items()}
        self._paths = self._metadata.planner_data or {name: (name,) for name in self._unread}
        self.state = unflatten_state_dict(self._unread, self._paths)
        self._held: dict[str, Any] = {}

    def read(self, value: Any) -> Any:
        """Tensors that follow it in its dict are fetched with it, since each load takes a while."""
        if (name := self._names[id(value)]) not in self._held:
            self._held, room, names = {}, _BYTES_AT_ONCE, list(self._unread)
            for other in names[names.index(name) :] if isinstance(value, torch.Tensor) else ():
                like = self._unread[other]
                is_near = self._paths[other][:-1] == self._paths[name][:-1]
                if is_near and getattr(like, "dtype", None) == value.dtype:
                    if (room := room - like.numel() * like.element_size()) < 0 and self._held:
                        break
                    self._held[other] = torch.empty_like(like, device="cpu")
            self._held.setdefault(name, None)
            planner = dcp.DefaultLoadPlanner(
                flatten_state_dict=False, flatten_sharded_tensors=False
            )
            with _failure_unwrapped():
                dcp.load(self._held, storage_reader=self._reader, planner=planner, no_dist=True)
        return self._held.pop(name)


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
