"""A checkpoint's weights as one file, with only a few tensors in memory at a time."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbucket import storage
from torchbucket._errors import ConfigError, NotFoundError
from torchbucket._util.tensor_bytes import memory_of, values_of
from torchbucket._util.trees import tree_leaves, tree_map
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.checkpoint._record import STATE_FILE
from torchbucket.checkpoint.layouts._checked_files import VerifyingReader
from torchbucket.checkpoint.layouts._safetensors import safetensors_pieces
from torchbucket.checkpoint.layouts._torch_file import index_file, load_from, pieces_for
from torchbucket.checkpoint.layouts._torch_index import Foreign
from torchbucket.checkpoint.layouts._torch_pieces import zipped
from torchbucket.storage import Piece, Reader, StoreConfig, Uri

# The Executor's, a Run's, Lightning's, and those of many a script.
_USUAL_KEYS = ("", "model", "objects.model", "state_dict", "model_state_dict", "module")
_DEEPEST = 3


class Source(NamedTuple):
    """A state whose tensors may be on the meta device. `read` gives one's values.

    Attributes:
        load: Gives the real state, where this one has a `Foreign` that `read` cannot give.
    """

    state: Any
    read: Callable[[Any], Any] | None  # None if they are all there
    load: Callable[[], Any] | None = None


def export(
    source: Uri, out: Uri, *, step: int | None, key: str | None, config: StoreConfig | None
) -> tuple[int, int]:
    """Returns how many tensors were written, and the file's size."""
    store, name = storage.connect(out, config)
    if not name.lower().endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise ConfigError(f"{store.uri(name)} must end in .safetensors or .pt")
    if storage.parse_uri(source) == storage.parse_uri(out):
        raise ConfigError(f"the weights would replace {source}; choose another name")
    with _opened(source, step, config) as (state, read, load):
        weights, uri = _weights_in(state, key, str(source)), store.uri(name)
        is_plain = not any(isinstance(leaf, Foreign) for leaf in tree_leaves(weights))
        if load and not is_plain:
            weights, read = _weights_in(load(), key, str(source)), None
        if read is None:
            pieces = pieces_for(weights, uri)
        elif name.lower().endswith(".safetensors"):
            pieces = safetensors_pieces(weights, uri, None, read)
        else:
            pieces = _torch_pieces(weights, read)
        storage.write_pieces(store, name, pieces)
    return len(weights), sum(piece.size for piece in pieces)


@contextlib.contextmanager
def _opened(uri: Uri, step: int | None, config: StoreConfig | None) -> Iterator[Source]:
    store, key = storage.connect(uri, config)
    file: Reader | None = None
    shards: tuple[str, Any] | None = None
    if details := storage.file_at(store, key):
        file = Reader(store, details.info)
    elif any(page.keys for page in store.scan(storage.as_folder(key) + ".metadata")):
        shards = store.uri(key), None
    else:
        folder, survey = CheckpointFolder(uri, config).find()
        chosen = max(survey.steps, default=None) if step is None else step
        if chosen is None:
            raise NotFoundError(
                f"{uri} has no checkpoint of tb.Run, tb.Checkpoints or the Executor. For one of "
                "Lightning or Hugging Face, name its file, such as last.ckpt or model.safetensors"
            )
        if chosen not in survey.infos:
            raise NotFoundError(f"{folder.uri} has no step {step}; it has {survey.steps}")
        record, step = storage.run(folder.read_record, chosen, survey.infos[chosen]), None
        if expected := record.files.get(STATE_FILE):
            file = VerifyingReader.open(store, folder.key(record.folder, STATE_FILE), expected)
        else:
            shards = store.uri(folder.key(record.folder, "")), record.files
    if step is not None:
        raise ConfigError(f"{uri} is one checkpoint, so it takes no step")
    if shards:
        from torchbucket.checkpoint.layouts._sharded import ShardedTensors  # slow to import

        tensors = ShardedTensors(*shards, config)
        yield Source(tensors.state, tensors.read)
    else:
        assert file
        with file:
            yield _of_file(file)


def _of_file(file: Reader) -> Source:
    """A tensor is read from its first byte to its last, so mostly in the order of the file."""
    unread = index_file(file, "meta", allow_foreign=True)
    remedy = "load it with tb.load(..., weights_only=False), and save its weights"
    load = partial(load_from, file, "cpu", True, remedy)
    if unread is None or not unread.read(file):  # such as torch's format from before 1.6
        return Source(load(), None)
    starts = {id(user): stored.start for stored in unread.stored for user in stored.users}

    def read(tensor: Tensor) -> Tensor:
        sizes, width = zip(tensor.shape, tensor.stride(), strict=True), tensor.element_size()
        count = 1 + sum((size - 1) * step for size, step in sizes) if tensor.numel() else 0
        flat = torch.empty(count, dtype=tensor.dtype, device="cpu")
        file.seek(starts[id(tensor)] + int(tensor.storage_offset()) * width)
        file.readinto(memory_of(flat))
        return flat.as_strided(tensor.shape, tensor.stride())

    return Source(unread.state, read, load)


def _weights_in(state: Any, key: str | None, place: str) -> Mapping[str, Any]:
    found = dict(_flat_dicts(state, "", _DEEPEST))
    key = next((each for each in _USUAL_KEYS if each in found), None) if key is None else key
    if key not in found:
        choices = f"name one of {list(found)[:20]} with --key" if found else "it has none"
        where = f"under {key!r}" if key else "in a usual place"
        raise ConfigError(f"{place} has no dict of tensors {where}; {choices}")
    return found[key]


def _flat_dicts(value: Any, path: str, depth: int) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    if isinstance(value, Mapping) and value:
        others = [name for name, each in value.items() if not isinstance(each, Tensor)]
        # In a module's state, what is no tensor has a path for its name, or is a lone parameter.
        if all(isinstance(name, str) for name in value) and all(
            "." in name or name in ("_extra_state", "weight", "bias") for name in others
        ):
            yield path, value
        for name, each in value.items() if depth else ():
            yield from _flat_dicts(each, f"{path}.{name}".removeprefix("."), depth - 1)


def _torch_pieces(weights: Mapping[str, Tensor], read: Callable[[Any], Any]) -> list[Piece]:
    """Each as a tensor of its own. Only their shapes are needed to write the pickle."""
    storages: list[tuple[str, Piece]] = []

    class Storage(NamedTuple):
        reference: tuple[Any, ...]

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return value.reference if isinstance(value, Storage) else None

        def reducer_override(self, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return NotImplemented
            key, size = str(len(storages)), tensor.numel() * tensor.element_size()
            piece = Piece(size, lambda: memory_of(values_of(read(tensor))))
            storages.append((f"data/{key}", piece))
            # torch says how it rebuilds a tensor of this type, and from what kind of storage.
            example: Any = torch.empty(0, dtype=tensor.dtype)
            rebuild, (kept, _, _, _, *rest) = example.__reduce_ex__(2)
            if isinstance(kept, torch.UntypedStorage):
                kind, count = torch.UntypedStorage, size
            else:
                kind, count = getattr(torch, kept._pickle_storage_type()), tensor.numel()
            strides = torch.empty(tensor.shape, device="meta").stride()
            storage = Storage(("storage", kind, key, "cpu", count))
            return rebuild, (storage, 0, tuple(tensor.shape), strides, *rest)

    state: Any = OrderedDict(tree_map(read, dict(weights), lambda leaf: isinstance(leaf, Foreign)))
    if hasattr(weights, "_metadata"):  # some modules refuse weights without their versions
        state._metadata = weights._metadata
    Pickler(file := io.BytesIO(), 2).dump(state)
    return zipped(file.getvalue(), storages)
